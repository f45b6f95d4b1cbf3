"""Makes a stopped process call the kernel, for the state that only a process itself can read or set."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel import procfs, ptrace
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call, call, error_of

SYSCALL_INSTRUCTION = b"\x0f\x05"
SCRATCH_BYTES = 4 * PAGE_BYTES
ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
MAP_FIXED_NOREPLACE = 0x100000

_ERROR_MAX = 4095
_INTERRUPTED = (errno.EINTR, 512, 513, 514)
"""The codes from 512 on are the kernel's own, for calls that it would have restarted."""
_VECTORS_PER_CALL = 1024


class Output:
    """As an argument of `Remote.query`, this class stands for the buffer that the call fills."""


class Remote:
    """One traced process, all of whose threads are stopped and have their signals blocked.

    A call overwrites its thread's registers, so whoever makes calls must set those afterwards.
    """

    def __init__(self, pid: int, parent: "Remote | None" = None) -> None:
        """A process that was just forked has its parent's vDSO and scratch memory."""
        self.pid = pid
        self.memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        self.instruction: int = parent.instruction if parent else self._find_instruction()
        """This is the address of a `syscall` instruction, which every vDSO has."""
        self.scratch: int = parent.scratch if parent else 0
        self._scratch_used = 0
        self._registers: dict[int, ptrace.Registers] = {}

    def close(self) -> None:
        os.close(self.memory)

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self.memory, size, address)

    def write(self, address: int, data: bytes | memoryview) -> None:
        """Writes whatever the protection of the memory is."""
        if os.pwrite(self.memory, data, address) != len(data):
            raise OSError(errno.EFAULT, f"memory at {address:#x} cannot be written")

    def map_scratch(self, address: int = 0) -> None:
        flags = ANONYMOUS | (MAP_FIXED_NOREPLACE if address else 0)
        self.scratch = self.call(Call.MMAP, address, SCRATCH_BYTES, READ_WRITE, flags, -1, 0)

    def unmap_scratch(self) -> None:
        self.call(Call.MUNMAP, self.scratch, SCRATCH_BYTES)
        self.scratch = 0

    @contextmanager
    def with_scratch(self) -> Iterator[None]:
        if self.scratch:
            yield
            return
        self.map_scratch()
        try:
            yield
        finally:
            self.unmap_scratch()

    def put(self, data: bytes) -> int:
        """Copies data to the scratch memory, where it stays until the next call has been made."""
        address = self._reserve(len(data))
        self.write(address, data)
        return address

    def query(self, size: int, number: int, *arguments: int | bytes | type[Output], tid: int = 0) -> bytes:
        address = self._reserve(size)
        self.call(number, *(address if isinstance(each, type) else each for each in arguments), tid=tid)
        return self.read(address, size)

    def call(self, number: int, *arguments: int | bytes, tid: int = 0) -> int:
        """Makes a call in the main thread or in `tid`. Bytes are passed by their address."""
        words = [self.put(each) if isinstance(each, bytes) else each for each in arguments]
        while -(result := self.try_call(number, words, tid or self.pid)) in _INTERRUPTED:
            pass
        if -_ERROR_MAX <= result < 0:
            raise error_of(number, -result)
        return result

    def succeeds(self, number: int, *arguments: int) -> bool:
        return self.try_call(number, arguments, self.pid) >= 0

    def try_call(self, number: int, words: Sequence[int], tid: int) -> int:
        """Makes a call once, and returns its result or minus its error."""
        self.prepare(number, words, tid)
        stops_at_call = 0
        passed_on = 0
        while stops_at_call < 2:  # The thread stops as it enters the call, and again as it leaves.
            ptrace.proceed_to_call(tid, passed_on)
            stop = ptrace.await_stop(tid)
            stops_at_call += 1 if stop.is_at_a_call else 0
            passed_on = stop.signal_on_its_way  # The agent's SIGSTOP must take effect once tracing ends.
        result: int = ptrace.registers(tid).rax
        return result

    def call_to_end(self, number: int, argument: int, tid: int = 0) -> None:
        """Makes a call that ends the thread or the process."""
        self.prepare(number, [argument], tid or self.pid)
        run_to_end(tid or self.pid)

    def prepare(self, number: int, words: Sequence[int], tid: int) -> None:
        """Sets a thread's registers so that it makes a call when it next runs."""
        self._scratch_used = 0
        if tid not in self._registers:
            self._registers[tid] = ptrace.registers(tid)
        registers = self._registers[tid]
        registers.rip = self.instruction
        registers.rax = number
        registers.orig_rax = -1  # Otherwise the kernel might restart the call that the thread was in.
        padded = chain(words, [0] * 6)
        for name, word in zip(("rdi", "rsi", "rdx", "r10", "r8", "r9"), padded, strict=False):
            setattr(registers, name, word)
        ptrace.set_registers(tid, registers)

    def _reserve(self, size: int) -> int:
        address = self.scratch + self._scratch_used
        self._scratch_used += size + -size % 8
        if self._scratch_used > SCRATCH_BYTES:
            raise OSError(errno.E2BIG, "an argument of a system call is too long")
        return address

    def _find_instruction(self) -> int:
        start, end = procfs.vdso_of(self.pid)
        return start + self.read(start, end - start).index(SYSCALL_INSTRUCTION)


def run_to_end(tid: int) -> None:
    """Lets a thread that is about to end do so. A process is then its parent's to collect."""
    passed_on = 0
    while True:
        ptrace.proceed(tid, passed_on)
        wait_status = os.waitpid(tid, ptrace.ANY_KIND_OF_CHILD)[1]
        if not os.WIFSTOPPED(wait_status):
            return
        passed_on = ptrace.Stop.of(wait_status).signal_on_its_way


def transfer(number: int, pid: int, pieces: Iterable[tuple[int, int, int]]) -> bool:
    """Copies memory by `process_vm_readv` or `process_vm_writev`, which respect its protection.

    Each piece is an address here, one in the other process, and a size. Returns whether all were copied.
    """
    remaining = list(pieces)
    for first in range(0, len(remaining), _VECTORS_PER_CALL):
        batch = remaining[first : first + _VECTORS_PER_CALL]
        vectors = ctypes.c_size_t * (2 * len(batch))
        here = vectors(*chain.from_iterable((address, size) for address, _, size in batch))
        there = vectors(*chain.from_iterable((address, size) for _, address, size in batch))
        try:
            if call(number, pid, here, len(batch), there, len(batch), 0) != sum(size for _, _, size in batch):
                return False
        except OSError:
            return False
    return True
