"""Runs each try to send a notice or an alert as a process of its own, away from the coordinator's loop."""

import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import msgspec

from harvester_coordinator.notices import send

AT_ONCE = 4
_TRY_S = 40.0
_STOP_S = 3.0


def await_briefly(tries: Iterable[Future[str]]) -> None:
    """Gives the tries that are under way a moment to end, when the coordinator is stopping."""
    wait(tries, _STOP_S)


class Senders:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._threads = ThreadPoolExecutor(AT_ONCE, "notices")
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._is_closed = False

    def begin(self, message: send.Message | send.Alert) -> Future[str]:
        """Begins a try. Its result says what went wrong, and is empty if the message was taken."""
        failure = self._threads.submit(self._run_sender, message)
        failure.add_done_callback(lambda _: self._wake())
        return failure

    def close(self) -> None:
        self._is_closed = True
        for process in list(self._processes):
            process.kill()
        self._threads.shutdown(cancel_futures=True)

    def _run_sender(self, message: send.Message | send.Alert) -> str:
        """Returns what went wrong, if anything. The URL goes by a pipe, where `ps` does not show it."""
        command = (sys.executable, "-P", "-m", send.__name__)
        pipe = subprocess.PIPE
        try:
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
                self._processes.add(process)
                try:
                    if self._is_closed:
                        return "the coordinator has stopped"
                    said, _ = process.communicate(msgspec.json.encode(message), _TRY_S)
                finally:
                    process.kill()
                    self._processes.discard(process)
        except subprocess.TimeoutExpired:
            return f"it did not answer within {_TRY_S:g}s"
        except OSError as error:
            return f"the sender could not be started ({error.strerror})"
        if process.returncode == 0:
            return ""
        return said.decode(errors="replace").strip() or f"the sender exited with {process.returncode}"
