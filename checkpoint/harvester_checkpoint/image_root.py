"""Takes a guest from the machine's system into its container image.

Our own programs run on the agent's Python, which needs the machine's libraries. So the sandbox of a job in an
image starts with the usual system folders, and has the job's view under IMAGE_ROOT. The first program
loads what it needs, and then makes that folder its root. The job has no capability with which to leave it.
"""

import _signal
import ctypes
import errno
import marshal
import os
import sys

assert sys.platform == "linux"

from harvester_checkpoint.control import IMAGE_ROOT

_NEW_USER_NAMESPACE = 0x10000000
_CAPABILITY_VERSION_3 = 0x20080522
_CANNOT_RUN = 126
_NOT_FOUND = 127


def main(command_file: str) -> None:
    """Starts a job that does not run under the engine. The file holds its command, variables and folder."""
    with open(command_file, "rb") as file:
        command, variables, folder = marshal.load(file)
    enter_for_good()
    os.chdir(folder or ".")
    _become(command, variables)


def run_beside_job(descriptor: int) -> None:
    """Starts a command of `harvester exec`, which has joined the user namespace that the job is in."""
    with open(descriptor, "rb") as file:
        command, variables = marshal.load(file)
    enter()
    _drop_capabilities()
    _become(command, variables)


def _become(command: list[str], variables: dict[str, str]) -> None:
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these.
        _signal.signal(number, _signal.SIG_DFL)
    os._exit(execute(command, variables))


def enter() -> None:
    """Changes the root. The working folder is inside the new one already."""
    os.chroot(IMAGE_ROOT)
    os.environ["PWD"] = os.getcwd()


def enter_for_good() -> None:
    """Changes the root, and gives up the capability that this took."""
    libc = ctypes.CDLL(None, use_errno=True)
    user = os.getuid()
    group = os.getgid()
    # From another user namespace, /proc/1/root does not lead back out. Root could not map itself in one.
    if user != 0 and libc.unshare(_NEW_USER_NAMESPACE) == 0:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    enter()
    _drop_capabilities()


def _drop_capabilities() -> None:
    header = ctypes.create_string_buffer(_CAPABILITY_VERSION_3.to_bytes(4, sys.byteorder), 8)
    if ctypes.CDLL(None, use_errno=True).capset(header, bytes(24)):
        raise OSError(ctypes.get_errno(), "cannot drop capabilities")


def execute(command: list[str], variables: dict[str, str]) -> int:
    """Does what a shell's `exec` does, since an image may have no shell. Returns an exit code if it fails."""
    name = command[0]
    folders = [""] if "/" in name else variables.get("PATH", "").split(":")
    code, reason = _NOT_FOUND, "not found in the image"
    for path in filter(os.path.exists, (os.path.join(folder, name) for folder in folders)):
        try:
            _execute_file(path, command, variables)
        except FileNotFoundError:
            code, reason = _NOT_FOUND, "the image lacks the interpreter or the C library that it needs"
        except OSError as error:
            code, reason = _CANNOT_RUN, str(error.strerror)
    os.write(2, os.fsencode(f"harvester: {name}: {reason}\n"))
    return code


def _execute_file(path: str, command: list[str], variables: dict[str, str]) -> None:
    try:
        os.execve(path, command, variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        with open(path, "rb") as file:
            if b"\0" in file.readline(256):
                raise
        os.execve("/bin/sh", ["sh", path, *command[1:]], variables)  # It is a script with no `#!` line.
