"""Builds a stand-in for the vDSO that a process was started with.

A process remembers the addresses of the vDSO's functions, which differ between kernels. So a copy of the old
vDSO stays at the old address, and each of its functions jumps to a trampoline in the page below.
"""

import struct
import sys
from collections.abc import Iterator

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call
from harvester_checkpoint.process.shims import machine_code
from harvester_checkpoint.process.tasks.remote import SYSCALL_INSTRUCTION

_SECTIONS = struct.Struct("40xQ12xH")
_SECTION = struct.Struct("4xI16xQQI20x")
_SYMBOL = struct.Struct("IB3xQ8x")
_DYNAMIC_SYMBOLS = 11
_FUNCTION = 2
_RETURN = b"\xc3"
_FAIL_AS_UNKNOWN = b"\x48\xc7\xc0\xda\xff\xff\xff" + _RETURN  # mov rax, -ENOSYS
_CALLS = {
    "clock_gettime": Call.CLOCK_GETTIME,
    "clock_getres": Call.CLOCK_GETRES,
    "gettimeofday": Call.GETTIMEOFDAY,
    "time": Call.TIME,
    "getcpu": Call.GETCPU,
    "getrandom": Call.GETRANDOM,
}


def stand_in(old: bytes, new: bytes, new_address: int, code_address: int) -> bytes:
    """Returns the page of trampolines, followed by the old vDSO with its jumps."""
    here = {name: new_address + offset for name, offset in _functions(new)}
    trampolines = b""
    image = memoryview(bytearray(old))
    for offset, name in {offset: name for name, offset in _functions(old)}.items():
        jump = machine_code.jump(PAGE_BYTES + offset, len(trampolines))
        image[offset : offset + len(jump)] = jump
        trampolines += _trampoline(name, here.get(name), code_address)
    return trampolines.ljust(PAGE_BYTES, b"\0") + image


def _trampoline(name: str, target: int | None, code_address: int) -> bytes:
    if name not in _CALLS:
        return _FAIL_AS_UNKNOWN
    call = machine_code.load_call_number(_CALLS[name]) + SYSCALL_INSTRUCTION
    if name == "getrandom":
        # Its caller keeps state in a form that only the old kernel knows. With -1 in r8, it asks for that.
        return b"\x49\x83\xf8\xff\x75\x08" + _FAIL_AS_UNKNOWN + call + _RETURN  # cmp r8, -1; jne +8
    if name == "clock_gettime" and target:
        skip_if_cpu_clock = (
            b"\x8d\x47\xfe\x83\xf8\x01\x76\x12"  # lea eax, [rdi - 2]; cmp eax, 1; jbe +18
            b"\x85\xff\x78\x0e"  # test edi, edi; js +14
        )
        translate = machine_code.run_routine(code_address, "after_clock_gettime")
        return skip_if_cpu_clock + machine_code.far_jump(target) + call + translate + _RETURN
    return machine_code.far_jump(target) if target else call + _RETURN


def _functions(image: bytes) -> Iterator[tuple[str, int]]:
    """Yields the name and the offset of each function that an ELF image exports."""
    first, count = _SECTIONS.unpack_from(image)
    sections = list(_SECTION.iter_unpack(image[first : first + count * _SECTION.size]))
    _, start, size, names_section = next(each for each in sections if each[0] == _DYNAMIC_SYMBOLS)
    names = image[sections[names_section][1] :]
    for name_at, kind, offset in _SYMBOL.iter_unpack(image[start : start + size]):
        if kind & 0xF == _FUNCTION:
            yield names[name_at : names.index(b"\0", name_at)].decode().removeprefix("__vdso_"), offset
