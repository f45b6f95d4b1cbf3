"""Finds the places in the GNU C library at which a resumed process needs shims.

The library makes a system call by `mov eax, NUMBER` and then `syscall`. Only that `mov` is replaced, by a
jump of the same length, so a thread can have been stopped anywhere.
"""

import re
import struct
import sys
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.shims import machine_code

LIBRARY = re.compile(r"[/:](libc\.so\.6|libc-[\d.]+\.so|ld-linux-x86-64\.so\.2|ld-[\d.]+\.so)$")
PROGRAMS_NOTE = b"\4\0\0\0\x10\0\0\0\1\0\0\0GNU\0"
"""A program that is linked with this library has this note in its first page."""

_ABOUT_FILES = {
    Call.STAT: "after_stat",
    Call.FSTAT: "after_stat",
    Call.LSTAT: "after_stat",
    Call.NEWFSTATAT: "after_fstatat",
    Call.STATX: "after_statx",
}
_ROUTINES = _ABOUT_FILES | {Call.GETRUSAGE: "after_getrusage", Call.TIMES: "after_times"}
_LOAD = b"\xb8(" + b"|".join(re.escape(struct.pack("I", number)) for number in _ROUTINES) + b")"
_MOVABLE = (
    rb"[\x40-\x4f]?[\x31\x63\x89\x8b][\xc0-\xff]"  # These work on two registers.
    rb"|\x41?[\xb9-\xbf]....|[\x48\x49]\xc7[\xc1-\xc7]...."  # These load a constant.
    # These load an address on the stack.
    rb"|[\x48\x4c]\x8d(?:[\x44\x4c\x54\x5c\x64\x6c\x74\x7c]\x24.|[\x45\x4d\x55\x5d\x65\x6d\x75\x7d].)"
)
_SITE = re.compile(
    _LOAD + rb"(?:((?:" + _MOVABLE + rb"){0,5}?\x0f\x05)|(?=[^\xb8\xc3\xe9\xeb]{1,16}?\x0f\x05))", re.DOTALL
)
_RESERVES_XSAVE_AREA = re.compile(rb"\x48\x83\xe4\xc0\x48\x2b\x25(....)", re.DOTALL)
"""This is `and rsp, -64` followed by `sub rsp, [rip + offset]`."""


class Site(NamedTuple):
    offset: int
    number: int
    rest: bytes
    """These are the instructions after the `mov`, up to and with the `syscall`."""


class Findings(NamedTuple):
    sites: list[Site]
    xsave_sizes: set[int]
    """At these offsets the dynamic linker remembers how much room the first processor's registers take."""


def search(code: bytes) -> Findings:
    sites = [
        Site(found.start(), int.from_bytes(found[1], "little"), found[2]) for found in _SITE.finditer(code)
    ]
    # If only some of the calls about files were translated, they would contradict each other.
    is_complete = all(site.rest for site in sites if site.number in _ABOUT_FILES)
    usable = [site for site in sites if site.rest and (is_complete or site.number not in _ABOUT_FILES)]
    sizes = {found.end() + struct.unpack("i", found[1])[0] for found in _RESERVES_XSAVE_AREA.finditer(code)}
    return Findings(usable, sizes)


def trampoline(site: Site, library_address: int, address: int, code_address: int) -> bytes:
    """Returns the instructions, to be put at `address`, that make a site's call and then go back."""
    body = machine_code.load_call_number(site.number) + site.rest
    back = library_address + site.offset + len(body)
    body += machine_code.run_routine(code_address, _ROUTINES[site.number])
    return body + machine_code.jump(address + len(body), back)
