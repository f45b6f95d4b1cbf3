"""Shows what a batch file asks for, without submitting or writing anything."""

import os
import shlex
from collections.abc import Iterator

from msgspec.structs import asdict

from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs.layout import Layout
from harvester.client.batch_jobs.reading import BatchFile
from harvester.formatting.text import some_of
from harvester.formatting.units import count, format_duration, format_size
from harvester.host.terminal import notice, print_json, print_line
from harvester.jobs.arrays import Labels
from harvester.jobs.request import JobRequest
from harvester.membership.member import MemberFolder
from harvester.model.task_setup import Scratch, TaskSetup

_TASKS_SHOWN = 3
"""The text shows this many of an array's first tasks, and its last."""
_DESCRIBED = (
    "name",
    "cpus",
    "gpus",
    "memory_bytes",
    "time_s",
    "nodes",
    "sweep",
    "variables",
    "number",
    "tags",
    "entry_points",
    "submitted_as",
)
_Row = tuple[str, str]


def show(batch_file: BatchFile, *, as_json: bool) -> None:
    """Jobs are numbered from 1 here, since only a pool can give them their real numbers."""
    plans = batch_file.preview(MemberFolder.for_commands())
    notices = list(dict.fromkeys(line for plan in plans for line in plan.notices))
    for line in notices:
        notice(line)
    if as_json:
        jobs = list(map(_as_data, plans))
        print_json(
            {"file": batch_file.name, "kind": batch_file.kind.name.lower(), "jobs": jobs, "notices": notices}
        )
        return
    print_line(f"{batch_file.name}: {batch_file.kind}")
    for plan in plans:
        _print(f"job {plan.request.number}", list(_rows_of_job(plan)))
        _print_tasks(plan)


def _as_data(plan: JobPlan) -> dict[str, object]:
    request = plan.request
    options = asdict(request)
    del options["sweep"], options["submitted_as"]
    labels = Labels(request.sweep)
    return options | {
        "variables": _own(request.env),
        "passed_on": sorted(request.env.keys() - _own(request.env).keys()),
        "tags": dict(request.tags),
        "sends": _what_travels(plan),
        "tasks": [
            {"task": labels.of(item) if request.sweep else None, **_task_as_data(task)}
            for item, task in enumerate(plan.tasks)
        ],
    }


def _task_as_data(task: TaskSetup) -> dict[str, object]:
    scratch = task.scratch and {name: getattr(task.scratch, name) for name in Scratch.__struct_fields__}
    fields = {name: getattr(task, name) for name in TaskSetup.__struct_fields__}
    return fields | {"variables": _own(task.variables), "scratch": scratch}


def _own(variables: dict[str, str]) -> dict[str, str]:
    """Leaves out what is only passed on from the user's shell, since that may hold secrets."""
    return {name: value for name, value in variables.items() if os.environ.get(name) != value}


def _what_travels(plan: JobPlan) -> list[str]:
    layout = Layout(plan)
    named = (*filter(os.path.exists, layout.mentioned), *layout.inputs)
    return [*([layout.folder] if layout.sends_folder else ()), *named]


def _rows_of_job(plan: JobPlan) -> Iterator[_Row]:
    request = plan.request
    yield "name", request.name or ""
    needs = [count(request.cpus, "cpu")]
    needs += [format_size(request.memory_bytes)] if request.memory_bytes else []
    needs += [count(request.gpus, "GPU")] if request.gpus else []
    yield "needs", ", ".join(needs) + (f", on each of {request.nodes} machines" if request.nodes > 1 else "")
    yield "time limit", format_duration(request.time_s) if request.time_s else ""
    yield "tasks", f"{len(plan.tasks)}, as one array" if request.sweep else ""
    usual = JobRequest()
    for name, value in asdict(request).items():
        if name not in _DESCRIBED and value != getattr(usual, name):
            words = map(str, value) if isinstance(value, tuple) else ["yes" if value is True else str(value)]
            yield name.replace("_", " "), ", ".join(words)
    yield "sends", some_of(list(map(_shown, _what_travels(plan))))
    yield from _rows_of_variables(request.env)


def _rows_of_variables(variables: dict[str, str]) -> Iterator[_Row]:
    own = _own(variables)
    for position, (name, value) in enumerate(sorted(own.items())):
        yield "" if position else "variables", f"{name}={shlex.quote(value)}"
    if len(own) < len(variables):
        yield "passed on", f"{count(len(variables) - len(own), 'variable')} of your shell's"


def _print_tasks(plan: JobPlan) -> None:
    labels = Labels(plan.request.sweep)
    last = len(plan.tasks) - 1
    for item in dict.fromkeys((*range(min(last, _TASKS_SHOWN)), last)):
        if item > _TASKS_SHOWN:
            print_line(f"({count(last - _TASKS_SHOWN, 'task')} not shown; --json lists them all)")
        heading = f"task {labels.of(item)}" if plan.request.sweep else "its task"
        _print(heading, list(_rows_of_task(plan.tasks[item])))


def _rows_of_task(task: TaskSetup) -> Iterator[_Row]:
    yield "command", shlex.join(task.command)
    yield "folder", _shown(task.folder)
    yield "stdin", _shown(task.stdin)
    for stream, log in (("stdout", task.stdout), ("stderr", task.stderr)):
        yield stream, _shown(log) + (" (appended)" if log and task.appends else "")
    if scratch := task.scratch:
        inputs = (
            f"{_shown(path)} as {name}" if name else f"{_shown(path)}/" for path, name in scratch.inputs
        )
        yield "scratch inputs", ", ".join(inputs) or "none"
        outputs = ["every new or changed file"] if scratch.outputs is None else scratch.outputs
        yield "outputs", ", ".join(outputs) or "none"
        yield "remaps", ", ".join(f"{name} to {_shown(path)}" for name, path in scratch.remaps)
    yield from _rows_of_variables(task.variables)


def _shown(path: str) -> str:
    here = os.getcwd()
    return "." if path == here else path.removeprefix(here + os.sep)


def _print(heading: str, rows: list[_Row]) -> None:
    print_line(heading)
    for name, value in rows:
        if value:
            print_line(f"  {name:<18} {value}")
