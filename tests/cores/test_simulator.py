"""Both cores together under faults, and the studies. A failing seed repeats exactly."""

import json
import os
import re
import subprocess
from collections import Counter
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from harness import studies
from harness.lab import BIN
from harvester.config import settings
from harvester.config.coordinator import CoordinatorSettings
from harvester.model import Calls
from harvester_agent.core.agent import Agent
from harvester_agent.core.events import Connected
from harvester_agent.core.freezing_and_eviction import GuestControl
from harvester_agent.core.heartbeat import ReportSender
from harvester_coordinator.core.placement import filters
from harvester_coordinator.core.state.item_ledger import RangeQueue
from harvester_coordinator.core.state.pending_work import PendingWork
from harvester_coordinator.core.state.records import Machine
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.views.jobs import job_view
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_simulator.fault_injection import RULES, FaultScenario
from harvester_simulator.guest import job
from harvester_simulator.invariants import InvariantViolation
from harvester_simulator.world import World

SLOW = range(0, 10_000, 200)


def survive(seeds, checks_every_step=True):
    for seed in seeds:
        try:
            FaultScenario(seed, checks_every_step=checks_every_step).run()
        except Exception as error:
            error.add_note(f"`harvester simulate --faults 1 --seed {seed}` replays it")
            raise


def test_the_promises_hold():
    survive(range(25, 35))  # The test of what the seeds cover runs those before.


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("first", SLOW)
def test_the_promises_hold_for_ten_thousand_seeds(first):
    survive(range(first, first + SLOW.step), checks_every_step=first < 2000)


def test_a_job_does_not_go_back_and_forth_between_machines_that_are_held_for_a_gang():
    survive([872], checks_every_step=False)


def violations(seeds):
    for seed in seeds:
        try:
            FaultScenario(seed, checks_every_step=False).run()
        except InvariantViolation as violation:
            yield str(violation)


def unfenced(pool, run, machine=None):
    return task if (task := pool.task_of(run)) and task.live else None


def store_all_but_machines(pool, record, store=PendingWork.store):
    if not isinstance(record, Machine):
        store(pool, record)


@pytest.mark.parametrize(
    ("where", "name", "fault", "found"),
    [
        (SiteState, "live_task", unfenced, "fenced-off attempt|before its forerunner"),
        (PendingWork, "store", lambda *_: None, "before it was durable"),
        (GuestControl, "_must_freeze", lambda *_: False, "owner"),
        (Agent, "_free", lambda *_: (2, 1 << 30), "too many guests"),
    ],
)
def test_a_broken_promise_is_found(monkeypatch, where, name, fault, found):
    monkeypatch.setattr(where, name, fault)
    # With some seeds, another check is the first to notice what the fault has done.
    assert any(re.search(found, violation) for violation in violations(range(40)))


@pytest.mark.parametrize(
    ("where", "name", "fault", "found"),
    [
        (PendingWork, "store", store_all_but_machines, "memory differs from its disk"),
        (SiteState, "dequeue", lambda *_, **__: None, "is queued, and must not be"),
        (RangeQueue, "put_back", lambda *_: None, "in no place, or in two"),
        (filters, "_why_kept_for_another_replica", lambda *_: None, "a part in two replicas"),
        (filters, "_has_another_copy", lambda *_: False, "has two copies"),
    ],
)
def test_a_slip_in_the_bookkeeping_is_found(monkeypatch, where, name, fault, found):
    monkeypatch.setattr(where, name, fault)
    with pytest.raises(InvariantViolation, match=found):
        survive(range(40))


def accept_from_any_epoch(sender, orders, accept=ReportSender.accept):
    return accept(sender, replace(orders, epoch=0))


def wake_a_leader_that_knows_nothing_of_a_running_job():
    world = World(0)
    chosen = CoordinatorSettings(**settings.resolve("coordinator", {}, None))
    site = world.add_site(chosen, SchedulingConfig())
    desktop = world.add_desktop(site, 1, RULES, dedicated=True)
    world.open()
    world.clock.run(5)
    site.pause_leader(stalls_s=0, takeover_s=0, wakes_s=5)
    world.clock.run(1)
    desktop.handle(Connected(site.site.id))
    name = world.submit(site, job(20, can_be_saved=False))
    for _ in range(40):
        world.clock.run(0.2)
        desktop.handle(Connected(site.site.id))
    world.clock.run(30)
    return world.checker, name


def test_a_deposed_leaders_orders_do_a_running_job_no_harm():
    checker, name = wake_a_leader_that_knows_nothing_of_a_running_job()
    assert checker.stale_orders and checker.has_ended(name)
    assert len(checker.jobs[name].tasks[0].guests) == 1


def test_an_agent_that_obeys_a_deposed_leader_is_found(monkeypatch):
    monkeypatch.setattr(ReportSender, "accept", accept_from_any_epoch)
    with pytest.raises(InvariantViolation, match="from a deposed leader"):
        wake_a_leader_that_knows_nothing_of_a_running_job()


@pytest.mark.full
def test_the_seeds_cover_every_fault_ending_and_migration_mode_and_a_loan():
    happened, seen = Counter(), set()
    for seed in (*range(25), 35):  # A move by pre-copy is rare, and the last of these seeds has one.
        (scenario := FaultScenario(seed)).run()
        happened += scenario.happened
        seen |= {"stale orders"} if scenario.world.checker.stale_orders else set()
        for pool in (site.core.state for site in scenario.world.sites.values()):
            views = [job_view(pool, each) for each in pool.jobs.values()]
            seen |= {each.ended_by for view in views for each in view.attempts}
            seen |= {move.way for view in views for move in view.moves}
            seen |= {"borrowed" for machine in pool.machines.values() if machine.hosted_s and machine.lender}
        for truth in (each for each in scenario.world.checker.jobs.values() if each.outcomes):
            spec = truth.spec
            seen.add(
                "calls" if isinstance(spec.kind, Calls) else "replicas" if spec.replicas > 1 else "array"
            )
            seen |= {
                "batches" for task in truth.tasks.values() for guest in task.guests if guest.is_batch_worker
            }
    assert len(happened) == 16
    assert seen >= {"array", "batches", "replicas", "calls"}
    assert seen >= {
        "exit",
        "cancel",
        "owner",
        "migrate",
        "drain",
        "lost",
        "preempt",
        "disk",
        "precopy",
        "borrowed",
        "stale orders",
    }


def simulate(*words, hash_seed="0"):
    command = (BIN / "harvester", "simulate", *words)
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": hash_seed}
    )


@pytest.mark.full
def test_the_command_compares_choices_and_repeats_exactly(tmp_path):
    (config := tmp_path / "a <b>.toml").write_text('\ufeff[coordinator]\r\nlocation = "random"\r\n')
    lab = (
        "--learn",
        "9h",
        "--for",
        "2h",
        "--job-length",
        "20m",
        "--sites",
        "2",
        "--machines",
        "office=3, rare=1",
    )
    words = ("default", "v", "sprite", "condor", config, *lab, "--load", "30%,0.6")
    one, other = (simulate(*words, "--json", hash_seed=seed).stdout for seed in "12")
    result = json.loads(one)
    assert one == other and len(result["runs"]) == 10 and all(run["jobs"] for run in result["runs"])
    assert {"jobs", "mean_bounded_slowdown", "mean_wait_s", "max_wait_s", "utilization"} <= set(result)
    assert "EVICTIONS" in simulate(config, *lab, "--plot", tmp_path / "plot.svg").stdout
    assert str(config) in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["location=nearest"], "no location policy 'nearest'"),
        (["locaton=random"], "did you mean location?"),
        (["lend=0.5"], "with its % sign"),
        (["--machines", "office=5000"], "1 to 1000 machines"),
        (["--job-length", "1s", "--for", "100d"], "over the limit"),
    ],
)
def test_the_command_refuses_at_once(words, told):
    refused = simulate(*words)
    assert refused.returncode and told in refused.stderr and refused.stderr.count("\n") == 1


@pytest.mark.full
def test_senders_do_better_at_low_load_and_receivers_at_high():
    assert 2 * studies.wait_s("sender", 0.4, hours=5) < studies.wait_s("receiver", 0.4, hours=5)
    assert studies.wait_s("sender", 0.95, hours=10) > studies.wait_s("receiver", 0.95, hours=10)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_ten_sites_finish_nearly_as_much_as_one_and_more_than_they_would_alone():
    nearly = 0.95 * studies.work_done("default", sites=1)
    assert studies.work_done("default", sites=10) >= nearly > studies.work_done("initiative=none", sites=10)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_forecast_has_under_a_third_of_random_placements_evictions():
    assert 3 * studies.evictions("forecast") <= studies.evictions("random")
