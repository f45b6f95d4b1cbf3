"""Lets a program ask its test for a save, and wait until that is over."""

import ctypes
import os
import time

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
libc.mmap.restype = libc.shmat.restype = ctypes.c_void_p


def ask(what="move"):
    """`what` is `move`, `checkpoint` or `round`. Returns `done`, or the refusal."""
    with open("/tmp/asking", "w") as file:
        file.write(what)
    os.rename("/tmp/asking", "/tmp/asked")
    while not os.path.exists("/tmp/answer"):
        time.sleep(0.005)
    with open("/tmp/answer") as file:
        answer = file.read()
    os.remove("/tmp/answer")
    return answer


def call(number, *arguments):
    result = libc.syscall(
        number, *(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    )
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def fork(work):
    if (pid := os.fork()) == 0:
        try:
            os._exit(work() or 0)
        finally:
            os._exit(99)
    return pid


def exit_code_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
