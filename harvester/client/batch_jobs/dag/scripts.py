"""Runs a node's PRE or POST script on this machine."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from harvester.batch_files.dagman.graph import Script

_NOT_STARTED = 127
_FIRST_LINE_BYTES_MAX = 4096


class RunningScript:
    """One script, through all of its deferrals. Its output goes to its debug file, or else to the log."""

    def __init__(
        self, script: Script, arguments: Sequence[str], folder: Path, variables: Mapping[str, str], log: Path
    ) -> None:
        self.problem = ""
        """If the script could not be started, this says why."""
        self._script = script
        self._arguments = arguments
        self._folder = folder
        self._variables = {**variables, "PWD": str(folder)}
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = time.monotonic()
        self._copies = ExitStack()
        self._is_killed = False

    def poll(self) -> int | None:
        """Starts the script when it is due. At its end, returns its exit code or its negated signal."""
        if self._process is None and self._is_killed:
            return _NOT_STARTED
        if self._process is None and time.monotonic() >= self._start_at:
            try:
                self._process = self._start()
            except OSError as error:
                self.problem = f"{self._script.line}: cannot start {self._script.program}: {error.strerror}"
                self._copies.close()
                return _NOT_STARTED
        if self._process is None or (code := self._process.poll()) is None:
            return None
        self._copies.close()
        if code != self._script.defer_code:
            return code
        self._process = None
        self._start_at = time.monotonic() + self._script.defer_s
        return None

    def kill(self) -> None:
        self._is_killed = True
        if self._process and self._process.poll() is None:
            if sys.platform == "win32":
                self._process.kill()
            else:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def _start(self) -> subprocess.Popen[bytes]:
        script = self._script
        with ExitStack() as files:
            stdout, stderr = (
                files.enter_context(
                    open(
                        self._folder / script.debug_file if name in script.debug_streams else self._log, "ab"
                    )
                )
                for name in ("stdout", "stderr")
            )
            return subprocess.Popen(
                [*self._command(), *self._arguments],
                cwd=self._folder,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,  # Ctrl-C is for the driver to act on.
            )

    def _command(self) -> list[str]:
        """A script that lacks its x bit, or has a BOM or CRLF, is given to the program on its `#!` line."""
        program = self._folder / self._script.program
        with open(program, "rb") as file:
            first_line = file.readline(_FIRST_LINE_BYTES_MAX)
        clean_line = _as_on_unix(first_line)
        if not clean_line.startswith(b"#!"):
            if sys.platform != "win32" and b"\0" not in first_line:
                raise OSError(errno.ENOEXEC, "it needs a first line such as #!/bin/bash")
            return [str(program)]
        if clean_line != first_line:
            copy = Path(self._copies.enter_context(tempfile.TemporaryDirectory()), program.name)
            copy.write_bytes(_as_on_unix(program.read_bytes()))
            program = copy
        return [*os.fsdecode(clean_line[2:]).strip().split(maxsplit=1), str(program)]


def _as_on_unix(text: bytes) -> bytes:
    return text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
