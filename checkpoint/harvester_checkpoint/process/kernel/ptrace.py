"""Traces one thread: stops it, waits for it, and reads and writes its registers and signals."""

import ctypes
import errno
import os
import signal
import struct
import sys
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import Call, call, query

ANY_KIND_OF_CHILD = 0x40000000
"""With this flag, `wait` also reports threads."""
ALL_SIGNALS = (1 << 64) - 1
SIGNAL_INFO_BYTES = 128

_CONTINUE = 7
_SINGLE_STEP = 9
_GET_REGISTERS = 12
_SET_REGISTERS = 13
_DETACH = 17
_TO_NEXT_CALL = 24
_GET_REGISTER_SET = 0x4204
_SET_REGISTER_SET = 0x4205
_SEIZE = 0x4206
_INTERRUPT = 0x4207
_PEEK_SIGNALS = 0x4209
_GET_SIGNAL_MASK = 0x420A
_SET_SIGNAL_MASK = 0x420B
_GET_RSEQ = 0x420F
_GET_CALL_DISPATCH = 0x4211

_MARK_CALL_STOPS = 0x01
_FOLLOW_FORK = 0x02
_FOLLOW_CLONE = 0x08
_REPORT_EXEC = 0x10
_EVENT_STOP = 128
_CALL_STOP = signal.SIGTRAP | 0x80
_XSTATE_NOTE = 0x202
_XSTATE_BYTES_MAX = 1 << 15
_SIGNALS_PER_PEEK = 32
_LOOK_S = 0.002

# fmt: off
REGISTER_NAMES = (
    "r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi",
    "orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs",
)
# fmt: on


class Registers(ctypes.Structure):
    """The kernel's `user_regs_struct`. `orig_rax` is the system call that the thread is in, or -1."""

    _fields_ = tuple((name, ctypes.c_long) for name in REGISTER_NAMES)

    def copy(self) -> "Registers":
        return Registers.from_buffer_copy(self)


class Stop(NamedTuple):
    """Says why a traced thread has stopped."""

    signal: int
    event: int

    @classmethod
    def of(cls, wait_status: int) -> "Stop":
        return cls(os.WSTOPSIG(wait_status), wait_status >> 16)

    @property
    def is_at_a_call(self) -> bool:
        return self.signal == _CALL_STOP

    @property
    def is_an_interruption(self) -> bool:
        """The tracer has asked for this stop, or the whole process has been stopped by a signal."""
        return self.event == _EVENT_STOP

    @property
    def signal_on_its_way(self) -> int:
        """Returns the signal that the thread was about to take, which is lost unless it is passed on."""
        return 0 if self.event or self.is_at_a_call else self.signal


def seize(tid: int) -> None:
    """Traces a thread, and any that it is made to create, and asks it to stop."""
    call(Call.PTRACE, _SEIZE, tid, 0, _MARK_CALL_STOPS | _FOLLOW_FORK | _FOLLOW_CLONE | _REPORT_EXEC)
    interrupt(tid)


def interrupt(tid: int) -> None:
    call(Call.PTRACE, _INTERRUPT, tid, 0, 0)


def proceed(tid: int, signal_number: int = 0) -> None:
    call(Call.PTRACE, _CONTINUE, tid, 0, signal_number)


def proceed_to_call(tid: int, signal_number: int) -> None:
    call(Call.PTRACE, _TO_NEXT_CALL, tid, 0, signal_number)


def step(tid: int, signal_number: int) -> None:
    call(Call.PTRACE, _SINGLE_STEP, tid, 0, signal_number)


def detach(tid: int, signal_number: int = 0) -> None:
    call(Call.PTRACE, _DETACH, tid, 0, signal_number)


def await_stop(tid: int) -> Stop:
    """Waits for a thread's next stop. If it ends instead, that is left for a later `wait` to collect.

    SIGCHLD must be blocked. A main thread's end is not reported while its siblings are uncollected, so this
    cannot simply block in `waitid`.
    """
    stop_or_end = os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG | ANY_KIND_OF_CHILD
    while True:
        has_news = signal.sigtimedwait([signal.SIGCHLD], _LOOK_S)
        if (found := os.waitid(os.P_PID, tid, stop_or_end)) or (not has_news and procfs.Stat(tid).has_ended):
            break
    if found is None or found.si_code != os.CLD_TRAPPED:
        raise ProcessLookupError(errno.ESRCH, f"thread {tid} has ended")
    return Stop(found.si_status & 0xFF, found.si_status >> 8)


def registers(tid: int) -> Registers:
    found = Registers()
    call(Call.PTRACE, _GET_REGISTERS, tid, 0, ctypes.byref(found))
    return found


def set_registers(tid: int, values: Registers) -> None:
    call(Call.PTRACE, _SET_REGISTERS, tid, 0, ctypes.byref(values))


def xstate(tid: int) -> bytes:
    """Returns the floating-point and vector registers, in this processor's XSAVE layout."""
    buffer = ctypes.create_string_buffer(_XSTATE_BYTES_MAX)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
    call(Call.PTRACE, _GET_REGISTER_SET, tid, _XSTATE_NOTE, vector)
    return ctypes.string_at(buffer, vector[1])


def set_xstate(tid: int, data: bytes) -> None:
    buffer = ctypes.create_string_buffer(data)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(data))
    call(Call.PTRACE, _SET_REGISTER_SET, tid, _XSTATE_NOTE, vector)


def signal_mask(tid: int) -> int:
    return int.from_bytes(query(8, Call.PTRACE, _GET_SIGNAL_MASK, tid, 8), "little")


def set_signal_mask(tid: int, mask: int) -> None:
    call(Call.PTRACE, _SET_SIGNAL_MASK, tid, 8, mask.to_bytes(8, "little"))


def pending_signals(tid: int, *, of_process: bool) -> list[bytes]:
    """Returns the `siginfo` of each signal that waits for this thread, or for any thread of its process."""
    found: list[bytes] = []
    buffer = ctypes.create_string_buffer(SIGNAL_INFO_BYTES * _SIGNALS_PER_PEEK)
    while count := call(
        Call.PTRACE, _PEEK_SIGNALS, tid, struct.pack("QIi", len(found), of_process, _SIGNALS_PER_PEEK), buffer
    ):
        starts = range(0, count * SIGNAL_INFO_BYTES, SIGNAL_INFO_BYTES)
        found += (buffer.raw[start : start + SIGNAL_INFO_BYTES] for start in starts)
    return found


def rseq_registration(tid: int) -> tuple[int, int, int]:
    """Returns the address, size and signature of the thread's area for restartable sequences."""
    address, size, signature = struct.unpack("QII8x", query(24, Call.PTRACE, _GET_RSEQ, tid, 24))
    return address, size, signature


def intercepts_its_calls(tid: int) -> bool:
    """Says whether the thread uses syscall user dispatch, as Wine does. Linux tells from 6.4 on."""
    try:
        return any(query(32, Call.PTRACE, _GET_CALL_DISPATCH, tid, 32)[:8])
    except OSError:
        return False
