"""Has a thread that was stopped part of the way through a long transfer do the rest of it.

The call would otherwise return a short count, which many programs take no notice of. The thread is sent on a
*detour*: a few instructions that make the call again for the rest, and return the whole count.
"""

import mmap
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.kernel.ptrace import Registers
from harvester_checkpoint.process.tasks.remote import ANONYMOUS, Remote

_BUFFER_AND_SIZE = {
    Call.READ: ("rsi", "rdx"),
    Call.WRITE: ("rsi", "rdx"),
    Call.SENDTO: ("rsi", "rdx"),
    Call.RECVFROM: ("rsi", "rdx"),
    Call.GETRANDOM: ("rdi", "rsi"),
    Call.SENDFILE: (None, "r10"),
    Call.COPY_FILE_RANGE: (None, "r8"),
}
"""These registers hold each call's buffer, if it has one, and its size."""
_FLAGS = {Call.SENDTO: "r10", Call.RECVFROM: "r10", Call.SENDMSG: "rdx"}
_LOAD_CONSTANT = {
    "rcx": b"\x48\xb9",
    "rdx": b"\x48\xba",
    "rsi": b"\x48\xbe",
    "rdi": b"\x48\xbf",
    "r8": b"\x49\xb8",
    "r10": b"\x49\xba",
}
_MESSAGE_HEADER = struct.Struct("16xQQ24x")
"""This is a `msghdr` that has only the address and the number of its buffers."""
_VECTOR = struct.Struct("QQ")
_CODE_BYTES = 128


def may_be_cut_short(tid: int, registers: Registers) -> bool:
    """Says whether the thread has just left a call that would have gone on, had it not been stopped."""
    number = registers.orig_rax
    if registers.rax <= 0 or number not in (*_BUFFER_AND_SIZE, Call.WRITEV, Call.SENDMSG):
        return False
    if number in _BUFFER_AND_SIZE and registers.rax >= getattr(registers, _BUFFER_AND_SIZE[number][1]):
        return False
    if number in (Call.GETRANDOM, Call.COPY_FILE_RANGE):
        return True
    descriptor = registers.rdi & 0xFFFFFFFF
    mode = os.stat(f"/proc/{tid}/fd/{descriptor}").st_mode
    if number == Call.READ:
        return stat.S_ISCHR(mode) and os.readlink(f"/proc/{tid}/fd/{descriptor}").endswith(("random", "zero"))
    status_flags = int(procfs.fields(procfs.read(f"/proc/{tid}/fdinfo/{descriptor}"))["flags"], 8)
    flags = getattr(registers, _FLAGS[number]) if number in _FLAGS else 0
    if status_flags & os.O_NONBLOCK or flags & socket.MSG_DONTWAIT:
        return False
    if number == Call.RECVFROM:
        return flags & (socket.MSG_WAITALL | socket.MSG_PEEK) == socket.MSG_WAITALL and _is_a_stream(
            tid, descriptor
        )
    return number == Call.SENDFILE or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def send_on_detour(remote: Remote, registers: Registers) -> None:
    """Changes `registers`, which the caller must then give to the thread."""
    done = registers.rax
    if registers.orig_rax in _BUFFER_AND_SIZE:
        buffer, size = _BUFFER_AND_SIZE[registers.orig_rax]
        changes = {size: getattr(registers, size) - done} | (
            {buffer: getattr(registers, buffer) + done} if buffer else {}
        )
        address = _map(remote, _CODE_BYTES)
    elif rest := b"".join(_VECTOR.pack(*each) for each in _rest_of_vectors(remote, registers)):
        address = _map(remote, _CODE_BYTES + _MESSAGE_HEADER.size + len(rest))
        header = address + _CODE_BYTES
        vectors = header + _MESSAGE_HEADER.size
        count = len(rest) // _VECTOR.size
        remote.write(header, _MESSAGE_HEADER.pack(vectors, count) + rest)
        changes = {"rsi": header} if registers.orig_rax == Call.SENDMSG else {"rsi": vectors, "rdx": count}
    else:
        return
    code = [
        b"\x0f\x05",  # syscall
        b"\x48\x85\xc0\x79\x02\x31\xc0",  # test rax, rax; jns +2; xor eax, eax
        _load("rcx", done) + b"\x48\x01\xc8",  # add rax, rcx
        *(_load(name, getattr(registers, name)) for name in changes),
        _load("rcx", registers.rip) + b"\xff\xe1",  # jmp rcx
    ]
    remote.write(address, b"".join(code))
    for name, value in changes.items():
        setattr(registers, name, value)
    registers.rip = address
    registers.rax = registers.orig_rax
    registers.orig_rax = -1


def _is_a_stream(tid: int, descriptor: int) -> bool:
    return os.getxattr(f"/proc/{tid}/fd/{descriptor}", "system.sockprotoname").startswith(
        (b"TCP", b"UNIX-STREAM")
    )


def _rest_of_vectors(remote: Remote, registers: Registers) -> Iterator[tuple[int, int]]:
    vectors, count = registers.rsi, registers.rdx & 0xFFFFFFFF
    if registers.orig_rax == Call.SENDMSG:
        vectors, count = _MESSAGE_HEADER.unpack(remote.read(registers.rsi, _MESSAGE_HEADER.size))
    done = registers.rax
    for address, size in _VECTOR.iter_unpack(remote.read(vectors, count * _VECTOR.size)):
        if done < size:
            yield address + done, size - done
        done = max(0, done - size)


def _map(remote: Remote, size: int) -> int:
    return remote.call(Call.MMAP, 0, size, mmap.PROT_READ | mmap.PROT_EXEC, ANONYMOUS, -1, 0)


def _load(register: str, value: int) -> bytes:
    return _LOAD_CONSTANT[register] + struct.pack("q", value)
