"""Starts one guest at idle priority, and makes sure that nothing of it outlives the agent.

This runs as a program of its own, in a bare interpreter, so it imports nothing of Harvester. As a subreaper
it inherits every orphan, so its descendants are exactly the guest's processes. It kills them all soon after
the main one ends, when its line to the agent closes, which happens however the agent dies, or when the bell
rings: a named pipe through which a later attempt on the same host asks for the job's folder.

The agent writes the plan down the line. Back come the guest's pid and, if it ends by itself, its status.
"""

import ctypes
import marshal
import os
import select
import signal
import sys
import time

CONTROL_PID = "{pid}"
"""The control variable's value starts with this, which becomes the guest's pid."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LOWEST_PRIORITY = 19
_AUTOGROUP_TRIES = 200
_LINGER_S = 3.0
_LINGER_STEP_S = 0.005


def children(pid: int) -> list[int]:
    found: list[int] = []
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return found
    for thread in threads:
        try:
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing:
                found += map(int, listing.read().split())
        except OSError:
            continue
    return found


def signal_descendants(root: int, number: int) -> None:
    """Parents first, so that a stopped or killed parent has no time to add to its children."""
    pending = children(root)
    while pending:
        pid = pending.pop()
        try:
            os.kill(pid, number)
        except OSError:
            continue
        pending += children(pid)


def lower_autogroup(pid: int) -> bool:
    """Linux shares the CPU between sessions first, so without this, idle priority means nothing.

    False if it must be tried again: the kernel allows an ordinary user ten such changes a second.
    """
    try:
        with open(f"/proc/{pid}/autogroup", "wb", buffering=0) as autogroup:
            autogroup.write(b"%d" % _LOWEST_PRIORITY)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _become_guest(line: int, command: list[bytes], environment: dict[str, str], control: str) -> None:
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for _ in range(_AUTOGROUP_TRIES):
        if lower_autogroup(os.getpid()):
            break
        time.sleep(0.02)
    os.write(line, b"%d\n" % os.getpid())
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    with open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")  # If memory runs out, the kernel ends a guest and not the owner's program.
    if control in environment:
        environment[control] = environment[control].replace(CONTROL_PID, str(os.getpid()), 1)
    os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # This lowers its disk priority too.
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        machine = environment["HARVESTER_MACHINE"]
        if isinstance(error, FileNotFoundError) and os.path.isfile(command[0]):
            is_path = b"/" in command[0]
            cause = (
                "its #! line names no program, or ends in CRLF" if is_path else "write it with ./ in front"
            )
        os.write(2, f"harvester: cannot run {os.fsdecode(command[0])!r} on {machine}: {cause}\n".encode())
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _await_end(guest: int, line: int, bell: int, signals: int) -> int | None:
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == guest:
            return status
        if pid == 0:
            if signals not in select.select([line, bell, signals], [], [])[0]:
                return None
            os.read(signals, 4096)


def _linger(line: int, bell: int) -> None:
    """Gives what outlives the main process, such as a `tee`, time to finish. Time spent frozen is free."""
    waited_s = 0.0
    while waited_s < _LINGER_S:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            is_frozen = os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return
        pause_s = 20 * _LINGER_STEP_S if is_frozen else _LINGER_STEP_S
        if select.select([line, bell], [], [], pause_s)[0]:
            raise InterruptedError
        waited_s += 0 if is_frozen else pause_s
    os.write(2, b"harvester: killing the processes that the job left running\n")


def _kill_all() -> None:
    while True:
        signal_descendants(os.getpid(), signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.002)


def _main() -> None:
    line = os.dup(int(sys.argv[1]))  # A low number suits `select`, and the guest does not inherit a copy.
    os.close(int(sys.argv[1]))
    with open(line, "rb", closefd=False) as plan:
        command, environment, control, bell_path = marshal.load(plan)
    bell = os.open(bell_path, os.O_RDWR)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    guest = os.fork()
    if guest == 0:
        try:
            _become_guest(line, command, environment, control)
        finally:
            os._exit(126)
    try:
        if (status := _await_end(guest, line, bell, signals)) is not None:
            _linger(line, bell)
            os.write(line, b"%d\n" % os.waitstatus_to_exitcode(status))
    finally:
        _kill_all()
        os._exit(0)


if __name__ == "__main__":
    _main()
