"""Takes a declaration in the script or its project, or else the submitter's own packages."""

import os
from pathlib import Path

import msgspec

from harvester.client.needs import declared, imports, interpreters, resolving
from harvester.client.needs.local import LocalPackages
from harvester.client.survey import Survey
from harvester.errors import HarvesterError
from harvester.model import Environment, is_python
from harvester.packages import pins_of
from harvester.terminal import notice
from harvester.units import count
from harvester_checkpoint.blobs import digest_of


def find(survey: Survey, project: Path, scratch: Path) -> Environment | None:
    """Adds local packages to the survey. A command that is not Python gets one only if it is declared."""
    root, script = survey.root, _script(survey)
    declaration = declared.find(project, script)
    if not declaration and not is_python(survey.command):
        return None
    local = local_packages(survey, scratch)
    used = imports.of_command(root, script, survey.command if is_python(survey.command) else ())
    own = interpreters.choose(survey.interpreter, project, used.third_party)
    if declaration:
        python, pins = resolving.pin(declaration, own, project, local)
    else:
        python, pins = own.version, pin_installed(own, used, local)
    if pins or declaration:
        source = os.path.relpath(declaration.file) if declaration else own.executable
        notice(f"Python {python} with {count(len(pins), 'package')}, as in {source}")
    return complete(survey, local, used, python, pins)


def local_packages(survey: Survey, scratch: Path) -> LocalPackages:
    return LocalPackages(survey.root, scratch / digest_of(bytes(survey.root))[:8].hex())


def pin_installed(
    own: interpreters.Interpreter, used: imports.Imports, local: LocalPackages
) -> tuple[str, ...]:
    chosen = own.needed_for(used.third_party)
    for package in chosen:
        if package.is_local:
            local.add(package)
    return pins_of(chosen)


def complete(
    survey: Survey, local: LocalPackages, used: imports.Imports, python: str, pins: tuple[str, ...]
) -> Environment:
    for folder, name in used.on_python_path:
        local.add_importable(folder, name)
    survey.packages = local.found
    try:
        return msgspec.convert({"python": python, "pins": pins, "paths": local.paths}, Environment)
    except ValueError as error:
        raise HarvesterError(f"the job's packages cannot be pinned: {error}") from None


def _script(survey: Survey) -> Path | None:
    """Also after the interpreter's flags, as in `python -u train.py`."""
    first, *rest = survey.command
    word = first if first.endswith(".py") else next((word for word in rest if not word.startswith("-")), "")
    found = survey.found.get(os.path.normpath(word)) if is_python(survey.command) else None
    return Path(found.source) if found and found.is_file and word.endswith(".py") else None
