"""Saves and restores one thread's registers, and what the kernel keeps for that thread alone."""

import ctypes
import signal
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Postponed, Refused
from harvester_checkpoint.process.image.records import CpuTime, Thread
from harvester_checkpoint.process.kernel import procfs, ptrace, xstate
from harvester_checkpoint.process.kernel.calls import Call, call
from harvester_checkpoint.process.kernel.ptrace import Registers
from harvester_checkpoint.process.tasks import interrupted_calls
from harvester_checkpoint.process.tasks.remote import Output, Remote

PROCESS = 0
CHILDREN = -1
THREAD = 1
"""These three say whose cpu time `getrusage` is asked for."""

_CODE_SEGMENT_64_BIT = 0x33
_STEPS_MAX = 5000
_PR_SET_PDEATHSIG = 1
_PR_GET_PDEATHSIG = 2
_PR_SET_NAME = 15
_PR_SET_TIMERSLACK = 29
_PR_GET_TIMERSLACK = 30
_PR_GET_TID_ADDRESS = 40
_SIGNAL_STACK = struct.Struct("QIxxxxQ")
_SS_ONSTACK = 1
_SS_DISABLE = 2
_RUSAGE_BYTES = 144
_US_PER_S = 10**6

Ranges = Sequence[tuple[int, int]]


class BorrowedThread:
    """A stopped thread whose registers and signal mask are kept here while the engine uses it for calls."""

    def __init__(self, tid: int) -> None:
        self.tid = tid
        self.registers = ptrace.registers(tid)
        self.signal_mask = ptrace.signal_mask(tid)


@contextmanager
def borrow(remote: Remote, tids: Sequence[int]) -> Iterator[list[BorrowedThread]]:
    borrowed = [BorrowedThread(tid) for tid in tids]
    for thread in borrowed:
        if thread.registers.cs != _CODE_SEGMENT_64_BIT:
            raise Refused("is a 32-bit program")
        if ptrace.intercepts_its_calls(thread.tid):
            raise Refused("intercepts its own system calls")
    try:
        for thread in borrowed:
            ptrace.set_signal_mask(thread.tid, ptrace.ALL_SIGNALS)
            _abort_restartable_sequence(remote, thread)
        yield borrowed
    finally:
        for thread in borrowed:
            ptrace.set_registers(thread.tid, thread.registers)
            ptrace.set_signal_mask(thread.tid, thread.signal_mask)


def step_out_of(thread: BorrowedThread, ranges: Ranges, ignored_signals: int) -> None:
    """Runs a thread for the few instructions that take it out of code which the next machine replaces."""
    trap_bit = 1 << signal.SIGTRAP - 1
    for _ in range(_STEPS_MAX):
        if not any(start <= thread.registers.rip < end for start, end in ranges):
            return
        if ignored_signals & trap_bit:
            break  # A step would make the kernel forget that this signal is ignored.
        ptrace.set_registers(thread.tid, thread.registers)
        ptrace.set_signal_mask(thread.tid, ptrace.ALL_SIGNALS & ~trap_bit)
        ptrace.step(thread.tid, 0)
        while (stop := ptrace.await_stop(thread.tid)).signal_on_its_way != signal.SIGTRAP:
            ptrace.step(thread.tid, stop.signal_on_its_way)
        ptrace.set_signal_mask(thread.tid, ptrace.ALL_SIGNALS)
        thread.registers = ptrace.registers(thread.tid)
    raise Postponed("is reading a clock")


def cpu_time(remote: Remote, whose: int, tid: int = 0) -> CpuTime:
    usage = remote.query(_RUSAGE_BYTES, Call.GETRUSAGE, whose, Output, tid=tid)
    user_s, user_us, system_s, system_us = struct.unpack_from("4q", usage)
    return CpuTime(user_s * _US_PER_S + user_us, system_s * _US_PER_S + system_us)


def save(remote: Remote, thread: BorrowedThread) -> Thread:
    tid = thread.tid

    def ask_prctl(option: int, size: int) -> int:
        return int.from_bytes(remote.query(size, Call.PRCTL, option, Output, tid=tid), "little")

    robust_head = ctypes.c_size_t()
    robust_size = ctypes.c_size_t()
    call(Call.GET_ROBUST_LIST, tid, ctypes.byref(robust_head), ctypes.byref(robust_size))
    return Thread(
        tid,
        name=procfs.read_bytes(f"/proc/{tid}/comm")[:-1],
        registers=bytes(interrupted_calls.for_another_kernel(remote, thread.registers)),
        vector_registers=xstate.save(tid),
        signal_mask=thread.signal_mask,
        signal_stack=remote.query(_SIGNAL_STACK.size, Call.SIGALTSTACK, 0, Output, tid=tid),
        address_cleared_at_exit=ask_prctl(_PR_GET_TID_ADDRESS, 8),
        robust_list=(robust_head.value, robust_size.value),
        rseq=ptrace.rseq_registration(tid),
        signal_at_parents_death=ask_prctl(_PR_GET_PDEATHSIG, 4),
        timer_slack_ns=remote.call(Call.PRCTL, _PR_GET_TIMERSLACK, tid=tid),
        cpu_time=cpu_time(remote, THREAD, tid),
    )


def restore(remote: Remote, thread: Thread) -> None:
    """Restores all but the registers, which `set_going` does once no more calls are needed."""
    tid = thread.tid
    remote.call(Call.SET_TID_ADDRESS, thread.address_cleared_at_exit, tid=tid)
    remote.call(Call.PRCTL, _PR_SET_NAME, thread.name + b"\0", tid=tid)
    remote.call(Call.PRCTL, _PR_SET_TIMERSLACK, thread.timer_slack_ns, tid=tid)
    if thread.signal_at_parents_death:
        remote.call(Call.PRCTL, _PR_SET_PDEATHSIG, thread.signal_at_parents_death, tid=tid)
    if thread.robust_list[0]:
        remote.call(Call.SET_ROBUST_LIST, *thread.robust_list, tid=tid)
    address, size, signature = thread.rseq
    if address:
        remote.call(Call.RSEQ, address, size, 0, signature, tid=tid)
    stack, flags, stack_bytes = _SIGNAL_STACK.unpack(thread.signal_stack)
    if not flags & _SS_DISABLE:
        remote.call(
            Call.SIGALTSTACK, _SIGNAL_STACK.pack(stack, flags & ~_SS_ONSTACK, stack_bytes), 0, tid=tid
        )


def set_going(thread: Thread) -> None:
    xstate.restore(thread.tid, thread.vector_registers)
    ptrace.set_registers(thread.tid, Registers.from_buffer_copy(thread.registers))
    ptrace.set_signal_mask(thread.tid, thread.signal_mask)


def _abort_restartable_sequence(remote: Remote, thread: BorrowedThread) -> None:
    """Does what the kernel would have done, had it found the thread where it was stopped."""
    area, _, _ = ptrace.rseq_registration(thread.tid)
    if area and (sequence := int.from_bytes(remote.read(area + 8, 8), "little")):
        start, size, on_abort = struct.unpack("8xQQQ", remote.read(sequence, 32))
        if start <= thread.registers.rip < start + size:
            thread.registers.rip = on_abort
