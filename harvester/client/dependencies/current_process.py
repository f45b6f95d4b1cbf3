"""Finds what the current process needs, so that its functions can be called elsewhere.

A pickle wants the versions that made it, so the packages are the installed ones, whatever a project declares.
"""

import dis
import site
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from harvester.client.dependencies import imports, python_packages
from harvester.client.input_files import InputSelection
from harvester.model import Environment


class ProcessDependencies(NamedTuple):
    environment: Environment | None
    folders: list[str]
    """These folders of `sys.path` lie inside the job's own folder."""


def find(
    selection: InputSelection,
    functions: Iterable[object],
    modules: Collection[str],
    scratch: Path,
    *,
    pins: bool,
) -> ProcessDependencies:
    """Pins this process's packages, and adds those that no index has to the selection."""
    root = selection.root
    main = sys.modules["__main__"]
    installed = [
        Path(each).resolve()
        for each in (sys.base_prefix, *site.getsitepackages(), site.getusersitepackages())
    ]
    path = [folder for entry in sys.path if (folder := Path(entry).resolve()).is_dir()]
    path = [folder for folder in path if not any(map(folder.is_relative_to, installed))]
    own = [folder for folder in path if folder.is_relative_to(root)]
    names = {
        *modules,
        *(name for value in (*functions, *list(vars(main).values())) for name in _used_by(value)),
    }
    if (script := Path(getattr(main, "__file__", None) or "")).is_file():
        names.update(imports.names_in(script.read_bytes()))
    used = imports.Imports(names, own, [folder for folder in path if folder not in own])
    environment = None
    if pins:
        environment = python_packages.pin_interpreter(selection, scratch, sys.executable, used)
    else:
        python_packages.send_loose_modules(selection, used)
    return ProcessDependencies(environment, [folder.relative_to(root).as_posix() for folder in own])


def _used_by(value: object) -> Iterator[str]:
    """Yields the modules that a value comes from or imports.

    This serves a notebook, which has no script to read.
    """
    owner = value if isinstance(value, type | FunctionType) else type(value)
    name = value.__name__ if isinstance(value, ModuleType) else owner.__module__
    if isinstance(name, str) and not name.startswith(("IPython", "ipykernel", "_")):
        yield name.partition(".")[0]
    if isinstance(value, FunctionType) and name == "__main__":
        yield from _imported_in(value.__code__)


def _imported_in(code: CodeType) -> Iterator[str]:
    steps = dis.get_instructions(code)
    yield from (
        step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME" and step.argval
    )
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _imported_in(inner)
