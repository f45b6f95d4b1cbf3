"""Runs uv for one attempt: as the agent to fetch and unpack, or in a guest's sandbox to do anything else."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harvester.host import uv
from harvester.model import EndReason
from harvester_agent.environments.base import SetupContext
from harvester_agent.environments.setup_commands import CommandResult
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import (
    LaunchCommand,
    Mount,
    in_place,
)

HASH_MISMATCH = re.compile("Hash mismatch for `([^`]+)`")


class SandboxedPython(NamedTuple):
    """The Python for which packages are built or installed, as a sandbox sees it."""

    executable: Path
    mounts: Sequence[Mount]
    variables: Mapping[str, str]


class UvCommands:
    def __init__(self, context: SetupContext) -> None:
        self._context = context

    def run(self, *words: str | Path) -> CommandResult:
        """Runs uv outside any sandbox, so it must neither build, nor start a Python that has packages."""
        cache = self._context.cache
        command = [uv.program(), "--quiet", *map(str, words)]
        return self._context.setup_runner.run(LaunchCommand(command, cache.uv_variables(), cache.folder))

    def run_in_sandbox(self, python: SandboxedPython, work: Path, *words: str | Path) -> CommandResult:
        """Runs uv in the folder `work`, with no index and none of the agent's settings."""
        mounts = [*python.mounts, in_place(Path(uv.program()))]
        # The sandbox may be frozen for any length of time.
        variables = {**python.variables, "UV_COMPILE_BYTECODE_TIMEOUT": "0"}
        flags = ("--no-index", "--offline", "--no-cache", "--no-config", "--python", python.executable)
        command = [uv.program(), *map(str, (*words, *flags))]
        has_network = self._context.isolation.has_own_network
        return self._context.run_in_sandbox(command, work, mounts, variables, has_network=has_network)

    def new_work_folder(self) -> Path:
        """Makes an empty folder for `run_in_sandbox`. Its parent holds all that such a run leaves behind."""
        (work := Path(tempfile.mkdtemp(prefix="uv-", dir=self._context.scratch), "work")).mkdir()
        return work

    def listing_of(self, requirements: Sequence[str]) -> Path:
        listing = self._context.scratch / "requirements.txt"
        listing.write_text("\n".join(requirements), encoding="utf-8")
        return listing


def require_success(result: CommandResult) -> None:
    """Raises if uv has failed outside a sandbox, and blames either the job or this machine."""
    if not result.code:
        return
    if mismatch := HASH_MISMATCH.search(result.output):
        raise namesake_error(mismatch[1])
    reason = f"its packages cannot be installed: {uv.reason(result.output)}"
    if trouble := uv.why_index_failed(result.code, result.output):
        is_the_network = trouble.startswith("it answers") or "Failed to fetch" in result.output
        raise unreachable_error(trouble) if is_the_network else AttemptAborted(EndReason.FAULT, reason)
    raise AttemptAborted(EndReason.ENVIRONMENT, reason)


def unreachable_error(trouble: str) -> AttemptAborted:
    return AttemptAborted(
        EndReason.FAULT,
        f"it cannot use its package index ({trouble}); "
        "if no other machine can, submit the job again, and its packages will travel with it",
    )


def namesake_error(pin: str) -> AttemptAborted:
    return AttemptAborted(
        EndReason.ENVIRONMENT,
        f"{pin} on this machine's package index is not the package that you have; to send yours "
        "with the job, install it from its wheel file, or name its index in requirements.txt",
    )
