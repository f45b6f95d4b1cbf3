"""The warden's own life: start the guest, wait, and clear up."""

import marshal
import os
import resource
import select
import time

from . import OWN_PID, cgroup, walls
from .family import LOWEST_PRIORITY, lower_autogroup, signal, signal_descendants, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_AUTOGROUP_TRIES = 200
_LINGER_S = 3.0
_LINGER_STEP_S = 0.002
_FROZEN_STEP_S = 0.1


def main(inherited_line: int) -> None:
    line = os.dup(inherited_line)  # A low number suits `select`, and the guest does not inherit a copy.
    os.close(inherited_line)
    with open(line, "rb", closefd=False) as file:
        plan = marshal.load(file)
    bell = os.open(plan["bell"], os.O_RDWR)
    walls.adopt_orphans()
    signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    cgroups = cgroup.create(plan["cgroups"])
    if (guest := os.fork()) == 0:
        _become_guest(line, plan, cgroups)
    try:
        if (status := _await_end(guest, line, bell, signals)) is not None and _linger(line, bell):
            os.write(
                line, b"%d %d\n" % (os.waitstatus_to_exitcode(status), cgroup.memory_when_stopped(cgroups))
            )
    finally:
        try:
            _kill_all()
            cgroup.remove(cgroups)
        finally:
            os._exit(0)


def _become_guest(line: int, plan: "dict[str, Any]", cgroups: list[str]) -> None:
    command, environment, code = plan["command"], plan["environment"], 126
    try:
        _give_way(line)
        cgroup.join(cgroups)
        _limit_threads(plan["threads_max"])
        if plan["slirp4netns"]:
            walls.enter_own_network(plan["slirp4netns"])
        if plan["landlock"]:
            walls.landlock(*plan["landlock"])
        if plan["account"]:
            walls.become(*plan["account"])
        walls.die_with_parent()
        if (control := plan["control"]) in environment:
            environment[control] = environment[control].replace(OWN_PID, str(os.getpid()), 1)
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        code += isinstance(error, FileNotFoundError)
        cause = getattr(error, "strerror", None) or error
        os.write(2, f"harvester: cannot run {command[0]!r}: {cause}\n".encode())
    finally:
        os._exit(code)


def _give_way(line: int) -> None:
    os.setsid()
    for _ in range(_AUTOGROUP_TRIES):
        if lower_autogroup(os.getpid()):
            break
        time.sleep(0.02)
    os.write(line, b"%d\n" % os.getpid())
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    write("/proc/self/oom_score_adj", "1000")  # If memory runs out, a guest goes and not the owner's program.
    os.setpriority(os.PRIO_PROCESS, 0, LOWEST_PRIORITY)
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # This lowers its disk priority too.


def _limit_threads(most: int) -> None:
    """The kernel counts all of an account's threads, so the limit sits on top of those that exist."""
    with open("/proc/loadavg", "rb") as load:
        limit = most + int(load.read().split()[3].partition(b"/")[2])
    present = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if present == resource.RLIM_INFINITY or present > limit:
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))


def _await_end(guest: int, line: int, bell: int, signals: int) -> int | None:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == guest:
            return status
        if pid == 0:
            if signals not in select.select([line, bell, signals], [], [])[0]:
                return None
            os.read(signals, 4096)


def _linger(line: int, bell: int) -> bool:
    """Gives what outlives the main process, such as a `tee`, time to finish. False if that was cut short."""
    waited_s = 0.0
    while waited_s < _LINGER_S:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            is_frozen = os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return True
        if select.select([line, bell], [], [], _FROZEN_STEP_S if is_frozen else _LINGER_STEP_S)[0]:
            return False
        waited_s += 0 if is_frozen else _LINGER_STEP_S
    os.write(2, b"harvester: killing the processes that the job left running\n")
    return True


def _kill_all() -> None:
    while True:
        signal_descendants(os.getpid(), signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.002)
