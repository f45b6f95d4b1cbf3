"""Turns the tasks of a pixi project into shell code, so that `pixi run TASK` works where there is no pixi."""

import os
import shlex
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harvester.errors import HarvesterError

_PLATFORMS = {"linux": ("unix", "linux", "linux-64"), "darwin": ("unix", "osx", "osx-64", "osx-arm64")}


class Task(NamedTuple):
    command: str
    folder: str
    variables: dict[str, str]
    after: tuple[str, ...]
    is_templated: bool


class PixiTasks:
    def __init__(self, root: Path, environment: str) -> None:
        """Reads the tasks of one environment, from the project that `root` is in."""
        self._tasks: dict[str, Task] = {}
        self._project = "."
        for folder in (root, *root.parents):
            if (manifest := _read(folder)) is not None:
                self._project = os.path.relpath(folder, root)
                try:
                    self._tasks = dict(_tasks_in(manifest, environment))
                except (AttributeError, KeyError, TypeError) as error:
                    raise HarvesterError(f"the tasks of the pixi project are malformed: {error!r}") from None
                break

    def commands_of(self, name: str) -> list[str]:
        """Returns the shell code that a task would run, which is none if there is no such task."""
        names = self._in_order(name, ()) if name in self._tasks else []
        if templated := [each for each in names if self._tasks[each].is_templated]:
            raise HarvesterError(
                f"the pixi task {templated[0]} has templates, arguments or an environment of its own, "
                "which a job cannot follow; write its command after `pixi run`"
            )
        return [self._tasks[each].command for each in names]

    def functions(self) -> str:
        lines = [f'export PIXI_PROJECT_ROOT="$(cd "$HARVESTER_FOLDER"/{shlex.quote(self._project)} && pwd)"']
        lines.append('export INIT_CWD="$PWD"')
        for number, task in enumerate(self._tasks.values()):
            # As in pixi, a task's variable may refer to others.
            exports = [
                f'export {shlex.quote(name)}="{_escaped(value)}"' for name, value in task.variables.items()
            ]
            script = f'{task.command.strip()} "$@"' if task.command.strip() else ":"
            steps = (
                f'cd "$PIXI_PROJECT_ROOT" && cd {shlex.quote(task.folder)}',
                *exports,
                f'exec bash -c {shlex.quote(script)} pixi "$@"',
            )
            lines.append(f"task_{number}() ( {' && '.join(steps)} )")
        return "\n".join(lines)

    def cases(self) -> str:
        numbers = {name: number for number, name in enumerate(self._tasks)}
        lines = []
        for name in self._tasks:
            order = self._in_order(name, ())
            calls = " && ".join(f"task_{numbers[each]}" for each in order)
            if any(self._tasks[each].is_templated for each in order):
                calls = "refuse 'cannot run a task that has templates or arguments'"
            lines.append(f'    {shlex.quote(name)}) shift; {calls} "$@"; exit ;;')
        return "\n".join(lines)

    def _in_order(self, name: str, dependants: tuple[str, ...]) -> list[str]:
        if name in dependants:
            raise HarvesterError(f"the pixi task {name} depends on itself")
        known = (each for each in self._tasks[name].after if each in self._tasks)
        earlier = (task for each in known for task in self._in_order(each, (*dependants, name)))
        return list(dict.fromkeys((*earlier, name)))


def _read(folder: Path) -> dict[str, Any] | None:
    for file in filter(Path.is_file, (folder / "pixi.toml", folder / "pyproject.toml")):
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise HarvesterError(f"{file.name}: {error}") from None
        manifest: dict[str, Any] | None = (
            table if file.name == "pixi.toml" else table.get("tool", {}).get("pixi")
        )
        if manifest is not None:
            return manifest
    return None


def _tasks_in(manifest: dict[str, Any], environment: str) -> Iterator[tuple[str, Task]]:
    """Yields the tasks, each after any that it overrides."""
    listed = manifest.get("environments", {}).get(environment, [])
    features = listed if isinstance(listed, list) else listed.get("features", [])
    for feature in (manifest, *(manifest.get("feature", {}).get(name, {}) for name in reversed(features))):
        targets = (feature.get("target", {}).get(name, {}) for name in _PLATFORMS.get(sys.platform, ()))
        for table in (feature, *targets):
            yield from ((name, _task_from(written)) for name, written in table.get("tasks", {}).items())


def _task_from(written: object) -> Task:
    if isinstance(written, list):
        written = {"depends-on": written}
    table: dict[str, Any] = written if isinstance(written, dict) else {"cmd": written}
    command = table.get("cmd", "")
    command = command if isinstance(command, str) else " ".join(command)
    after = table.get("depends-on", table.get("depends_on", []))
    after = [
        {"task": each} if isinstance(each, str) else each
        for each in ([after] if isinstance(after, str) else after)
    ]
    is_templated = "{{" in command or "args" in table or any(len(each) > 1 for each in after)
    names = tuple(each["task"] for each in after)
    return Task(command, table.get("cwd", "."), table.get("env", {}), names, is_templated)


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("`", "\\`")
