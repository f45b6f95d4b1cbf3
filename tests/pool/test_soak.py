"""The soak: see `harness.soak`. HARVESTER_SOAK_SEED chooses another order of faults, victims and work."""

import os
import time

import pytest

from harness.soak import FAULTS, Soak

SEED = int(os.environ.get("HARVESTER_SOAK_SEED", 0))
LONG_S = 30 * 60


@pytest.mark.full
def test_every_task_ends_with_one_right_result_through_every_fault(bare_lab):
    soak = Soak(bare_lab, SEED)
    soak.round()
    assert soak.tasks >= 2000 and soak.shown == dict.fromkeys(FAULTS, 1)
    soak.check_nothing_is_left()


@pytest.mark.full
@pytest.mark.timeout(2 * LONG_S)
def test_half_an_hour_of_it_leaks_no_memory_either(bare_lab):
    soak, began, memory = Soak(bare_lab, SEED + 1), time.monotonic(), []
    while (lasted_s := time.monotonic() - began) < LONG_S:
        soak.spared = {"admin", "desk"} if lasted_s > LONG_S / 3 else set()
        soak.round()
        soak.forget_all()
        memory += [soak.memory_bytes()] * bool(soak.spared)
        print(round(lasted_s), "s", soak.tasks, "tasks", memory[-1:], flush=True)
    settled = memory[len(memory) // 3]
    assert all(memory[-1][name] < settled[name] + (8 << 20) for name in settled), memory
    soak.check_nothing_is_left()
