"""Real cgroups of version 2, with their controllers, under another kernel."""

import pytest

from harness.systems import CHECKOUT
from harness.virtual_machine import run_in_virtual_machine

pytestmark = pytest.mark.full


@pytest.mark.parametrize("place", ["delegated", "root"])
def test_a_guest_is_limited_kept_idle_paged_out_and_cleared_away(tmp_path, place):
    command = f"PYTHONPATH={CHECKOUT}/tests python -m harness.version_2_trial {place}"
    outcome = run_in_virtual_machine(command, tmp_path, as_root=True)
    assert outcome.exit_code == 0, outcome.output
