"""Makes the system call that a thread was stopped in go on as if it had never been interrupted.

The kernel restarts most calls by itself when a thread has the call's number and a restart code in its
registers. This module deals with the rest.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys
import time

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Refused
from harvester_checkpoint.process.kernel import ptrace
from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.kernel.ptrace import Registers
from harvester_checkpoint.process.tasks import short_counts
from harvester_checkpoint.process.tasks.remote import Remote

_RESTART_UNLESS_HANDLED = -514
_RESTART_FROM_KERNELS_NOTES = -516
"""The kernel keeps the deadline of such a call in the thread, where nothing can read it."""
_NEVER_RESTARTED = {
    *(Call.EPOLL_WAIT, Call.EPOLL_PWAIT, Call.EPOLL_PWAIT2, Call.RT_SIGTIMEDWAIT),
    # These give up only on a socket that has a timeout.
    *(Call.READ, Call.READV, Call.RECVFROM, Call.RECVMSG, Call.ACCEPT, Call.ACCEPT4),
    *(Call.WRITE, Call.WRITEV, Call.SENDTO, Call.SENDMSG),
}
_TIMESPECS = {Call.RT_SIGTIMEDWAIT: "rdx", Call.EPOLL_PWAIT2: "r10"}
"""These registers point at these calls' timeouts."""
_WITH_DEADLINES = (Call.POLL, Call.NANOSLEEP, Call.FUTEX, Call.CLOCK_NANOSLEEP)
_FUTEX_WAITS = (0, 9)
_FUTEX_MODIFIERS = 0x180
_CLOCKS = range(16)
_POLLED_MAX = 1 << 20
_CODE_LOOKED_AT_BYTES = 32


class CallMender:
    """Mends the call that each thread is stopped in, and remembers the timed waits that it has restarted.

    A restart begins a timeout again, so without those notes a wait that is longer than the time between two
    checkpoints would never end.
    """

    def __init__(self) -> None:
        self._restarted: dict[int, tuple[tuple[int, ...], float]] = {}
        """This holds, for each thread, the registers that tell its call from others, and a time."""

    def mend(self, tid: int) -> None:
        """Sees to it that a thread which has just stopped goes on with its call when it runs again."""
        registers = ptrace.registers(tid)
        earlier = self._restarted.pop(tid, None)
        if registers.orig_rax in _NEVER_RESTARTED and registers.rax in (
            -errno.EINTR,
            _RESTART_UNLESS_HANDLED,
        ):
            since = earlier[1] if earlier and earlier[0] == _signature(registers) else time.monotonic()
            self._restart(tid, registers, since)
            ptrace.set_registers(tid, registers)
            return
        with contextlib.suppress(OSError, Refused):
            if short_counts.may_be_cut_short(tid, registers):
                _send_on_detour(tid, registers)

    def note_resumed(self, tid: int, registers: Registers) -> None:
        self._restarted[tid] = _signature(registers), time.monotonic()

    def _restart(self, tid: int, registers: Registers, since: float) -> None:
        waited_s = time.monotonic() - since
        if registers.orig_rax in (Call.EPOLL_WAIT, Call.EPOLL_PWAIT):
            if (timeout_ms := ctypes.c_int(registers.r10).value) > 0:
                # It is always shortened a little, which tells this call from a new one with the same timeout.
                registers.r10 = max(1, timeout_ms - 1 - int(1000 * waited_s))
            since = time.monotonic()
        elif registers.orig_rax in _TIMESPECS and (
            timespec := getattr(registers, _TIMESPECS[registers.orig_rax])
        ):
            with open(f"/proc/{tid}/mem", "rb", buffering=0) as memory:
                timeout_s = int.from_bytes(os.pread(memory.fileno(), 8, timespec), "little")
            if 1 <= timeout_s <= waited_s:
                registers.rax = -errno.EINTR  # Its caller works out what is left, as it does after SIGCONT.
                return
        registers.rax = _RESTART_UNLESS_HANDLED
        self._restarted[tid] = _signature(registers), since


def for_another_kernel(remote: Remote, live: Registers) -> Registers:
    """Returns registers with which a new thread goes on with the same call.

    A sleep goes on for the time that was left if the kernel has written that down. Any other wait with a
    relative timeout starts that timeout again.
    """
    registers = live.copy()
    if registers.orig_rax < 0 or registers.rax != _RESTART_FROM_KERNELS_NOTES:
        return registers
    if registers.orig_rax == Call.RESTART_SYSCALL:
        if (number := _original_call(remote, registers)) is None:
            registers.rax = -errno.EINTR  # This is a futex or a `poll`, whose callers must expect that.
            return registers
        registers.orig_rax = number
    registers.rax = _RESTART_UNLESS_HANDLED
    if registers.orig_rax == Call.CLOCK_NANOSLEEP and registers.r10:
        registers.rdx = registers.r10
    elif registers.orig_rax == Call.NANOSLEEP and registers.rsi:
        registers.rdi = registers.rsi
    return registers


def _signature(registers: Registers) -> tuple[int, ...]:
    return registers.orig_rax, registers.rsp, registers.rdi, registers.rsi, registers.rdx, registers.r10


def _send_on_detour(tid: int, registers: Registers) -> None:
    mask = ptrace.signal_mask(tid)
    ptrace.set_signal_mask(tid, ptrace.ALL_SIGNALS)
    try:
        with contextlib.closing(Remote(tid)) as remote:
            short_counts.send_on_detour(remote, registers)
    finally:
        ptrace.set_registers(tid, registers)
        ptrace.set_signal_mask(tid, mask)


def _original_call(remote: Remote, registers: Registers) -> int | None:
    """Works out which call a thread has restarted, after the agent froze and thawed it.

    Its number is gone, but its arguments are still in the registers, and the code before it usually shows it.
    """
    if registers.rdi in _CLOCKS and registers.rsi & 0xFFFFFFFF == 0 and registers.rdx >> 32:
        return Call.CLOCK_NANOSLEEP
    code = remote.read(registers.rip - _CODE_LOOKED_AT_BYTES, _CODE_LOOKED_AT_BYTES)
    place, number = max((code.rfind(b"\xb8" + struct.pack("I", each)), each) for each in _WITH_DEADLINES)
    if place >= 0:
        return number
    if registers.rdi not in _CLOCKS and registers.rsi & 0xFFFFFFFF & ~_FUTEX_MODIFIERS in _FUTEX_WAITS:
        return None
    return Call.POLL if 0 <= registers.rsi < _POLLED_MAX else Call.NANOSLEEP
