"""Starts one command of `harvester exec` inside the guest's sandbox, with the guest's confinement.

It takes three processes. The *entrant* joins the guest's namespaces and gives up its rights, but stays
outside the pid namespace, where the guest cannot see it. Only then does it fork the *reaper*, which is
inside, and which adopts the command's orphans so that they never become part of the job. The third is the
command.

The guest may have arranged its own mounts. So once those are joined, nothing is imported, and no file is
opened until the rights are gone.

The channel to the agent keeps messages apart. The entrant sends its pid, awaits a byte, and sends
`EXEC_STARTED` with the terminal's master if there is one. The reaper later sends the command's exit code.
"""

import contextlib
import ctypes
import fcntl
import marshal
import os
import socket
import stat
import sys
import termios

from . import EXEC_STARTED, cgroup, joining, linux, namespaces, restrictions
from .descendants import signal

assert sys.platform == "linux"
from .execs import KILLING
from .main import detach

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OWN_FAILURE = 125
_KILLED_BY_SIGNAL = 128
_SHELL = "/bin/sh"
_NAME = b"harvester-exec"
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_ARGUMENTS_FIELDS = slice(47, 49)
_TERMINAL_MODE = stat.S_ISVTX | 0o600
"""The sticky bit tells the agent's sensor that typing at this terminal is not the owner's."""
_TIOCSPTLCK = 0x40045431
_TIOCGPTPEER = 0x5441


def main(
    plan: "dict[str, Any]",
    channel: int,
    order_file: int,
    guest: int,
    stdin: int,
    stdout: int,
    stderr: int,
) -> None:
    """`guest` is the folder in /proc of the process whose namespaces are to be joined."""
    for number, stream in enumerate((stdin, stdout, stderr)):
        os.dup2(stream, number)
    with open(order_file, "rb") as file:
        order = marshal.load(file)
    namespaces.close_all_but(channel, guest)
    os.set_inheritable(channel, False)
    try:
        detach(channel, plan["has_low_priority"])
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if not os.read(channel, 1):
            return
        cgroup.join(list(filter(os.path.exists, plan["cgroups"])))
        linux.set_limits(plan)
        _rename()
        shell = _copy_of_shell()
        masters = _confine(plan, order, guest)
        with socket.socket(fileno=os.dup(channel)) as agent:
            socket.send_fds(agent, [EXEC_STARTED], masters)
        namespaces.close_all_but(channel, shell)
        if os.fork() == 0:
            _reap(order, channel, shell)
        os.closerange(0, os.sysconf("SC_OPEN_MAX"))
        os.wait()
    except OSError as error:
        os.write(2, f"harvester: cannot enter the job's sandbox: {error}\n".encode(errors="replace"))
        os.write(channel, b"%d" % _OWN_FAILURE)


def _rename() -> None:
    """Changes this process's name and command line, so that a job's `pgrep python` does not find it."""
    restrictions.libc.prctl(_PR_SET_NAME, _NAME, 0, 0, 0)
    with open("/proc/self/stat", "rb") as status:
        start, end = map(int, status.read().split()[_ARGUMENTS_FIELDS])
    ctypes.memmove(start, _NAME.ljust(end - start, b"\0"), end - start)


def _copy_of_shell() -> int:
    """Returns the first program to be run inside, which is a copy that lies in no folder.

    A script that starts with `#!/proc/self/exe` is run by the program that started it. If that were the
    agent's Python, the guest could reach that file, on a mount that it might write to.
    """
    with open(_SHELL, "rb") as file:
        return restrictions.file_in_memory(file.read())


def _confine(plan: "dict[str, Any]", order: "dict[str, Any]", guest: int) -> list[int]:
    """Becomes a guest. Returns the master of the new terminal, if one was asked for."""
    sys.meta_path.clear()
    if plan["account"]:
        os.fchown(0, *plan["account"])
    _hide()
    has_joined_users = joining.join(guest, plan["account"], needs_terminals=bool(order["window"]))
    _hide()  # A change of account may have undone it.
    os.chdir(order["root"] + order["folder"])
    masters = [_open_terminal(order["root"], order["window"])] if order["window"] else []
    if plan["landlock"]:
        rights, allows_network = plan["landlock"]
        terminals = ("/dev/tty", os.ttyname(0)) if masters else ()
        rights = [*rights, *((path, restrictions.WRITE) for path in terminals)]
        # The paths had no links when the job started. It may have put one in place of a share since.
        restrictions.landlock(rights, allows_network, follows_links=False)
    if has_joined_users:
        joining.drop_capabilities(but_for_an_image=bool(order["root"]))
    elif plan["landlock"]:
        restrictions.drop_capabilities()
    restrictions.die_with_parent()
    os.umask(plan["umask"])
    return masters


def _hide() -> None:
    """Keeps the guest from tracing this process and its forks, and from following their links in /proc."""
    restrictions.checked(restrictions.libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0))


def _open_terminal(root: str, window: tuple[int, int]) -> int:
    """Gives this session a new terminal as its standard streams, and returns the terminal's master."""
    master = os.open(f"{root}/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
    fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
    terminal = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY)
    os.fchmod(terminal, _TERMINAL_MODE)
    termios.tcsetwinsize(terminal, window)
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for stream in (0, 1, 2):
        os.dup2(terminal, stream)
    return master


def _reap(order: "dict[str, Any]", channel: int, shell: int) -> None:
    """Starts the command, reports its end, and ends when it has no child left."""
    restrictions.adopt_orphans()
    restrictions.die_with_parent()
    if (command := os.fork()) == 0:
        _become_command(order, shell)
    os.closerange(0, 3)
    try:
        while True:
            pid, status = os.waitpid(-1, os.WUNTRACED)
            if pid == command and not os.WIFSTOPPED(status):
                _report(os.waitstatus_to_exitcode(status), channel)
            elif pid == command and os.WSTOPSIG(status) == signal.SIGTSTP:
                with contextlib.suppress(OSError):
                    os.killpg(command, signal.SIGCONT)  # After Ctrl-Z, no shell is there to continue it.
    finally:
        os._exit(0)


def _report(code: int, channel: int) -> None:
    """Sends the command's exit code, unless it is the supervisor that has killed the command."""
    if not (code == -signal.SIGKILL and KILLING in signal.sigpending()):
        with contextlib.suppress(OSError):
            os.write(channel, b"%d" % (code if code >= 0 else _KILLED_BY_SIGNAL - code))


def _become_command(order: "dict[str, Any]", shell: int) -> None:
    try:
        restrictions.die_with_parent()
        os.setpgid(0, 0)
        if order["window"]:
            os.tcsetpgrp(0, os.getpid())
        words = order["command"]
        if order["image_command"]:
            file = restrictions.file_in_memory(order["image_command"])
            os.set_inheritable(file, True)
            words = [*words, str(file)]
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execve(shell, words, order["variables"])
    except (OSError, ValueError) as error:
        os.write(2, f"harvester: cannot start the command: {error}\n".encode(errors="replace"))
    finally:
        os._exit(_OWN_FAILURE)
