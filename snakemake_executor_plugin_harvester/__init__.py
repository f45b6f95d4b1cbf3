"""Provides `snakemake --executor harvester`. Snakemake finds this package by its name.

Each of Snakemake's jobs becomes one job of the pool, in which Snakemake runs again for just that job.
`executor` is what Snakemake calls, `rule_job` reads Snakemake's description of a job, `inputs` chooses what
travels, `outputs` brings back what was made, and `pool` submits and watches.
"""

from snakemake_interface_executor_plugins.settings import CommonSettings

from snakemake_executor_plugin_harvester.executor import Executor as Executor

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=True,
    can_transfer_local_files=True,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
    pass_envvar_declarations_to_cmd=False,
    pass_group_args=True,
)
