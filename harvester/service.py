"""What both daemons do as processes: log to stderr, and stop when asked."""

import logging
import os
import resource
import signal
import threading
from collections.abc import Callable

from harvester.text import printable

LIFELINE = "HARVESTER_LIFELINE"
"""When set, a daemon stops once its stdin closes. A private pool thus cannot outlive its command."""


class _SafeFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def prepare_process() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_SafeFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # Every connection is a descriptor, and the usual soft limit is less than a large lab needs.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def on_stop(stop: Callable[[], None]) -> None:
    """`stop` must be safe to call from a signal handler and from another thread."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())

    def await_end_of_input() -> None:
        os.read(0, 1)
        stop()

    if os.environ.get(LIFELINE):
        threading.Thread(target=await_end_of_input, daemon=True).start()
