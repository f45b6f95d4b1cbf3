"""Pins a job's Python packages: those that its script or project declares, or else the submitter's."""

import os
import sys
from pathlib import Path

import msgspec

from harvester.client import credentials
from harvester.client.dependencies import declared, imports, interpreters
from harvester.client.dependencies.default_index import DefaultIndex
from harvester.client.dependencies.local import LocalPackages
from harvester.client.dependencies.pinning import Pinning
from harvester.client.dependencies.usage import Submission
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.formatting.units import count
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder
from harvester.model import Environment
from harvester_checkpoint.store.blobs import digest_of


def find(submission: Submission) -> Environment | None:
    """Returns the job's environment, and adds the packages that no index has to the selection.

    A command that runs no Python gets one only if it is declared, or a virtual environment is in use.
    """
    selection, project, scratch, usage = submission
    declaration = declared.find(project, usage.script)
    if not (declaration or usage.runs_python or usage.interpreter):
        return None
    used = imports.of_command(selection.root, usage.script, usage.python_command)
    used.third_party.update(usage.modules)
    own = interpreters.choose(usage.interpreter, project, used.third_party)
    pinning = start_pinning(selection, own, scratch, is_declared=bool(declaration))
    if declaration:
        from harvester.client.dependencies import resolving

        python = resolving.python_for(declaration, own.version, project)
        resolving.Resolution(declaration, project, own, python).add_to(pinning)
    else:
        python = own.version
        pinning.add_installed(own.needed_for(used.third_party), python)
    if pinning.count or declaration:
        source = os.path.relpath(declaration.file) if declaration else own.executable
        notice(f"Python {python} with {count(pinning.count, 'package')}, as in {source}")
    return complete(selection, pinning, used, python)


def start_pinning(
    selection: InputSelection, own: interpreters.Interpreter, scratch: Path, *, is_declared: bool = False
) -> Pinning:
    local = LocalPackages(selection.root, scratch / digest_of(bytes(selection.root))[:8].hex())
    # The agent of a private pool runs in Harvester's own environment, and lends the job that very one.
    is_harvesters = not is_declared and own.virtual_prefix == Path(sys.prefix)
    needs_no_index = is_harvesters and not MemberFolder.for_commands().has_joined
    return Pinning(local, DefaultIndex(scratch / "compared.json", may_ask=not needs_no_index))


def complete(selection: InputSelection, pinning: Pinning, used: imports.Imports, python: str) -> Environment:
    local = pinning.local
    for folder, name in used.on_python_path:
        local.add_importable(folder, name)
    pinning.report()
    credentials.withhold(local.found, MemberFolder.for_commands())
    selection.packages = local.found
    fields = {"python": python, "pins": sorted(pinning.pins), "paths": local.paths}
    try:
        return msgspec.convert(fields | {"hashes": pinning.hashes, "contents": pinning.contents}, Environment)
    except ValueError as error:
        raise HarvesterError(f"the job's packages cannot be pinned: {error}") from None
