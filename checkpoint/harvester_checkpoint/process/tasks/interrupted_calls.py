"""Makes the system call that a thread was stopped in go on as if it had never been interrupted.

The kernel restarts most calls by itself when a thread has the call's number and a restart code in its
registers. This module deals with the rest.
"""

import contextlib
import errno
import mmap
import os
import socket
import stat
import struct
import sys

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Refused
from harvester_checkpoint.process.kernel import procfs, ptrace
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call
from harvester_checkpoint.process.kernel.ptrace import Registers
from harvester_checkpoint.process.tasks.remote import ANONYMOUS, Remote

_RESTART_UNLESS_HANDLED = -514
_RESTART_FROM_KERNELS_NOTES = -516
"""The kernel keeps the deadline of such a call in the thread, where nothing can read it."""
_NEVER_RESTARTED = {
    *(Call.EPOLL_WAIT, Call.EPOLL_PWAIT, Call.EPOLL_PWAIT2, Call.RT_SIGTIMEDWAIT),
    # These give up only on a socket that has a timeout.
    *(Call.READ, Call.READV, Call.RECVFROM, Call.RECVMSG, Call.ACCEPT, Call.ACCEPT4),
    *(Call.WRITE, Call.WRITEV, Call.SENDTO, Call.SENDMSG),
}
_WITH_DEADLINES = (Call.POLL, Call.NANOSLEEP, Call.FUTEX, Call.CLOCK_NANOSLEEP)
_FUTEX_WAITS = (0, 9)
_FUTEX_MODIFIERS = 0x180
_CLOCKS = range(16)
_POLLED_MAX = 1 << 20
_CODE_LOOKED_AT_BYTES = 32


def resume_later(tid: int) -> None:
    """Sees to it that a thread which has just stopped goes on with its call when it runs again."""
    registers = ptrace.registers(tid)
    if registers.orig_rax in _NEVER_RESTARTED and registers.rax == -errno.EINTR:
        registers.rax = _RESTART_UNLESS_HANDLED
        ptrace.set_registers(tid, registers)
    elif 0 < registers.rax < registers.rdx and _would_have_waited(tid, registers):
        mask = ptrace.signal_mask(tid)
        ptrace.set_signal_mask(tid, ptrace.ALL_SIGNALS)
        try:
            with contextlib.suppress(OSError, Refused), contextlib.closing(Remote(tid)) as remote:
                _finish_transfer(remote, registers)
        finally:
            ptrace.set_registers(tid, registers)
            ptrace.set_signal_mask(tid, mask)


def for_another_kernel(remote: Remote, live: Registers) -> Registers:
    """Returns registers with which a new thread goes on with the same call.

    A sleep goes on for the time that was left if the kernel has written that down. Any other wait with a
    relative timeout starts that timeout again.
    """
    registers = live.copy()
    if registers.orig_rax < 0 or registers.rax != _RESTART_FROM_KERNELS_NOTES:
        return registers
    if registers.orig_rax == Call.RESTART_SYSCALL:
        registers.orig_rax = _original_call(remote, registers)
    registers.rax = _RESTART_UNLESS_HANDLED
    if registers.orig_rax == Call.CLOCK_NANOSLEEP and registers.r10:
        registers.rdx = registers.r10
    elif registers.orig_rax == Call.NANOSLEEP and registers.rsi:
        registers.rdi = registers.rsi
    return registers


def _finish_transfer(remote: Remote, registers: Registers) -> None:
    """Sends a thread that has been stopped part of the way through a long write on a detour to do the rest.

    The call would return a short count, which many programs take no notice of.
    """
    done = registers.rax
    detour = b"".join(
        (
            b"\x0f\x05",  # syscall
            b"\x48\x85\xc0\x79\x02\x31\xc0",  # test rax, rax; jns +2; xor eax, eax
            b"\x48\xb9" + struct.pack("Q", done),  # mov rcx, done
            b"\x48\x01\xc8\x48\x29\xce\x48\x01\xca",  # add rax, rcx; sub rsi, rcx; add rdx, rcx
            b"\x48\xb9" + struct.pack("Q", registers.rip),  # mov rcx, rip
            b"\xff\xe1",  # jmp rcx
        )
    )
    address = remote.call(Call.MMAP, 0, PAGE_BYTES, mmap.PROT_READ | mmap.PROT_EXEC, ANONYMOUS, -1, 0)
    remote.write(address, detour)
    registers.rip = address
    registers.rax = registers.orig_rax
    registers.orig_rax = -1
    registers.rsi += done
    registers.rdx -= done


def _would_have_waited(tid: int, registers: Registers) -> bool:
    number = registers.orig_rax
    if number not in (Call.READ, Call.WRITE, Call.SENDTO, Call.RECVFROM):
        return False
    descriptor = registers.rdi & 0xFFFFFFFF
    try:
        mode = os.stat(f"/proc/{tid}/fd/{descriptor}").st_mode
    except FileNotFoundError:
        return False
    if number == Call.READ:
        return stat.S_ISCHR(mode) and os.readlink(f"/proc/{tid}/fd/{descriptor}").endswith(("random", "zero"))
    flags = int(procfs.fields(procfs.read(f"/proc/{tid}/fdinfo/{descriptor}"))["flags"], 8)
    if flags & os.O_NONBLOCK or (number != Call.WRITE and registers.r10 & socket.MSG_DONTWAIT):
        return False
    if number == Call.RECVFROM:
        return bool(registers.r10 & (socket.MSG_WAITALL | socket.MSG_PEEK) == socket.MSG_WAITALL)
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _original_call(remote: Remote, registers: Registers) -> int:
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
        return Call.FUTEX
    return Call.POLL if 0 <= registers.rsi < _POLLED_MAX else Call.NANOSLEEP
