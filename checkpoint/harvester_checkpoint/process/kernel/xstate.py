"""Carries floating-point and vector registers between processors that lay them out differently.

XSAVE stores numbered components. The first two lie in a fixed area, and CPUID gives the places of the rest.
"""

import ctypes
import functools
import mmap
import struct
import sys

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Postponed, Unloadable
from harvester_checkpoint.process.image.records import VectorRegisters
from harvester_checkpoint.process.kernel import ptrace

_FIXED_AREA_BYTES = 464
"""The kernel's list of the components that this processor has follows the fixed area."""
_MXCSR_MASK = slice(28, 32)
"""These bytes describe the processor and not the thread."""
_IN_USE = slice(512, 520)
_IN_FIXED_AREA = 0b11
_MATRIX_TILES = 18
_XSAVE_LEAF = 0xD

_CPUID = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "5b"  # pop rbx
    "c3"  # ret
)


def area_bytes() -> int:
    """Returns the size of an XSAVE area on this machine."""
    return _cpuid(0)[1]


def save(tid: int) -> VectorRegisters:
    area = ptrace.xstate(tid)
    in_use = int.from_bytes(area[_IN_USE], "little")
    if in_use >> _MATRIX_TILES & 1:
        raise Postponed("is using the processor's matrix registers")
    components = tuple(
        (number, area[_place(number)]) for number in range(2, in_use.bit_length()) if in_use >> number & 1
    )
    return VectorRegisters(area[:_FIXED_AREA_BYTES], components)


def restore(tid: int, saved: VectorRegisters) -> None:
    area = bytearray(ptrace.xstate(tid))
    (available,) = struct.unpack_from("Q", area, _FIXED_AREA_BYTES)
    view = memoryview(area)  # Unlike a bytearray, a view refuses data of the wrong size.
    mask = bytes(view[_MXCSR_MASK])
    view[:_FIXED_AREA_BYTES] = saved.fixed_area
    view[_MXCSR_MASK] = mask
    in_use = _IN_FIXED_AREA
    for number, data in saved.components:
        if available >> number & 1:
            view[_place(number)] = data
            in_use |= 1 << number
        elif any(data):
            raise Unloadable(f"this processor lacks the registers of XSAVE component {number}")
    view[_IN_USE] = in_use.to_bytes(8, "little")
    ptrace.set_xstate(tid, bytes(area))


def _place(component: int) -> slice:
    size, offset = _cpuid(component)
    return slice(offset, offset + size)


@functools.cache
def _cpuid(subleaf: int) -> tuple[int, int]:
    """Returns EAX and EBX of CPUID's leaf on XSAVE."""
    code = mmap.mmap(-1, len(_CPUID), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(_CPUID)
    answer = (ctypes.c_uint32 * 2)()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)
    signature(ctypes.addressof(ctypes.c_char.from_buffer(code)))(_XSAVE_LEAF, subleaf, answer)
    return answer[0], answer[1]
