"""A coordinator serves commands while a crowd of agents connects."""

import pytest

from harness import storm


@pytest.mark.full
def test_no_command_fails_and_no_agent_is_lost_while_a_crowd_connects(bare_lab):
    for outcome in storm.first_and_after_a_restart(bare_lab, count=1200):
        assert (outcome.failed_commands, outcome.lost) == (0, 0)
