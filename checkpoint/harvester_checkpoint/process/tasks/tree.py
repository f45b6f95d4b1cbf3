"""Makes a job's processes and threads again, with their ids, parents, sessions and groups.

Each is forked from its parent by a remote call, after the next id has been chosen. An orphan whose session
or group has lost its leader gets a helper in that leader's place, which then ends.
"""

import errno
import os
import resource
import signal
import socket
import struct
import sys
from collections.abc import Callable, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process import namespaces
from harvester_checkpoint.process.errors import Refused, Unloadable
from harvester_checkpoint.process.image.records import Kin, Process, Program, Zombie
from harvester_checkpoint.process.kernel import procfs, ptrace
from harvester_checkpoint.process.kernel.calls import Call, error_of
from harvester_checkpoint.process.tasks import attributes
from harvester_checkpoint.process.tasks.halt import INIT, HaltedProcess
from harvester_checkpoint.process.tasks.remote import Remote, run_to_end

_AS_A_THREAD = 0x50F00
"""These are CLONE_VM, CLONE_FS, CLONE_FILES, CLONE_SIGHAND, CLONE_THREAD and CLONE_SYSVSEM."""
_INTERRUPTED_BY_A_SIGNAL = -513

FillMemory = Callable[[Remote, Program, Program | None], None]
"""Gives a process its memory. If the process is a fork of another, the last argument is that one's state."""


def save_kin(process: HaltedProcess, stat: procfs.Stat, parents_session: int) -> Kin:
    if stat.session not in (process.pid, parents_session) and process.parent != INIT:
        raise Refused("is in another session than its parent")
    if stat.exit_signal != signal.SIGCHLD:
        raise Refused("was made by an unusual kind of clone")
    if stat.has_terminal:
        raise Refused("has a terminal")
    return Kin(process.pid, process.parent, process.parent_thread, stat.group, stat.session)


def make_thread(remote: Remote, tid: int = 0) -> int:
    """Adds a stopped thread to a process, with this id or with any."""
    return _create(remote, remote.pid, Call.CLONE, _AS_A_THREAD, tid)


class TreeBuilder:
    def __init__(
        self,
        processes: Sequence[Process],
        channel: socket.socket,
        path_of: Callable[[int], str],
        fill_memory: FillMemory,
    ) -> None:
        """Every process inherits `channel`, and no other descriptor."""
        self.remotes: dict[int, Remote] = {}
        self._processes = processes
        self._channel = channel
        self._path_of = path_of
        self._fill_memory = fill_memory
        self._used_ids = {INIT} | {number for process in processes for number in process.kin}
        for _, state in processes:
            self._used_ids.update(each.tid for each in (state.threads if isinstance(state, Program) else ()))

    def build(self) -> None:
        orphans: dict[int, list[Process]] = {}
        for process in self._children_of(INIT):
            if process.kin.session in (0, process.kin.pid):
                self._build(process, None, None)
            else:
                orphans.setdefault(process.kin.session, []).append(process)
        unmade = {process.kin.pid for process in self._processes}
        while orphans:
            unmade -= self.remotes.keys()
            session = next((session for session in orphans if session not in unmade), None)
            if session is None:
                raise Unloadable("its sessions cannot be made again")
            self._build_orphans(session, orphans.pop(session))
        self._join_groups()
        for kin, state in self._processes:
            if isinstance(state, Zombie):
                _end(self.remotes.pop(kin.pid), state.wait_status)

    def _children_of(self, pid: int) -> list[Process]:
        return [process for process in self._processes if process.kin.parent == pid]

    def _build(self, process: Process, creator: Remote | None, parent: Program | None) -> None:
        kin, state = process
        remote = self._fork(creator, kin.pid, kin.parent_thread if parent else 0)
        if kin.session == kin.pid:
            remote.call(Call.SETSID)
        if isinstance(state, Program):
            attributes.prepare_exec(remote, state.attributes)
            is_a_copy = parent is not None and parent.executable == state.executable
            if not is_a_copy:
                remote = self._exec(remote, self._path_of(state.executable))
            self._fill_memory(remote, state, parent if is_a_copy else None)
            for thread in state.threads:
                if thread.tid != kin.pid:
                    make_thread(remote, thread.tid)
            for child in self._children_of(kin.pid):
                self._build(child, remote, state)
        self.remotes[kin.pid] = remote

    def _build_orphans(self, session: int, orphans: list[Process]) -> None:
        leader = self.remotes.get(session)
        helper = self._fork(leader, self._unused_id() if leader else session)
        if not leader:
            helper.call(Call.SETSID)
        for orphan in orphans:
            self._build(orphan, helper, None)
        _dismiss(helper, leader)

    def _join_groups(self) -> None:
        groups: dict[int, list[Remote]] = {}
        for kin, _ in self._processes:
            if kin.group != kin.session:
                groups.setdefault(kin.group, []).append(self.remotes[kin.pid])
        helpers = {
            group: self._fork(members[0], group)
            for group, members in groups.items()
            if group not in self.remotes
        }
        for group in groups:
            (helpers.get(group) or self.remotes[group]).call(Call.SETPGID, 0, 0)
        for group, members in groups.items():
            for member in members:
                member.call(Call.SETPGID, 0, group)
        for group, helper in helpers.items():
            _dismiss(helper, groups[group][0])

    def _unused_id(self) -> int:
        return min(set(range(INIT, len(self._used_ids) + 2)) - self._used_ids)

    def _fork(self, parent: Remote | None, pid: int, parent_thread: int = 0) -> Remote:
        if parent:
            return Remote(_create(parent, parent_thread or parent.pid, Call.FORK, 0, pid), parent)
        namespaces.choose_next_pid(pid)
        is_ready, say_ready = os.pipe()
        if (made := os.fork()) == 0:
            self._wait_to_be_traced()
        os.close(say_ready)
        os.read(is_ready, 1)
        os.close(is_ready)
        _check_id(made, pid)
        ptrace.seize(pid)
        while not (stop := ptrace.await_stop(pid)).is_an_interruption:
            ptrace.interrupt(pid)
            ptrace.proceed(pid, stop.signal_on_its_way)
        ptrace.set_signal_mask(pid, ptrace.ALL_SIGNALS)
        remote = Remote(pid)
        remote.map_scratch()
        return remote

    def _wait_to_be_traced(self) -> None:
        """Runs in a child of init. Closing its descriptors tells init that it is ready."""
        try:
            namespaces.drop_capabilities()
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
                signal.signal(number, signal.SIG_DFL)
            self._channel.set_inheritable(True)

            os.closerange(0, self._channel.fileno())
            os.closerange(self._channel.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            while True:
                signal.pause()
        finally:
            os._exit(1)

    def _exec(self, remote: Remote, path: str) -> Remote:
        """Gives a process an empty address space and the right /proc/self/exe. No instruction of it runs."""
        name = remote.put(os.fsencode(path) + b"\0")
        try:
            remote.call(Call.EXECVE, name, struct.pack("2Q", name, 0), bytes(8))
        except OSError as error:
            raise Unloadable(
                f"{path} cannot be run here: {os.strerror(error.errno or errno.ENOEXEC)}"
            ) from None
        remote.close()
        return Remote(remote.pid)


def _create(parent: Remote, thread: int, number: int, flags: int, wanted: int) -> int:
    made = _INTERRUPTED_BY_A_SIGNAL
    while made == _INTERRUPTED_BY_A_SIGNAL:  # Each try uses up the chosen id.
        if wanted:
            namespaces.choose_next_pid(wanted)
        made = parent.try_call(number, [flags], thread)
    if made < 0:
        raise error_of(number, -made)
    ptrace.await_stop(made)
    _check_id(made, wanted or made)
    return made


def _check_id(made: int, wanted: int) -> None:
    if made != wanted:
        raise Unloadable(f"no process can have the id {wanted} here")


def _dismiss(helper: Remote, parent: Remote | None) -> None:
    _end(helper, 0)
    if parent:
        parent.call(Call.WAIT4, helper.pid, 0, 0, 0)


def _end(remote: Remote, wait_status: int) -> None:
    if os.WIFEXITED(wait_status):
        remote.call_to_end(Call.EXIT_GROUP, os.WEXITSTATUS(wait_status))
    else:
        resource.prlimit(remote.pid, resource.RLIMIT_CORE, (0, 0))
        number = os.WTERMSIG(wait_status)
        ptrace.set_signal_mask(remote.pid, ptrace.ALL_SIGNALS & ~(1 << number - 1))
        os.kill(remote.pid, number)
        if number == signal.SIGKILL:
            os.waitpid(remote.pid, ptrace.ANY_KIND_OF_CHILD)
        else:
            run_to_end(remote.pid)
    remote.close()
