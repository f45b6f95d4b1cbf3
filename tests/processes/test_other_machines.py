"""A job moves between this machine and one with another kernel and processor, which QEMU emulates."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from harness.legs import run_leg
from harness.moving_processes import CASES
from harness.systems import CHECKOUT
from harness.virtual_machine import run_in_virtual_machine

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


def _plan(folder, *command):
    shutil.copytree(CASES, folder / "project")
    (folder / "plan.json").write_text(json.dumps([command, f"/var/tmp/harvester-legs-{os.getpid()}"]))


def _run_legs_in_qemu(folder, cpu, count=1):
    command = " && ".join(count * [f"PYTHONPATH={CHECKOUT}/tests {sys.executable} -m harness.legs {folder}"])
    outcome = run_in_virtual_machine(command, folder, cpu, timeout_s=900)
    assert outcome.exit_code == 0, outcome.output


def _result(folder):
    return json.loads((folder / "result.json").read_text())


def test_every_kind_of_state_moves_on_an_older_kernel_and_from_there_to_this_one(tmp_path):
    """That kernel has another vDSO and cannot track writes, and its processor has another XSAVE layout."""
    _plan(tmp_path, "carried.py")
    _run_legs_in_qemu(tmp_path, "max", count=2)
    run_leg(tmp_path)
    assert _result(tmp_path) == [0, "done done\ndone done\n"]


def _plan_lazy_binding(folder):
    _plan(folder, "./lazy_binding")
    build = ["cc", "-o", "lazy_binding", "lazy_binding.c", "-lm", "-Wl,-z,lazy"]
    subprocess.run(build, cwd=folder / "project", check=True)


def test_a_program_moves_to_an_older_kernel_that_has_just_booted(tmp_path, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-XSAVEC")  # QEMU lacks these.
    _plan_lazy_binding(tmp_path)
    run_leg(tmp_path)
    _run_legs_in_qemu(tmp_path, "max")
    assert _result(tmp_path) == [0, "3.000 5.000 1\n"]


def test_a_processor_with_more_registers_does_not_overflow_the_dynamic_linkers_room_for_them(tmp_path):
    _plan_lazy_binding(tmp_path)
    _run_legs_in_qemu(tmp_path, "SandyBridge,-avx")
    run_leg(tmp_path)
    assert _result(tmp_path) == [0, "3.000 5.000 1\n"]
