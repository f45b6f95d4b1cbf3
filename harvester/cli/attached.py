"""Holds what the commands that submit a job and wait for it have in common: their pool, and their signals."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from harvester.cli import entry
from harvester.errors import HarvesterError
from harvester.host.terminal import notice
from harvester.membership.connect import connect
from harvester.membership.member import HOW_TO_GET_A_POOL, MemberFolder
from harvester.model import State
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transport import Endpoint

if TYPE_CHECKING:
    from harvester.client.private_pool import PrivatePool


class OpenPool(NamedTuple):
    channel: RpcClient
    folder: MemberFolder
    """This is the member's own folder, or else the private pool's."""
    private: "PrivatePool | None"

    def watch_over(self, progress: "messages.Progress") -> None:
        """Raises if a private pool cannot run the job, and has it keep the result once there is one."""
        if self.private and progress.job.state.is_final:
            self.private.keep_result(progress.job.id)
        elif self.private and progress.job.state is State.HELD:
            raise HarvesterError(f"the job is held, and nothing can release it here: {progress.job.reason}")
        elif self.private:
            self.private.check(progress.job.id, awaits_machine=progress.awaits_machine)


@contextmanager
def open_pool(member: MemberFolder, *, is_private: bool) -> Iterator[OpenPool]:
    """Connects to the member's pool, or runs a private one for as long as the body lasts."""
    with ExitStack() as stack:
        private = None
        if is_private:
            from harvester.client.private_pool import PrivatePool

            private = stack.enter_context(PrivatePool(member))
        folder = private.folder if private else member
        channel = stack.enter_context(connect(folder.membership().endpoint, persistent=private is None))
        yield OpenPool(channel, folder, private)


def check_can_detach(member: MemberFolder) -> None:
    if not member.has_joined:
        raise HarvesterError(f"-d needs a pool that outlives this command; {HOW_TO_GET_A_POOL}")


def tell_of_private_pool() -> None:
    notice(f"no pool is joined, so this runs here, in a private pool; for more, {HOW_TO_GET_A_POOL}")


def warn_if_unsavable(submitted: messages.Submitted) -> None:
    if submitted.why_unsavable:
        notice(
            f"job {submitted.job} cannot be saved, so it starts again if it is evicted: "
            f"{submitted.why_unsavable}"
        )


def on_hangup(act: Callable[[int], None]) -> None:
    """Has `act` called with an exit code when we are told to stop. Under `nohup`, a hangup stays ignored."""
    for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: act(128 + number))


class CancelOnInterrupt:
    """Cancels jobs on Ctrl-C. We go on following them, so that their last lines and their files come back."""

    def __init__(self, endpoint: Endpoint, how_to_detach: str) -> None:
        self.exit_code = 0
        self._endpoint = endpoint
        self._how_to_detach = how_to_detach
        self._jobs: list[str] = []

    def listen(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self.cancel(entry.INTERRUPTED))

    def attach(self, job: str) -> None:
        self._jobs.append(job)
        if self.exit_code:
            self.cancel(self.exit_code)

    def cancel(self, exit_code: int) -> None:
        self.exit_code = exit_code
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C leaves at once.
        while self._jobs:
            self._cancel(self._jobs.pop())

    def _cancel(self, job: str) -> None:
        try:
            with connect(self._endpoint) as channel:
                channel.call(messages.Cancel(job), messages.Done)
        except HarvesterError as error:
            notice(f"job {job} is not cancelled, since {error}; run `harvester cancel {job}` later")
            if not self._jobs:
                sys.exit(self.exit_code)
            return
        if self.exit_code == entry.INTERRUPTED:
            notice(f"cancelling job {job}; to detach instead, {self._how_to_detach}")
