"""Runs the supervisor, which starts the guest, waits for it, and clears up."""

import os
import resource
import select
import sys
import time

from . import OWN_PID, cgroup
from .descendants import LOWEST_PRIORITY, signal, signal_descendants

assert sys.platform != "win32"
from .execs import Execs
from .plan_reader import read_plan

if sys.platform == "darwin":
    from . import darwin as system
else:
    from . import linux as system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LINGER_STEP_S = 0.002
_FROZEN_STEP_S = 0.1

_linger_s = 3.0


class _Relay:
    """The supervisor's socket to the process that connects a guest's own network to the machine's."""

    def __init__(self) -> None:
        import socket

        self._socket, self.far_end = socket.socketpair()
        self._no_more_writing = socket.SHUT_WR

    def finish(self, agent_socket: int, takeover_pipe: int) -> bool:
        """Waits until what the guest sent has left. Returns False if that was cut short."""
        self.far_end.close()
        self._socket.shutdown(self._no_more_writing)
        return select.select([agent_socket, takeover_pipe, self._socket.fileno()], [], [])[0] == [
            self._socket.fileno()
        ]


def main(inherited_socket: int) -> None:
    agent_socket, plan = read_plan(inherited_socket)
    takeover_pipe = os.open(plan["takeover_pipe"], os.O_RDWR)
    execs = Execs(plan)
    system.adopt_orphans()
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGTERM, _leave_the_deadline_to_the_agent)
    cgroups = cgroup.create(plan["cgroups"], plan["shared_cgroup"])
    relay = _Relay() if plan["network"] else None
    if (guest := os.fork()) == 0:
        _become_guest(agent_socket, plan, cgroups, relay.far_end.fileno() if relay else None)
    try:
        status = _await_end(guest, agent_socket, takeover_pipe, signals, execs)
        if status is not None:
            execs.close()
        if (
            status is not None
            and (relay is None or relay.finish(agent_socket, takeover_pipe))
            and _linger(agent_socket, takeover_pipe)
        ):
            os.write(
                agent_socket,
                b"%d %d\n" % (os.waitstatus_to_exitcode(status), cgroup.memory_when_stopped(cgroups)),
            )
    finally:
        try:
            _kill_all(guest)
            _send_account(agent_socket)
            cgroup.remove(cgroups, plan["shared_cgroup"])
        finally:
            os._exit(0)


def _send_account(agent_socket: int) -> None:
    """Sends the last line: the guest's cpu time in microseconds, and its largest process's peak in bytes."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    try:  # noqa: SIM105  (Importing contextlib would slow the supervisor's start.)
        os.write(agent_socket, b"%d %d\n" % (1e6 * (used.ru_utime + used.ru_stime), peak_bytes))
    except OSError:  # The agent has died.
        pass


def _leave_the_deadline_to_the_agent(*_: object) -> None:
    """Stops timing the guest's leftover processes. After SIGTERM, a wrapper's child needs its whole grace."""
    global _linger_s
    _linger_s = float("inf")


def _become_guest(
    agent_socket: int, plan: "dict[str, Any]", cgroups: list[str], relay_socket: int | None
) -> None:
    command = plan["command"]
    environment = plan["environment"]
    code = 126
    try:
        detach(agent_socket, plan["has_low_priority"])
        cgroup.join(cgroups)
        system.confine(plan, relay_socket)
        os.umask(plan["umask"])  # The folders that the sandbox is made of must not get the job's umask.
        if (control := plan["control"]) in environment:
            environment[control] = environment[control].replace(OWN_PID, str(os.getpid()), 1)
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError):
            code = 127
        cause = getattr(error, "strerror", None) or error
        os.write(2, f"harvester: cannot run {command[0]!r}: {cause}\n".encode())
    finally:
        os._exit(code)


def detach(agent_socket: int, has_low_priority: bool) -> None:
    """Gives a fork of the supervisor a session and the usual signals, and tells the agent its pid."""
    os.setsid()
    if has_low_priority:
        system.lower_session()
        os.setpriority(os.PRIO_PROCESS, 0, LOWEST_PRIORITY)
    os.write(agent_socket, b"%d\n" % os.getpid())
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)


def _await_end(guest: int, agent_socket: int, takeover_pipe: int, signals: int, execs: Execs) -> int | None:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == guest:
            return status
        if pid:
            execs.note_end(pid)
            continue
        sources = [agent_socket, takeover_pipe, signals, *execs.descriptors]
        readable = select.select(sources, [], [], execs.timeout_s)[0]
        if signals in readable:
            os.read(signals, 4096)
        elif agent_socket in readable or takeover_pipe in readable:
            return None
        else:
            execs.attend(readable)


def _linger(agent_socket: int, takeover_pipe: int) -> bool:
    """Gives what outlives the main process, such as a `tee`, time to finish. Returns False if cut short."""
    waited_s = 0.0
    while waited_s < _linger_s:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            is_frozen = system.has_a_frozen_child()
        except ChildProcessError:
            return True
        if select.select(
            [agent_socket, takeover_pipe], [], [], _FROZEN_STEP_S if is_frozen else _LINGER_STEP_S
        )[0]:
            return False
        waited_s += 0 if is_frozen else _LINGER_STEP_S
    os.write(2, b"harvester: killing the processes that the job left running\n")
    return True


def _kill_all(guest: int) -> None:
    while True:
        signal_descendants(os.getpid(), signal.SIGKILL, guest)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.002)
