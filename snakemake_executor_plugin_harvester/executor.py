"""The class that Snakemake calls.

Every Snakemake process imports this, also inside a job, so it imports Harvester only once it is used.
"""

import os
import shlex
from collections.abc import AsyncIterator
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

_LOOK_S = 0.2


class Executor(RemoteExecutor):  # type: ignore[misc]
    """Submits jobs in Snakemake's main thread, and delivers them in the thread that checks on them."""

    def __post_init__(self) -> None:
        from harvester.errors import HarvesterError
        from snakemake_executor_plugin_harvester.pool import Pool

        self.next_seconds_between_status_checks = _LOOK_S
        self._cores = 1
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("--immediate-submit needs a shared file system; leave it out")
        try:
            self._pool = Pool()
        except HarvesterError as error:
            raise WorkflowError(str(error)) from None

    @property
    def cores(self) -> int:
        """Snakemake gives this to the job that is being submitted, as `--cores`."""
        return self._cores

    def get_snakefile(self) -> str:
        return self._from_start(self.workflow.main_snakefile)

    def additional_general_args(self) -> str:
        """Overrides the paths that Snakemake gives from a folder in which the job does not start."""
        words = ["--quiet", "rules", "progress", "host"]
        if self.workflow.overwrite_workdir:
            words += ["--directory", "."]
        if configs := self.workflow.overwrite_configfiles:
            words += ["--configfiles", *map(self._from_start, configs)]
        return shlex.join(words)

    def run_jobs(self, jobs: list[Any]) -> None:
        from snakemake_executor_plugin_harvester import rule_job

        self._pool.look_at(rule_job.workflow_files(self.workflow))
        super().run_jobs(jobs)

    def run_job(self, job: Any) -> None:
        from harvester.errors import HarvesterError
        from snakemake_executor_plugin_harvester import rule_job

        try:
            described = rule_job.describe(job, self.workflow, self.envvars(), self._pool.cpus_max)
            self._cores = job.threads if job.is_group() else described.request.cpus
            self.workflow.async_run(job.remove_existing_output())
            submitted = self._pool.submit(described, self.format_job_exec(job))
        except (HarvesterError, OSError) as error:
            self.report_job_error(SubmittedJobInfo(job), msg=f"The job was not submitted: {error}. ")
        else:
            self.report_job_submission(SubmittedJobInfo(job, submitted))

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        from snakemake_executor_plugin_harvester import rule_job

        ended = self._pool.deliver_ended([each.external_jobid for each in active_jobs]) if active_jobs else {}
        for active in active_jobs:
            if active.external_jobid not in ended:
                yield active
            elif failure := ended[active.external_jobid]:
                self.report_job_error(active, msg=f"{failure}\n")
            else:
                rule_job.touch_outputs(active.job)
                self.report_job_success(active)

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """Snakemake's list lacks the jobs that are being checked, so `shutdown` cancels from the pool's."""

    def shutdown(self) -> None:
        self._pool.cancel_all()
        super().shutdown()
        self._pool.close()

    def _from_start(self, path: str) -> str:
        return os.path.relpath(path, self.workflow.workdir_init)
