"""Does what both daemons need as processes: logging to stderr, and stopping when asked."""

import contextlib
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable

from harvester.formatting.text import printable
from harvester.host import terminal

LIFELINE = "HARVESTER_LIFELINE"
"""If this variable is set, a daemon stops once its stdin closes. So a private pool ends with its command."""
PRIVATE_POOL = "HARVESTER_PRIVATE_POOL"
"""This variable is set for the daemons of a private pool."""
_LINES_QUEUED_MAX = 1000
_FLUSH_S = 1.0
_MACOS_DESCRIPTORS_MAX = 10240


class _SafeFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _NonBlockingHandler(logging.Handler):
    """Logs from a thread, so that a paused terminal or a full pipe only loses lines."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_LINES_QUEUED_MAX)
        threading.Thread(target=self._write_all, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_S
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.001)

    def _write_all(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                terminal.write(terminal.STDERR, f"{self._lines.get()}\n".encode(errors="backslashreplace"))
            self._lines.task_done()


def prepare_process() -> None:
    handler = _NonBlockingHandler()
    handler.setFormatter(_SafeFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if sys.platform != "win32":
        import resource

        for number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)  # Ctrl-Z would leave guests running with nobody watching.
        # Every connection is a descriptor, and the usual soft limit is less than a large lab needs.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = min(most, _MACOS_DESCRIPTORS_MAX) if sys.platform == "darwin" else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def on_hangup(act: Callable[[], None]) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: act())


def on_stop(stop: Callable[[], None]) -> None:
    """Has `stop` called when the daemon should end.

    It must be safe in a signal handler and in another thread.
    """
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())

    def await_end_of_input() -> None:
        os.read(0, 1)
        stop()

    if os.environ.get(LIFELINE):
        threading.Thread(target=await_end_of_input, daemon=True).start()
