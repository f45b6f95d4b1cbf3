"""Installs a job's Python packages into a prefix that another provider has built, such as a conda one."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from harvester.host import uv
from harvester.model import EndReason, Environment
from harvester_agent.environments.base import SetupContext
from harvester_agent.environments.uv_commands import SandboxedPython, UvCommands
from harvester_agent.environments.wheels import Wheels
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import SYSTEM_PATH, Mount


def install_pins(
    context: SetupContext, wanted: Environment, prefix: Mount, executable: Path, variables: Mapping[str, str]
) -> None:
    """Installs `wanted.pins` into a prefix whose Python has the version `wanted.python`.

    Call it at the end of the `build` that is given to `EnvironmentCache.pin`, and make
    `wanted.package_identity` a part of that identity. `prefix` is `context.mount_of(folder)`, `executable` is
    the prefix's Python as a guest sees it, and `variables` are those that activate the prefix, which a source
    package may need for its build.

    That Python runs only in a sandbox. The sandbox may write to the prefix, so afterwards the prefix belongs
    to the guests' account, and the agent must not follow links in it.
    """
    if not wanted.pins:
        return
    variables = {"PATH": os.pathsep.join((str(executable.parent), SYSTEM_PATH)), **variables}
    python = SandboxedPython(executable, [prefix], variables)
    with contextlib.closing(Wheels(context, wanted, python)) as wheels:
        work = wheels.new_folder()
        files = wheels.attached(work)
        missing = [pin for pin in wanted.pins if pin not in files]
        if unhashed := [pin for pin in missing if wanted.content_of(pin) and pin not in wanted.hashes]:
            raise AttemptAborted(EndReason.FAULT, f"the job has no wheel of {unhashed[0]} for this machine")
        files |= wheels.from_index(missing, work)
        # Asked for by name, a package is recorded as if it came from an index, and not from a scratch file.
        (work / "requirements.txt").write_text("\n".join(files), encoding="utf-8")
        flags = ("--no-deps", "--reinstall", "--break-system-packages", "--compile-bytecode")
        sources = ("--link-mode", "copy", "--find-links", ".", "-r", "requirements.txt")
        writable = python._replace(mounts=[prefix._replace(writable=True)])
        result = UvCommands(context).run_in_sandbox(writable, work, "pip", "install", *flags, *sources)
    if result.code:
        raise AttemptAborted(
            EndReason.ENVIRONMENT, f"its Python packages cannot be installed: {uv.reason(result.output)}"
        )
