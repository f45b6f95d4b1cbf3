"""Turns a batch script, with what sbatch was given beside it, into the plan of a job."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from harvester.batch_files.plan import JobPlan, Line, Refused
from harvester.batch_files.slurm import site_names, values, variables
from harvester.batch_files.slurm.allocation import in_allocation
from harvester.batch_files.slurm.command_line import COMMAND_LINE, Setting
from harvester.batch_files.slurm.context import Pool, Submitter
from harvester.batch_files.slurm.dependencies import Dependencies, read_dependencies
from harvester.batch_files.slurm.exports import choose_exports
from harvester.batch_files.slurm.modules import provide_modules
from harvester.batch_files.slurm.resources import read_resources
from harvester.batch_files.slurm.script import Script, read_script
from harvester.batch_files.slurm.settings import Settings, settings_in
from harvester.formatting.text import clip, printable
from harvester.jobs.request import InvalidRequest, JobRequest
from harvester.model import LONG_TEXT_MAX, Condition, Milestone
from harvester.model.task_setup import TaskSetup
from harvester.sandbox.slurm.file_patterns import fill_pattern, names_the_machine

_NO_ARRAY_INDEX = 4294967294
"""Slurm writes this for `%a` in a job that is no array."""
_PRIORITY_MAX = 1000
_DEFAULT_NICE = 100
_SHOWN_OPTIONS = ("account", "comment", "constraint", "dependency", "qos", "wckey")


def read_job(
    content: bytes | None,
    path: str | None,
    arguments: Sequence[str],
    options: Sequence[Setting],
    submitter: Submitter,
) -> "BatchJob":
    """Reads a job. The `options` are those of the command line, from `parse_options`.

    `path` is the script's as the user wrote it, or None if the script came from standard input. With `--wrap`
    there is no script, and `content` is None too.
    """
    wrapped = [setting.value for setting in options if setting.option.name == "wrap"]
    if wrapped and (content is not None or arguments):
        raise Refused(COMMAND_LINE, "--wrap cannot go with a script; put the whole command in quotes")
    if wrapped:
        content = os.fsencode(f"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{wrapped[-1]}\n")
    default_name = os.path.basename(path) if path else "wrap" if wrapped else "sbatch"
    source = printable(path) if path else "--wrap" if wrapped else "standard input"
    script = read_script(content or b"", source)
    settings = Settings(script.settings, settings_in(submitter.variables), options)
    if script.foreign_directive and "ignore-pbs" not in settings:
        raise Refused(
            script.foreign_directive,
            "Slurm would translate this directive of PBS or LSF, and Harvester does not; "
            "write it with #SBATCH, or add `#SBATCH --ignore-pbs` if the script has those already",
        )
    if "wrap" in settings and not wrapped:
        settings.pass_over("wrap", "as in Slurm, it counts only on the command line")
    name = clip(settings.text("job-name") or default_name, LONG_TEXT_MAX)
    return BatchJob(script, Line(source), path, arguments, settings, submitter, name)


class BatchJob:
    """A job that has been read. Its plan needs a number, and some facts about the pool."""

    def __init__(
        self,
        script: Script,
        source: Line,
        path: str | None,
        arguments: Sequence[str],
        settings: Settings,
        submitter: Submitter,
        name: str,
    ) -> None:
        self.settings = settings
        """These include the options that steer sbatch itself, such as `--wait`, wherever they were given."""
        self.name = name
        self.array = settings.read("array", values.array_indices)
        self.dependencies = settings.read("dependency", read_dependencies) or Dependencies()
        self.mail_url = site_names.mail_url(settings)
        self.resources = read_resources(settings)
        self._script = script
        self._source = source
        self._path = path
        self._arguments = tuple(arguments)
        self._submitter = submitter
        self._folder = os.path.normpath(submitter.folder / settings.text("chdir"))

    @property
    def numbers_needed(self) -> int:
        """An array has a number, and each of its tasks has one of those that follow."""
        return 1 + len(self.array.indices) if self.array else 1

    def plan(self, number: int, pool: Pool) -> JobPlan:
        """`number` is the first of those that have been reserved for the job."""
        script = self._place_of_script(number)
        exports = choose_exports(self.settings, self._submitter, self._script.content)
        try:
            request = self._request(number, pool, exports.variables)
        except InvalidRequest as error:
            raise Refused(self._source, str(error)) from None
        tasks = tuple(self._tasks(number, (*self._script.interpreter, str(script), *self._arguments)))
        modules = provide_modules(self._script, self._source.file, pool)
        is_below = Path(self._folder).is_relative_to(self._submitter.folder)
        plan = JobPlan(
            request=request,
            tasks=tasks,
            folder=self._submitter.folder if is_below else Path(self._folder),
            rewritten={script: modules.content},
            stand_ins=modules.stand_ins,
            may_load_modules=modules.may_load,
            notices=(*self.settings.notices, *self._script.notices, *exports.notices, *modules.notices),
        )
        return in_allocation(
            plan,
            ntasks=self.resources.ntasks or self.resources.nodes,
            nodes_line=self.settings.line_of("nodes", "ntasks-per-node") or self._source,
        )

    def _place_of_script(self, number: int) -> Path:
        """Returns the path at which the job finds its script, which may have come through a pipe."""
        if self._path is None or self._path.startswith(("/dev/fd/", "/dev/stdin", "/proc/")):
            return Path(self._folder, f".slurm_script.{number}")
        return self._submitter.folder / self._path

    def _request(self, number: int, pool: Pool, exported: dict[str, str]) -> JobRequest:
        settings = self.settings
        resources = self.resources
        if self.array and resources.nodes > 1:
            raise settings.refusal("array", "each task of an array runs on one machine; write --nodes=1")
        queue = site_names.queue_for(settings, pool)
        shared = exported | variables.job_variables(
            settings, resources, self._submitter, name=self.name, partition=queue
        )
        if self.array:
            shared |= variables.array_variables(self.array, number)
        time_s = settings.read("time", values.time_limit_s)
        namesakes = pool.namesakes if self.dependencies.is_singleton else ()
        return JobRequest(
            name=self.name,
            number=number,
            variables=tuple(shared.items()),
            nodes=resources.nodes,
            cpus=resources.cpus,
            memory_bytes=resources.memory_bytes,
            gpus=resources.gpus,
            time_s=time_s,
            time_warning=settings.read("signal", values.time_warning),
            sweep=self.array.sweep if self.array else None,
            at_once=self.array.at_once if self.array else 0,
            queue=queue,
            resources=site_names.resources_for(settings, pool),
            require=site_names.requirement_for(settings, pool),
            network=site_names.wants_network(settings),
            notify=site_names.notify_for(settings, pool),
            conditions=(
                *self.dependencies.conditions,
                *(Condition(job, Milestone.ENDED) for job in namesakes),
            ),
            any_condition=self.dependencies.is_any_enough,
            not_before=settings.read("begin", self._start_time),
            held="hold" in settings,
            priority=self._priority(),
            may_ask_to_restart="no-requeue" not in settings,
            tags=self._tags(),
            submitted_as=self._submitted_as(),
        )

    def _submitted_as(self) -> tuple[str, ...]:
        if self._path:
            return (self._path, *self._arguments)
        if self._source.file == "--wrap":
            return ("sh", "-c", self.settings.text("wrap"))
        return ("/dev/stdin", *self._arguments)

    def _tags(self) -> tuple[tuple[str, str], ...]:
        """Returns what squeue, sacct and scontrol show of the job, beyond what the pool knows itself."""
        tags = {name: self.settings.text(name) for name in _SHOWN_OPTIONS}
        tags["partition"] = self.settings.text("partition").partition(",")[0]
        tags["ntasks"] = str(self.resources.ntasks or self.resources.nodes)
        tags["workdir"] = self._folder
        tags["command"] = str(self._submitter.folder / self._path) if self._path else ""
        return tuple((name, value) for name, value in tags.items() if value)

    def _start_time(self, text: str) -> float:
        from harvester.batch_files.slurm.start_time import start_time  # Its patterns are slow to compile.

        return start_time(text, self._submitter.now)

    def _priority(self) -> int:
        given = self.settings.read(
            "priority", lambda text: _PRIORITY_MAX if text.upper() == "TOP" else values.whole_number(text)
        )
        nice = self.settings.read("nice", lambda text: values.whole_number(text) if text else _DEFAULT_NICE)
        return max(-_PRIORITY_MAX, min((given or 0) - (nice or 0), _PRIORITY_MAX))

    def _tasks(self, number: int, command: tuple[str, ...]) -> Iterator[TaskSetup]:
        settings = self.settings
        output = settings.text("output") or ("slurm-%A_%a.out" if self.array else "slurm-%j.out")
        patterns = (settings.text("input") or "none", output, settings.text("error") or output)
        appends = bool(settings.read("open-mode", values.appends))
        for option in ("input", "output", "error"):
            if names_the_machine(settings.text(option)):
                settings.note(option, f"has '{variables.CLUSTER_NAME}' for %N, since the job may move")
        shared: dict[str, int | str] = {"A": number, "x": self.name, "u": self._submitter.user}
        shared |= {"N": variables.CLUSTER_NAME, "s": "batch", "n": 0, "t": 0}
        indices: Sequence[int | None] = self.array.indices if self.array else (None,)
        for own_number, index in enumerate(indices, number + 1 if self.array else number):
            shown_index = _NO_ARRAY_INDEX if index is None else index
            symbols = shared | {"j": own_number, "J": own_number, "a": shown_index, "b": shown_index % 10}
            files = {pattern: self._file_named(fill_pattern(pattern, symbols)) for pattern in set(patterns)}
            stdin, stdout, stderr = (files[pattern] for pattern in patterns)
            yield TaskSetup(
                command=command,
                variables=variables.task_variables(own_number, index),
                folder=self._folder,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                appends=appends,
            )

    def _file_named(self, name: str) -> str:
        return "" if name.lower() in ("none", "/dev/null") else os.path.join(self._folder, name)
