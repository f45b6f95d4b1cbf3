"""Runs a coordinator and a dedicated agent on this machine, for as long as one command needs them.

A private pool lives in a temporary folder, which its command locks. The folder is removed afterwards, unless
it holds a result that the user has not got. Then it moves to `kept/ID` in the member's folder, and the
commands that read a result start its coordinator again.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from harvester.errors import HarvesterError
from harvester.host import locks, paths
from harvester.host.service import LIFELINE, PRIVATE_POOL
from harvester.host.terminal import notice
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import home_id
from harvester.protocol.messages import AskWhy, ListMachines, Machines, Why
from harvester_checkpoint.store import disk

_PREFIX = "harvester-pool-"
_LOCKS = ("lock", "coordinator/lock", "agent/lock")
_UNDELIVERED = "undelivered"
"""A file of this name holds the id of a job that has ended, until its user has all of its result."""
_START_S = 30.0
_STOP_S = 10.0


class PrivatePool:
    """A pool of this one machine. Entering it starts the daemons, and leaving it stops them."""

    def __init__(self, member: MemberFolder) -> None:
        self._member = member
        self.folder = MemberFolder(Path(tempfile.mkdtemp(prefix=_PREFIX)))
        self._daemons = _Daemons(self.folder)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with self._cleanup as on_failure:
            on_failure.callback(_put_away, self.folder, self._member)
            on_failure.enter_context(locks.once_free(self.folder.path / _LOCKS[0]))
            on_failure.callback(self._daemons.stop)
            self._daemons.start("coordinator", "--listen", "127.0.0.1:0")
            clear_abandoned(self._member)
            self._daemons.await_ready(
                lambda: self.folder.has_joined and self.folder.membership().endpoint.address.port != 0
            )
            hasty = ("--save-after", "0", "--save-limit", "0")
            # The jobs are the user's own, so they run even where they cannot be isolated.
            trusting = ("--allow-network", "--allow-host-network", "--allow-root-guests")
            cache = self._member.make("cache")  # It keeps environments from one private pool to the next.
            self._daemons.start("agent", "--dedicated", "--cache-folder", str(cache), *trusting, *hasty)
            with connect(self.folder.membership().endpoint) as channel:
                self._daemons.await_ready(lambda: bool(channel.call(ListMachines(), Machines).machines))
            self._cleanup = on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def check(self, job: str, *, awaits_machine: bool) -> None:
        """Raises if a daemon has stopped, or if the job waits for a machine, since no other will come."""
        self._daemons.check()
        if awaits_machine:
            with connect(self.folder.membership().endpoint) as channel:
                refusals = channel.call(AskWhy(job), Why).why.machines
            if reason := "".join(refusals.values()):
                raise HarvesterError(f"this machine cannot run the job: {reason}")

    def keep_result(self, job: str) -> None:
        """Makes the pool's data outlive this command, however that ends."""
        (self.folder.path / _UNDELIVERED).write_text(job)

    def drop_result(self) -> None:
        (self.folder.path / _UNDELIVERED).unlink(missing_ok=True)


def clear_abandoned(member: MemberFolder) -> None:
    """Puts away the pools of killed commands, and reminds the user of each result that is being kept."""
    for pool in _idle_pools():
        with suppress(OSError, HarvesterError):
            _put_away(pool, member)
    for job in _kept_pools(member):
        notice(
            f"job {job}'s result is still kept; `harvester fetch {job}` or `harvester forget {job}` ends that"
        )


def find_kept(member: MemberFolder, job: str) -> MemberFolder | None:
    """Returns the private pool that was kept for a job's result, if there is one."""
    kept = _kept_pools(member)
    if job == "last" and kept and not member.has_joined:
        return max(kept.values(), key=lambda pool: (pool.path / _UNDELIVERED).stat().st_mtime)
    return kept.get(job)


@contextmanager
def reopened(pool: MemberFolder) -> Iterator[None]:
    """Runs the coordinator of a kept pool."""
    daemons = _Daemons(pool)
    with locks.once_free(pool.path / _LOCKS[0]):
        try:
            daemons.start("coordinator", "--listen", "127.0.0.1:0")
            daemons.await_ready(lambda: b"listening" in daemons.log_of("coordinator").read_bytes())
            yield
        finally:
            daemons.stop()


def _kept_pools(member: MemberFolder) -> dict[str, MemberFolder]:
    """Includes the pools that could not be moved out of the temporary folder."""
    pools = [*map(MemberFolder, member.path.glob("kept/*")), *_idle_pools()]
    markers = ((pool.path / _UNDELIVERED, pool) for pool in pools)
    return {marker.read_text(): pool for marker, pool in markers if marker.exists()}


def _idle_pools() -> list[MemberFolder]:
    """Lists this account's temporary pools that no process is using."""
    pools = []
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            is_ours = not path.is_symlink() and (sys.platform == "win32" or path.stat().st_uid == os.getuid())
            # A pool's command has taken the lock by the time that it starts the coordinator.
            if (
                is_ours
                and (path / "coordinator.log").exists()
                and all(_is_free(path / each) for each in _LOCKS)
            ):
                pools.append(MemberFolder(path))
    return pools


def _is_free(lock: Path) -> bool:
    if not lock.exists():
        return True
    with locks.if_free(lock) as is_free:
        return is_free


def _put_away(pool: MemberFolder, member: MemberFolder) -> None:
    """Removes a pool whose daemons have gone, or moves it to where a restart of the machine will spare it."""
    if pool.has_joined:  # An agent that was killed has left its guest's folder behind.
        home = home_id(pool.membership().coordinator_key)
        for workspace in paths.WORKSPACES.glob(f"harvester-{home}-*"):
            disk.remove(workspace)
    if (marker := pool.path / _UNDELIVERED).exists():
        disk.remove(pool.path / "agent")
        target = member.make("kept") / marker.read_text()
        try:
            shutil.move(pool.path, target)
        except OSError:  # The member's disk has no room, so the pool stays where it is.
            if marker.exists():
                disk.remove(target)
    else:
        disk.remove(pool.path)


class _Daemons:
    """The processes of one private pool. They stop by themselves if this one is killed."""

    def __init__(self, folder: MemberFolder) -> None:
        self._folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def log_of(self, name: str) -> Path:
        return self._folder.path / f"{name}.log"

    def start(self, name: str, *flags: str) -> None:
        with open(self.log_of(name), "wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "harvester", name, *flags],
                cwd=self._folder.path,
                env={
                    **os.environ,
                    "HARVESTER_HOME": str(self._folder.path),
                    LIFELINE: "1",
                    PRIVATE_POOL: "1",
                },
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the command to act on.
            )

    def check(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                last_words = self.log_of(name).read_text(errors="replace").splitlines()[-1:]
                raise HarvesterError(": ".join([f"the private pool's {name} has stopped", *last_words]))

    def await_ready(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_S
        while not is_ready():
            self.check()
            if time.monotonic() > deadline:
                raise HarvesterError(f"the private pool did not start within {_START_S:g}s")
            time.sleep(0.01)

    def stop(self) -> None:
        for process in reversed(self._processes.values()):
            try:
                process.communicate(timeout=_STOP_S)  # This closes its lifeline.
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
