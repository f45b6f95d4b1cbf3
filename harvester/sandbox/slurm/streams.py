"""Connects a step's tasks to their input and output.

Output passes through `srun` in whole lines, so that the lines of different tasks never run into each other.
"""

import os
import select
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from harvester.sandbox.slurm import LOG_VARIABLES, CommandError
from harvester.sandbox.slurm.file_patterns import fill_pattern
from harvester.sandbox.slurm.step import Step

assert sys.platform != "win32"

_READ_BYTES = 1 << 16
_UNFINISHED_LINE_BYTES_MAX = 8192
_LAST_BYTES_MAX = 1 << 20
"""A pipe holds no more than this, so whatever follows was written after the step had ended."""
_NO_ARRAY_TASK = 4294967294


def _file_name(pattern: str, variables: Mapping[str, str]) -> str:
    """Fills in a pattern such as `out-%j-%2t.txt` from a task's variables."""
    job = int(variables["SLURM_JOB_ID"])
    step = int(variables["SLURM_STEP_ID"])
    symbols: dict[str, int | str] = {
        "A": int(variables.get("SLURM_ARRAY_JOB_ID", job)),
        "a": int(variables.get("SLURM_ARRAY_TASK_ID", _NO_ARRAY_TASK)),
        "J": f"{job}.{step}",
        "j": job,
        "N": variables.get("SLURMD_NODENAME", ""),
        "n": 0,
        "s": step,
        "t": int(variables["SLURM_PROCID"]),
        "u": variables.get("SLURM_JOB_USER", ""),
        "x": variables.get("SLURM_JOB_NAME", ""),
    }
    return fill_pattern(pattern, symbols)


class Streams:
    """The streams of one step. No thread runs until `start`, so tasks can be forked before that."""

    def __init__(self, step: Step) -> None:
        self.failure: OSError | None = None
        """Some output could not be written."""
        self._step = step
        self._files: dict[str, int] = {}
        self._shared_input = _SharedInput()
        self._feeders: list[Callable[[], None]] = []
        self._relays: list[threading.Thread] = []
        self._writing = threading.Lock()
        self._ended, self._end = os.pipe()

    def for_task(self, rank: int, variables: Mapping[str, str]) -> tuple[int, int, int]:
        """Returns a task's stdin, stdout and stderr, which the caller must close."""
        options = self._step.options
        output = options.get("output")
        stdout = self._sink("stdout", output, 1, rank, variables)
        stderr = self._sink("stderr", options.get("error", output), 2, rank, variables)
        stdin = self._source(rank, variables)
        to_stdout = self._pipe_to(stdout, rank)
        # One pipe keeps the order of what a task writes to both.
        is_one_file = os.path.sameopenfile(stdout, stderr)
        return stdin, to_stdout, os.dup(to_stdout) if is_one_file else self._pipe_to(stderr, rank)

    def start(self) -> None:
        for feeder in self._feeders:
            threading.Thread(target=feeder, daemon=True).start()
        for relay in self._relays:
            relay.start()

    def finish(self) -> None:
        """Writes out what the tasks have left in their pipes, which a daemon of theirs may keep open."""
        os.close(self._end)
        for relay in self._relays:
            relay.join()

    def _source(self, rank: int, variables: Mapping[str, str]) -> int:
        mode = self._step.options.get("input", "all")
        if mode.lower() == "all" and len(self._step.commands) > 1:
            reading, writing = os.pipe()
            self._feeders.append(partial(self._shared_input.feed, writing))
            return reading
        if mode.lower() in ("all", str(rank)):
            return os.dup(0)
        is_empty = mode.lower() == "none" or self._is_a_rank(mode)
        return _open("stdin", os.devnull if is_empty else _file_name(mode, variables), os.O_RDONLY)

    def _sink(self, stream: str, mode: str | None, own: int, rank: int, variables: Mapping[str, str]) -> int:
        if mode is None or mode.lower() in ("all", "-", str(rank)):
            return own
        is_dropped = mode.lower() == "none" or self._is_a_rank(mode)
        path = os.devnull if is_dropped else _file_name(mode, variables)
        appends = self._step.options.get("open-mode", "").lower().startswith("a")
        if appends and path == variables.get(LOG_VARIABLES[own]):
            return own
        if path not in self._files:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
            self._files[path] = _open(stream, path, flags)
        return self._files[path]

    def _is_a_rank(self, mode: str) -> bool:
        return mode in map(str, range(len(self._step.commands)))

    def _pipe_to(self, sink: int, rank: int) -> int:
        width = len(str(len(self._step.commands) - 1))
        label = f"{rank:{width}}: ".encode() if self._step.has("label") else b""
        reading, writing = os.pipe()
        self._relays.append(threading.Thread(target=self._relay, args=(reading, sink, label), daemon=True))
        return writing

    def _relay(self, source: int, sink: int, label: bytes) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        poller.register(self._ended, select.POLLIN)
        is_unbuffered = self._step.has("unbuffered") and not label
        pending = b""
        last_bytes = 0
        try:
            while last_bytes < _LAST_BYTES_MAX:
                ready = dict(poller.poll())
                if source not in ready or not (data := os.read(source, _READ_BYTES)):
                    break
                if self._ended in ready:
                    last_bytes += len(data)
                pending += data
                end = pending.rfind(b"\n") + 1
                if is_unbuffered or len(pending) - end > _UNFINISHED_LINE_BYTES_MAX:
                    end = len(pending)
                self._write(sink, pending[:end], label)
                pending = pending[end:]
            self._write(sink, pending, label)
        except BrokenPipeError:
            pass  # The task gets SIGPIPE, as it would without srun.
        except OSError as error:
            self.failure = error
        finally:
            os.close(source)

    def _write(self, sink: int, data: bytes, label: bytes) -> None:
        if label and data:
            data = b"".join(label + line + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))
        with self._writing:
            _write_all(sink, data)


class _SharedInput:
    """Copies the stdin of `srun` to every task.

    What one task has read is kept in a file for the others. So a task that never reads holds up none.
    """

    def __init__(self) -> None:
        self._reading = threading.Lock()
        self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size_bytes = 0

    def feed(self, pipe: int) -> None:
        offset = 0
        with suppress(BrokenPipeError):
            while data := self._read_at(offset):
                _write_all(pipe, data)
                offset += len(data)
        os.close(pipe)

    def _read_at(self, offset: int) -> bytes:
        while offset == self._size_bytes:
            # The holder may go on to wait for more input, while this task has yet to get what came before.
            if not self._reading.acquire(timeout=0.05):
                continue
            try:
                if offset == self._size_bytes and not self._read_more():
                    return b""
            finally:
                self._reading.release()
        return os.pread(self._copy.fileno(), min(_READ_BYTES, self._size_bytes - offset), offset)

    def _read_more(self) -> bool:
        data = os.read(0, _READ_BYTES)
        _write_all(self._copy.fileno(), data)
        self._size_bytes += len(data)
        return bool(data)


def _open(stream: str, path: str, flags: int) -> int:
    try:
        return os.open(path, flags, 0o666)
    except OSError as error:
        raise CommandError(f"Could not open {stream} file {path}: {error.strerror}") from None


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
