"""The decisions of an upgrade: whose turn it is, which guests leave, and whether a new agent has passed."""

import pytest

from cores.factories import HOME
from cores.test_agent import BOOT, ONE, TWO, hosting, offer
from harvester.errors import HarvesterError
from harvester.model import EndReason
from harvester.model.upgrades import UpgradeState as State
from harvester.protocol.messages import Orders
from harvester_agent.core import events
from harvester_agent.install.agent_service import Sighting
from harvester_agent.install.trial import PATIENCE_S, Trial
from harvester_coordinator.rollout import INSTALLING_SILENCE_S, PREPARING_SILENCE_S, Rollout
from harvester_simulator.guest import NOTHING

WELL = Sighting(7, "")
CUT_OFF = Sighting(7, "it is not connected")


@pytest.fixture
def rollout():
    return Rollout(b"signed", "2.0", "admin", NOTHING, NOTHING, None, batch=2)


def tell(rollout, name, *states, detail="", now=0):
    return [rollout.note(name, name, state, detail, now) for state in states][-1]


def given_turns(rollout, names):
    return "".join(name for name in names if tell(rollout, name, State.PREPARING))


def test_one_machine_goes_first_and_then_a_batch_at_a_time(rollout):
    assert given_turns(rollout, "abcd") == given_turns(rollout, "dcba") == "a"
    tell(rollout, "a", State.INSTALLING)
    assert given_turns(rollout, "bcd") == ""
    tell(rollout, "a", State.UPGRADED)
    assert given_turns(rollout, "bcd") == "bc"
    tell(rollout, "b", State.WAITING)
    assert given_turns(rollout, "dcb") == "dc"


@pytest.mark.parametrize("state", [State.UPGRADED, State.DECLINED])
def test_a_machine_that_did_not_try_the_release_neither_proves_nor_stops_it(rollout, state):
    tell(rollout, "a", state)
    assert given_turns(rollout, "bcd") == "b"


def test_a_failure_stops_all_but_those_that_are_installing(rollout):
    rollout.batch = 3
    tell(rollout, "a", State.PREPARING, State.INSTALLING, State.UPGRADED)
    assert given_turns(rollout, "bcd") == "bcd"
    tell(rollout, "b", State.INSTALLING, State.FAILED, detail="it crashed")
    tell(rollout, "c", State.INSTALLING)
    assert given_turns(rollout, "de") == ""
    assert [rollout.standing_of(name)[0] for name in "cd"] == [State.INSTALLING, State.WAITING]
    tell(rollout, "c", State.FAILED, detail="it hung")
    assert rollout.stopped == "b failed: it crashed"


def test_silence_costs_a_turn_before_the_install_and_stops_the_rollout_during_it(rollout):
    tell(rollout, "a", State.PREPARING)
    assert not rollout.expire(PREPARING_SILENCE_S)
    assert rollout.expire(PREPARING_SILENCE_S + 1)
    assert given_turns(rollout, "ba") == "b"
    tell(rollout, "b", State.INSTALLING)
    assert not rollout.expire(INSTALLING_SILENCE_S)
    assert rollout.expire(INSTALLING_SILENCE_S + 1)
    assert rollout.stopped.startswith("b failed: it was silent")


@pytest.mark.parametrize(("savable", "reason"), [(True, EndReason.DRAIN), (False, None)])
def test_an_upgrade_admits_no_guest_and_sends_away_only_those_that_lose_nothing(savable, reason):
    agent = hosting(ONE, savable=savable)
    agent.handle(events.Upgrading(True), 0)
    assert not offer(agent, TWO, 0)
    assert agent.attempts[ONE].leave_reason is reason
    agent.handle(events.Upgrading(False), 0)
    agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, forget=(TWO,))), 0)
    assert agent.attempts[ONE].leave_reason is None
    assert offer(agent, TWO, 0)


def test_a_trial_counts_from_the_first_connection_and_forgives_a_short_outage():
    trial = Trial(60, now=0)
    looks = [(CUT_OFF, 1), (WELL, 100), (CUT_OFF, 130), (WELL, 159), (CUT_OFF, 160), (WELL, 170)]
    assert [trial.has_passed(*look) for look in looks] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("looks", "why"),
    [
        ([(Sighting(0, "it does not answer"), 1)], "did not start"),
        ([(WELL, 1), (Sighting(8, ""), 70)], "crashed"),
        ([(CUT_OFF, 1), (CUT_OFF, PATIENCE_S)], "is not connected"),
        ([(WELL, 1), (Sighting(7, "it does not answer"), 61 + PATIENCE_S)], "does not answer"),
    ],
)
def test_a_trial_fails(looks, why):
    trial = Trial(60, now=0)
    assert not any(trial.has_passed(*look) for look in looks[:-1])
    with pytest.raises(HarvesterError, match=why):
        trial.has_passed(*looks[-1])
