"""Submits Snakemake's jobs to the joined pool or to a private one, and watches them."""

import shlex
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from harvester.client import numbers
from harvester.client.dependencies import discover
from harvester.client.logs import JobLog
from harvester.client.private_pool import PrivatePool
from harvester.client.submission import spec_for, submit
from harvester.client.watch import current
from harvester.errors import HarvesterError
from harvester.host.terminal import notice
from harvester.membership.connect import connect
from harvester.membership.member import HOW_TO_GET_A_POOL, MemberFolder
from harvester.model import Environment, State, check_command
from harvester.protocol.messages import Cancel, Done, ListMachines, Machines
from snakemake_executor_plugin_harvester import outputs
from snakemake_executor_plugin_harvester.inputs import FolderListing, RuleSelection
from snakemake_executor_plugin_harvester.rule_job import RuleJob, WorkflowFiles


class _Active(NamedTuple):
    job: RuleJob
    root: Path


class Pool:
    """The jobs of one run of Snakemake. One thread may submit while another calls `deliver_ended`."""

    def __init__(self) -> None:
        self._member = MemberFolder.for_commands()
        self._private: PrivatePool | None = None
        self._active: dict[str, _Active] = {}
        self._software: dict[tuple[str, ...], tuple[Environment | None, RuleSelection]] = {}
        self._workflow: WorkflowFiles
        self._listing: FolderListing | None = None
        self._stack = ExitStack()
        with self._stack as on_failure:
            if not self._member.has_joined:
                notice(
                    f"no pool is joined, so this runs here, in a private pool; for more, {HOW_TO_GET_A_POOL}"
                )
                self._private = on_failure.enter_context(PrivatePool(self._member))
            self._endpoint = (self._private.folder if self._private else self._member).membership().endpoint
            self._submitting = on_failure.enter_context(connect(self._endpoint, persistent=not self._private))
            self._watching = on_failure.enter_context(connect(self._endpoint, persistent=not self._private))
            machines = self._submitting.call(ListMachines(), Machines).machines
            self.cpus_max = max((machine.cpus for machine in machines), default=None)
            self._stack = on_failure.pop_all()

    def close(self) -> None:
        self._stack.close()

    def look_at(self, workflow: WorkflowFiles) -> None:
        """The jobs that are submitted next share one listing of the workflow's folders."""
        self._workflow = workflow
        self._listing = None

    def submit(self, job: RuleJob, shell_command: str) -> str:
        self._listing = self._listing or FolderListing(self._workflow, self._member)
        selection = RuleSelection(job, self._listing, self._member)
        environment = self._environment_for(job, selection)
        selection.move_to_root()
        start = self._workflow.start.relative_to(selection.root).as_posix()
        selection.command = ("bash", "-c", f"cd {shlex.quote(f'./{start}')} && {shell_command}")
        check_command(selection.command, job.request.env)
        spec = spec_for(job.request, selection, environment, "snakemake")
        submitted = submit(self._submitting, spec, selection, None)
        self._active[submitted.job] = _Active(job, selection.root)
        if submitted.obstacle and self._private:
            self._cancel(submitted.job)
            raise HarvesterError(f"this machine cannot run it: {submitted.obstacle}")
        if submitted.obstacle:
            notice(f"job {submitted.job} ({spec.name}) stays queued: {submitted.obstacle}")
        return submitted.job

    def deliver_ended(self, jobs: list[str]) -> dict[str, str]:
        """Delivers those of the jobs that have ended, and maps each to why it has failed, if it has."""
        views = numbers.find(self._watching, jobs)
        ended = {job: f"The pool no longer has job {job}." for job in jobs if job not in views}
        for job, view in views.items():
            if self._private:
                self._private.check(job, awaits_machine=False)
            if view.state.is_final and (active := self._active.pop(job, None)):
                ended[job] = self._deliver(job, active)
        return ended

    def cancel_all(self) -> None:
        for job in list(self._active):
            try:
                self._cancel(job)
            except HarvesterError as error:
                notice(f"job {job} is not cancelled, since {error}; run `harvester cancel {job}` later")

    def _cancel(self, job: str) -> None:
        """It has a connection of its own, since Ctrl-C may have cut another's call short."""
        if self._active.pop(job, None):
            with connect(self._endpoint) as channel:
                channel.call(Cancel(job), Done)

    def _environment_for(self, job: RuleJob, selection: RuleSelection) -> Environment | None:
        """Finds the software of a rule's first job, and gives its other jobs the same."""
        if job.rules not in self._software:
            self._software[job.rules] = (discover.find(job.request, selection, self._member), selection)
        environment, first = self._software[job.rules]
        selection.packages = first.packages
        selection.attachments = first.attachments
        selection.attached_files = first.attached_files
        return environment

    def _deliver(self, job: str, active: _Active) -> str:
        progress = current(self._watching, job)
        with suppress(BrokenPipeError):
            JobLog(self._watching).catch_up(progress)
        try:
            outputs.deliver(self._watching, progress, active.job, active.root, self._member)
        except (HarvesterError, OSError) as error:
            return f"The files of job {job} did not come back: {error}."
        view = progress.job
        if view.state is State.DONE:
            return ""
        how = "was cancelled" if view.state is State.CANCELLED else f"failed: {view.reason or 'see above'}"
        return f"Job {job} {how}.{outputs.ends_of_logs(active.job)}"
