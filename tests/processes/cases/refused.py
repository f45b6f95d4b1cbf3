"""Each case holds one kind of state that cannot be carried, while the job asks to be moved.

The argument says whether to run the cases that are refused at once, or those that the engine waits out first.
"""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import sys

from asking import ask, call, exit_code_of, fork, libc

CASES = {"lasting": [], "passing": []}
lasting = CASES["lasting"].append
passing = CASES["passing"].append


def in_a_child(set_up):
    """Yields while a child holds what `set_up` makes, and then checks that the child is unharmed."""
    gate, opener = os.pipe()
    ready, say_ready = os.pipe()

    def hold():
        held = set_up()
        os.write(say_ready, b"x")
        os.read(gate, 1)
        del held

    child = fork(hold)
    os.close(say_ready)
    assert os.read(ready, 1), "the child could not set itself up"
    yield
    os.write(opener, b"x")
    assert exit_code_of(child) == 0


@lasting
def terminal():
    return in_a_child(os.openpty)


@lasting
def io_uring():
    return in_a_child(lambda: call(425, 4, ctypes.create_string_buffer(120)))


@lasting
def own_namespaces():
    return in_a_child(lambda: call(272, 0x10000000))


@lasting
def seccomp():
    allow = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
    return in_a_child(lambda: call(317, 1, 0, struct.pack("HP", 1, ctypes.addressof(allow))))


@lasting
def semaphores():
    semaphore = libc.semget(0, 1, 0o600)
    yield
    assert libc.semctl(semaphore, 0, 0) == 0


@lasting
def message_queue():
    queue = libc.msgget(0, 0o600)
    yield
    assert libc.msgctl(queue, 0, None) == 0


@lasting
def posix_queue():
    os.close(call(240, b"queue", os.O_CREAT | os.O_RDWR, 0o600, 0))
    yield
    call(241, b"queue")


@lasting
def signal_driven_input():
    return in_a_child(lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETFL, os.O_ASYNC))


@lasting
def lease():
    return in_a_child(lambda: fcntl.fcntl(os.open("leased", os.O_CREAT), fcntl.F_SETLEASE, fcntl.F_RDLCK))


@lasting
def watch_outside():
    return in_a_child(lambda: call(254, call(294, 0), b"/usr", 0x100))


@lasting
def debugger():
    child = fork(signal.pause)
    call(101, 0x4206, child, 0, 0)
    yield
    os.kill(child, signal.SIGKILL)
    assert exit_code_of(child) == -signal.SIGKILL


@passing
def long_listing():
    for number in range(3000):
        open(f"/tmp/file-{number}", "w").close()
    with os.scandir("/tmp") as entries:
        names = {next(entries).name}
        yield
        assert len({name for name in names | {each.name for each in entries} if "file-" in name}) == 3000
    for number in range(3000):
        os.remove(f"/tmp/file-{number}")


@passing
def unread_datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.sendto(b"x", udp.getsockname())
        yield
        assert udp.recv(1) == b"x"


@passing
def netlink():
    return in_a_child(lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW))


answers = {}
for each in CASES[sys.argv[1]]:
    for _ in each():
        answers[each.__name__] = ask()
answers["afterwards"] = ask()
print(json.dumps(answers))
