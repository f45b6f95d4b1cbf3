"""The shims' machine code is what its listing says, and they find their places in real C libraries."""

import subprocess
from pathlib import Path

import pytest

from harness.systems import SYSTEMS
from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.shims import glibc, machine_code

LIBRARIES = "usr/lib/x86_64-linux-gnu"


def test_the_bytes_in_the_listing_are_those_that_an_assembler_makes(tmp_path):
    table = f".org {machine_code.CODE_BYTES}\n"
    table += "".join(f"{name}: .quad 0\n" for name in ("entry_count", "inode_offset", "ticks_offset"))
    (tmp_path / "shims.s").write_text(f".intel_syntax noprefix\n{machine_code.LISTING}{table}entries:\n")
    subprocess.run(
        "as shims.s && objcopy -O binary -j .text a.out code", shell=True, cwd=tmp_path, check=True
    )
    assert (tmp_path / "code").read_bytes() == machine_code.CODE + bytes(machine_code.HEADER.size)


@pytest.mark.parametrize("root", [Path("/"), pytest.param(SYSTEMS / "debian", marks=pytest.mark.full)])
def test_each_call_that_needs_a_shim_is_found(root):
    in_library = glibc.search((root / LIBRARIES / "libc.so.6").read_bytes())
    assert {site.number for site in in_library.sites} >= {
        Call.NEWFSTATAT,
        Call.STATX,
        Call.GETRUSAGE,
        Call.TIMES,
    }
    in_linker = glibc.search((root / LIBRARIES / "ld-linux-x86-64.so.2").read_bytes())
    assert in_linker.sites and in_linker.xsave_sizes


def test_no_call_about_files_is_translated_unless_all_can_be():
    plain = b"\xb8\x06\x01\0\0\x0f\x05\xc3"
    with_a_load_from_memory = b"\xb8\x05\0\0\0\x48\x8b\x35\x10\0\0\0\x0f\x05\xc3"
    about_time = b"\xb8\x62\0\0\0\x0f\x05\xc3"
    assert len(glibc.search(plain + about_time).sites) == 2
    found = glibc.search(plain + with_a_load_from_memory + about_time)
    assert [site.number for site in found.sites] == [Call.GETRUSAGE]
