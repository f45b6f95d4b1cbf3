"""Reads Snakemake's objects, so that the rest of the plug-in deals only with paths and a `JobRequest`."""

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harvester.errors import HarvesterError
from harvester.jobs.request import JobRequest

_MEMORY_BYTES_MIN = 256 << 20
"""Snakemake itself runs in each job, and a rule's `mem_mb` does not allow for that."""
_GPU_RESOURCES = ("gpu", "gpus", "nvidia_gpu")
_INTERPRETERS = {".py": "python", ".R": "Rscript", ".Rmd": "Rscript", ".jl": "julia", ".sh": "bash"}
_NOT_IN_THE_FOLDER = ("storage_object", "sourcecache_entry", "pipe", "service")


@dataclass(frozen=True)
class WorkflowFiles:
    """Where a workflow is. All paths are absolute."""

    start: Path
    """Snakemake reads the workflow in this folder, which a `workdir:` line may then leave."""
    folders: tuple[Path, ...]
    """The workflow may read or list whatever is in these."""
    sources: tuple[Path, ...]
    unfinished: frozenset[Path]
    """This run makes these files, so a job has only those of them that are its inputs."""


@dataclass(frozen=True)
class RuleJob:
    """One job or group of jobs. Its paths are as the workflow spells them."""

    request: JobRequest
    rules: tuple[str, ...]
    shell_code: str
    """This shows which programs the job runs."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """These include the benchmarks."""
    logs: tuple[str, ...]


def workflow_files(workflow: Any) -> WorkflowFiles:
    start = Path(workflow.workdir_init)
    included = [each.get_path_or_uri(secret_free=True) for each in workflow.included]
    configs = [*workflow.configfiles, *workflow.overwrite_configfiles]
    candidates = (_absolute(base / each) for each in (*included, *configs) for base in (start, Path.cwd()))
    dag = workflow.dag
    unfinished = (
        _absolute(path)
        for job in dag.jobs
        if dag.needrun(job) and not (job.is_checkpoint and dag.finished(job))
        for path in _local(job.products())
    )
    snakefile_folders = (_absolute(each).parent for each in included if os.path.isfile(each))
    return WorkflowFiles(
        start,
        tuple(dict.fromkeys((start, Path.cwd(), *snakefile_folders))),
        tuple(dict.fromkeys(filter(Path.is_file, candidates))),
        frozenset(unfinished),
    )


def describe(job: Any, workflow: Any, variables: Mapping[str, str], cpus_max: int | None) -> RuleJob:
    """As on one machine, a rule gets fewer threads than it asks for if no machine has that many."""
    members = _members(job)
    _check_software(members, workflow)
    resources = job.resources
    files = [each for member in members for each in (*member.input, *member.products())]
    uses_network = any(each.is_storage for each in files) or any(member.is_wrapper for member in members)
    wildcards = "" if job.is_group() else "".join(f" {k}={v}" for k, v in job.wildcards_dict.items())
    memory_mb = _number(resources, "mem_mb") if any(map(_states_memory, members)) else 0
    request = JobRequest(
        name=f"{job.name}{wildcards}",
        cpus=max(1, min(job.threads, cpus_max or job.threads)),
        memory_bytes=max(int(memory_mb * 2**20), _MEMORY_BYTES_MIN) if memory_mb else 0,
        time_s=_number(resources, "runtime") * 60 or None,
        gpus=int(max(_number(resources, name) for name in _GPU_RESOURCES)),
        network=uses_network or bool(_number(resources, "network")),
        variables=tuple(variables.items()),
    )
    outputs = [each for member in members for each in (*member.output, member.benchmark) if each]
    updated = [each for each in outputs if each.flags.get("update") and os.path.exists(each)]
    scripts = [script for member in members if (script := _script_of(member))]
    calls = (f"{_INTERPRETERS.get(Path(each).suffix, ':')} {shlex.quote(each)}" for each in scripts)
    return RuleJob(
        request,
        tuple(sorted(job.rules)),
        "\n".join([*(member.shellcmd for member in members if member.is_shell), *calls]),
        (*_local([*job.input, *updated]), *scripts),
        _local(outputs),
        _local(job.log),
    )


def touch_outputs(job: Any) -> None:
    """Dates a job's outputs by this machine's clock, by which Snakemake compares them with their inputs."""
    for member in _members(job):
        for output in member.output:
            if _local([output]) and os.path.lexists(output):
                output.touch()


def _members(job: Any) -> list[Any]:
    """Lists a group's jobs, each after those that it depends on."""
    return list(job) if job.is_group() else [job]


def _local(files: Iterable[Any]) -> tuple[str, ...]:
    return tuple(str(each) for each in files if not any(map(each.flags.get, _NOT_IN_THE_FOLDER)))


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def _script_of(job: Any) -> str | None:
    """A script whose name is computed travels only as one of the workflow's small files."""
    if not (name := job.rule.script or job.rule.notebook):
        return None
    path = os.path.join(job.rule.basedir.get_path_or_uri(secret_free=True), name)
    return os.path.relpath(path) if os.path.isfile(path) else None


def _number(resources: Any, name: str) -> float:
    value = resources.get(name) or 0
    try:
        return float(value)
    except ValueError:
        raise HarvesterError(f"the resource {name} is {value!r}; give it a number") from None


def _states_memory(job: Any) -> bool:
    """Snakemake guesses at a job's memory if nobody has stated it, and no job should fail for that guess."""
    resources = job.rule.resources
    guesses = getattr(resources, "DEFAULTS", {}).get("full", {}).values()
    stated = (each for name, each in resources.items() if name in ("mem", "mem_mb", "mem_mib"))
    return any(getattr(each, "raw", each) not in guesses for each in stated)


def _check_software(members: list[Any], workflow: Any) -> None:
    methods = {each.name for each in workflow.deployment_settings.deployment_method}
    for job in members:
        needs = {
            "CONDA": job.rule.conda_env,
            "APPTAINER": job.rule.container_img,
            "ENV_MODULES": job.rule.env_modules,
        }
        if any(needs.get(method) for method in methods):
            raise HarvesterError(
                f"rule {job.rule.name} has software of its own, but each job gets the environment that "
                "Snakemake runs in; install that software there and leave out --software-deployment-method, "
                "or mark the rule `localrule: True`"
            )
