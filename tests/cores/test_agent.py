"""The agent's core: each test gives it events, and checks the actions that it returns."""

import pytest
from msgspec.structs import replace

from cores.factories import HOME
from harvester.model import (
    AttemptEnd,
    AttemptKey,
    CheckpointMode,
    EndReason,
    JobSpec,
    MachineInfo,
    MigrationMode,
    Snapshot,
)
from harvester.protocol.messages import Assignment, Orders
from harvester_agent.core import actions, events, reasons
from harvester_agent.core.actions import AskToSave, Fetch, Freeze, Kill, Thaw
from harvester_agent.core.agent import Agent
from harvester_agent.core.attempt_phases import Phase
from harvester_agent.core.events import SensorHealth
from harvester_agent.core.idle_forecast import IdleHistory
from harvester_agent.core.priority import Priority
from harvester_simulator.fault_injection import RULES as SIMULATED
from harvester_simulator.guest import NOTHING

RULES = replace(SIMULATED, sample_every_s=2)
BOOT = "b007b007"
ONE, TWO = AttemptKey(HOME, "aaaaaaaa", 0, 1), AttemptKey(HOME, "bbbbbbbb", 0, 1)


def hosting(*keys, savable=True, rules=RULES, **spec):
    agent = Agent(
        MachineInfo("desk", 2, 1 << 30, "linux", "x86_64", "3.11"), rules, HOME, BOOT, 0, IdleHistory()
    )
    agent.handle(events.Sampled(), 0)
    for key in keys:
        assert offer(agent, key, 0, **spec)
        agent.handle(events.Fetched(key), 0)
        if savable:
            agent.handle(events.RuntimeReady(key), 0)
    return agent


def offer(agent, key, now, **spec):
    assignment = Assignment(key, JobSpec(("job",), NOTHING, **spec), "ada")
    decided = agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, start=(assignment,))), now)
    return any(isinstance(action, Fetch) for action in decided)


def move_by_precopy(agent, now, arrived=0):
    orders = Orders(
        BOOT, 0, 1, move=((ONE, MigrationMode.PRECOPY),), recorded=((ONE, arrived),), copied=((ONE, arrived),)
    )
    return agent.handle(events.Ordered(HOME, orders), now)


def saved(agent, number, now, new_mib, took_s=0.0):
    stats = events.CheckpointStats(1000 << 20, new_mib << 20, took_s, is_first=number == 1)
    agent.handle(events.Saved(ONE, Snapshot(number, NOTHING, {}), stats, runs_on=True), now)
    agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, recorded=((ONE, number),))), now)


def touch(agent, now):
    return agent.handle(events.Input(now, "the keyboard"), now)


def wake(agent):
    return (now := agent.next_deadline()), agent.handle(events.Tick(), now)


def test_all_freeze_at_once_and_then_take_turns_to_save_within_the_limit():
    agent = hosting(ONE, TWO)
    assert touch(agent, 1) == [Freeze(ONE), Freeze(TWO)]
    assert wake(agent) == (2, [Thaw(ONE, only_to_save=True, for_a_turn=True), AskToSave(ONE)])
    assert wake(agent) == (3.5, [Freeze(ONE), Thaw(TWO, only_to_save=True, for_a_turn=True), AskToSave(TWO)])
    assert touch(agent, 4) == []
    assert wake(agent) == (4.5, [Freeze(TWO), Thaw(ONE, only_to_save=True, for_a_turn=True)])
    assert wake(agent) == (2 + RULES.save_limit_s, [Freeze(ONE)])
    assert wake(agent) == (1 + RULES.grace_s, [Kill(key, AttemptEnd(EndReason.OWNER)) for key in (ONE, TWO)])


@pytest.mark.parametrize("owner_stays", [False, True])
def test_a_saved_job_leaves_only_if_the_owner_stays(owner_stays):
    agent = hosting(ONE)
    touch(agent, 1)
    wake(agent)
    assert agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {})), 2.1)[-1] == Freeze(ONE)
    if owner_stays:
        assert touch(agent, 3) == [Kill(ONE, AttemptEnd(EndReason.OWNER))]
    else:
        assert agent.handle(events.Tick(), 1 + RULES.idle_after_s) == [Thaw(ONE), actions.Proceed(ONE)]


def holding(memory_bytes, **sample):
    return events.Sampled(usage={ONE: events.ResourceUsage(memory_bytes)}, **sample)


@pytest.mark.parametrize(
    ("memory_bytes", "low"), [(1 << 20, Priority.GUESTS_LOW), (1 << 28, Priority.ALL_LOW)]
)
def test_the_agent_gives_way_only_for_a_large_guest_that_is_frozen_and_never_at_a_shutdown(memory_bytes, low):
    agent = hosting(ONE, savable=False)
    agent.handle(holding(memory_bytes), 0.5)
    assert agent.priority is Priority.GUESTS_IDLE
    assert touch(agent, 1) == [Freeze(ONE)] and agent.priority is low
    assert agent.handle(events.Tick(), 1 + RULES.idle_after_s) == [Thaw(ONE)]
    assert agent.priority is Priority.GUESTS_IDLE
    agent.handle(events.Stopping(), 1 + RULES.idle_after_s)
    assert agent.priority is Priority.ALL_FULL


def test_the_full_share_for_going_to_sleep_ends_when_the_machine_wakes():
    agent = hosting(ONE)
    agent.handle(holding(1 << 28), 0.5)
    agent.handle(events.Sleeping(), 1)
    assert agent.priority is Priority.ALL_FULL
    agent.handle(events.Ended(ONE, AttemptEnd(EndReason.SHUTDOWN)), 2)  # Its home has yet to hear of that.

    agent.handle(events.Woke(), 3)

    assert agent.priority is Priority.ALL_LOW
    agent.handle(events.Sampled(), 3 + RULES.idle_after_s)
    assert offer(agent, TWO, 3 + RULES.idle_after_s) and agent.priority is Priority.GUESTS_IDLE


@pytest.mark.parametrize("cpu_is_short", [False, True])
def test_a_large_save_has_the_grace_too_while_the_owner_uses_every_core(cpu_is_short):
    agent = hosting(ONE)
    agent.handle(holding(1 << 28, cpu_is_short=cpu_is_short), 0.5)
    last_turn_at = 0
    for now in range(1, 3 * int(RULES.grace_s)):
        touch(agent, now)
        if agent.attempts[ONE].phase is Phase.THAWED:
            last_turn_at = now
    allowed_s = RULES.save_limit_s + (RULES.grace_s if cpu_is_short else 0)
    assert last_turn_at == pytest.approx(RULES.save_after_s + allowed_s, abs=1)


def test_the_owners_need_for_memory_ends_the_grace_even_with_stay():
    agent = hosting(ONE, savable=False, stay=True)
    assert agent.handle(events.Sampled(memory_is_short=True), 0.5) == []
    agent.handle(events.Sampled(), 0.6)
    touch(agent, 1)
    (kill,) = agent.handle(events.Sampled(memory_is_short=True), 1.5)
    assert kill.ending.by is EndReason.OWNER


def test_time_spent_frozen_or_asleep_does_not_count_against_a_job():
    agent = hosting(ONE, savable=False, time_s=20)
    touch(agent, 1)
    assert wake(agent)[1] == [] and wake(agent) == (5, [Thaw(ONE)])
    assert agent.handle(events.Sampled(), 5 + 8 * 3600) == []
    assert agent.attempts[ONE].ran_s < 10


def test_a_placement_is_declined_if_the_owner_is_here_or_it_does_not_fit():
    agent = hosting(ONE)
    assert not offer(agent, TWO, 1, cpus=2)
    assert not offer(agent, AttemptKey(HOME, "cccccccc", 0, 1), 1, memory_bytes=2 << 30)
    touch(agent, 2)
    assert not offer(agent, AttemptKey(HOME, "dddddddd", 0, 1), 2)


@pytest.mark.parametrize(
    "health", [SensorHealth("x", None), SensorHealth("x", 0), SensorHealth("x", 9, "broke")]
)
def test_a_sensor_that_is_unheard_silent_or_broken_freezes_the_guests(health):
    agent = hosting(ONE)
    assert agent.handle(events.Sampled((SensorHealth("x", 1),)), 1) == []
    assert agent.handle(events.Sampled((health,)), 9) == [Freeze(ONE)]
    assert "the x sensor" in agent.availability()[1]


def test_a_spike_of_load_is_not_the_owner_and_a_steady_one_is():
    agent = hosting(ONE, savable=False)
    assert agent.handle(events.Sampled(foreign_cores=2), 1) == []
    decided = [agent.handle(events.Sampled(foreign_cores=2), second) for second in range(2, 6)]
    assert [Freeze(ONE)] in decided


def test_gpus_are_dealt_out_and_one_that_the_owner_uses_is_not_lent():
    agent = Agent(
        MachineInfo("desk", 4, 1 << 30, "linux", "x86_64", "3.11", gpus=3),
        RULES,
        HOME,
        BOOT,
        0,
        IdleHistory(),
    )
    agent.handle(events.Sampled(owners_gpus=frozenset({1})), 0)
    for key, given in ((ONE, (0,)), (TWO, (2,)), (AttemptKey(HOME, "cccccccc", 0, 1), ())):
        assert offer(agent, key, 0, gpus=1) is bool(given) and agent.attempts[key].gpus == given
    for key in (ONE, TWO):
        agent.handle(events.Fetched(key), 0)
    assert agent.handle(events.Sampled(owners_gpus=frozenset({2})), 1) == [
        Kill(TWO, AttemptEnd(EndReason.OWNER))
    ]


def test_a_job_that_is_being_made_ready_is_frozen_and_leaves_only_if_the_owner_stays():
    agent = hosting()
    offer(agent, ONE, 0)
    assert touch(agent, 1) == [Freeze(ONE)]
    assert agent.handle(events.Fetched(ONE), 1.1) == []
    assert touch(agent, 3) == [Kill(ONE, AttemptEnd(EndReason.WITHDRAWN))]


def test_when_memory_runs_short_on_an_idle_desktop_only_the_greediest_goes():
    agent = hosting(ONE, TWO)
    sample = events.Sampled(
        memory_is_short=True, usage={ONE: events.ResourceUsage(100), TWO: events.ResourceUsage(900)}
    )
    assert [action.key for action in agent.handle(sample, 1)] == [TWO]
    assert agent.handle(sample, 1.25) == []
    assert not offer(agent, AttemptKey(HOME, "cccccccc", 0, 1), 1.5)


def test_no_guest_is_admitted_while_a_sample_is_overdue():
    agent = hosting()
    agent.handle(events.SampleOverdue(), 10)
    assert not offer(agent, ONE, 10)
    agent.handle(events.Sampled(), 11)
    assert offer(agent, TWO, 11)


def test_stopping_keeps_within_the_time_that_the_system_allows():
    agent = hosting(ONE, rules=replace(RULES, stop_within_s=5))
    agent.handle(events.Connected(HOME), 0)
    assert AskToSave(ONE) in agent.handle(events.Stopping(), 1)
    now = 0
    while agent.attempts[ONE].is_active:
        now, _ = wake(agent)
    assert now == 4
    while not agent.may_exit:  # Nothing says that it has ended, and the home never answers.
        now, _ = wake(agent)
    assert now == 6


def test_before_sleep_a_guest_that_would_rather_stay_does_and_waking_is_the_owner():
    agent = hosting(ONE, savable=False, stay=True)
    assert agent.handle(events.Sleeping(), 1) == []
    assert agent.handle(events.Woke(), 9000) == [Freeze(ONE)]


def test_clearing_kills_what_cannot_be_saved_at_once():
    assert hosting(ONE, savable=False, stay=True).handle(events.EvictAllRequested(), 1)[-1] == Kill(
        ONE, AttemptEnd(EndReason.OWNER)
    )


def test_a_failed_sensor_and_a_stalled_sampler_each_freeze_the_guests():
    assert hosting(ONE).handle(SensorHealth("x11", 1, "gone"), 1) == [Freeze(ONE)]
    assert wake(hosting(ONE)) == (30, [Freeze(ONE)])


def test_saving_before_sleep_does_not_wait_and_a_lost_waking_is_made_up_for():
    agent = hosting(ONE)
    touch(agent, 1)
    assert agent.handle(events.Sleeping(), 1.1) == [
        Thaw(ONE, only_to_save=True, for_a_turn=True),
        AskToSave(ONE),
    ]
    agent.handle(events.Sampled(), 200)
    assert agent.availability()[0] == "owner"


def test_a_busy_program_has_a_quiet_time_after_it():
    agent = hosting(ONE)
    assert agent.handle(events.Vetoed(reasons.in_use("blender")), 1) == [Freeze(ONE)]
    agent.handle(events.Sampled(), 1.5)
    assert agent.handle(events.Vetoed(None), 1.6) == []


@pytest.mark.parametrize("every_s", [0, 600])
def test_a_script_learns_within_a_minute_that_it_reaches_no_safe_point(every_s):
    agent = hosting(ONE, rules=replace(RULES, save_limit_s=30), checkpoint_every_s=every_s)
    agent.handle(events.RuntimeReady(ONE, is_transparent=True), 0)
    asked_at = [now for now in range(1, 50) if AskToSave(ONE, True) in agent.handle(events.Sampled(), now)]
    assert asked_at == [20] and not agent.attempts[ONE].report().why_unsaved
    agent.handle(events.Sampled(), 50)
    assert "reached no line of its own" in agent.attempts[ONE].report().why_unsaved


def test_a_job_without_safe_points_is_not_blamed_for_a_slow_save():
    agent = hosting(ONE, rules=replace(RULES, save_limit_s=30))
    agent.handle(events.RuntimeReady(ONE, is_transparent=True, has_safe_points=False), 0)
    decided = {now: agent.handle(events.Sampled(), now) for now in range(1, 100)}
    assert decided[20] == [AskToSave(ONE, runs_on=True, is_a_round=False)]
    assert agent.attempts[ONE].report().failed_saves == 0


@pytest.mark.parametrize(
    ("way", "only_to_save"), [(MigrationMode.DISK, True), (MigrationMode.PRECOPY, False)]
)
def test_beside_its_owner_a_job_computes_only_if_it_is_being_copied(way, only_to_save):
    agent = hosting(ONE, migrate=way)
    touch(agent, 1)
    assert wake(agent)[1][0] == Thaw(ONE, only_to_save, for_a_turn=True)


def test_a_job_that_was_thawed_only_to_save_is_thawed_wholly_when_the_owner_leaves():
    agent = hosting(ONE, rules=replace(RULES, save_limit_s=30))
    touch(agent, 1)
    assert Thaw(ONE, only_to_save=True, for_a_turn=True) in wake(agent)[1]
    assert agent.handle(events.Tick(), 1 + RULES.idle_after_s) == [Thaw(ONE, only_to_save=False)]


def test_a_job_that_is_cancelled_in_its_turn_to_save_is_thawed_to_act_on_the_signal():
    agent = hosting(ONE)
    touch(agent, 1)
    assert Thaw(ONE, only_to_save=True, for_a_turn=True) in wake(agent)[1]
    decided = agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, cancel=(ONE,))), 2.1)
    assert decided == [actions.Terminate(ONE, AttemptEnd(EndReason.CANCEL)), Thaw(ONE, for_a_turn=True)]


@pytest.mark.parametrize(
    ("rounds_mib", "way"),
    [
        ([1000, 10], "precopy"),
        ([1, 600, 200, 15], "precopy"),
        ([1000, 300, 290], "precopy"),
        ([1000, 1000, 1000], "disk"),
        ([1000, 900, 600, 400, 270, 180, 120, 80], "precopy"),
    ],
    ids=["small", "after a checkpoint", "stalled", "hopeless", "at the limit"],
)
def test_rounds_go_on_until_the_difference_is_small_or_stops_shrinking(rounds_mib, way):
    agent = hosting(ONE)
    assert move_by_precopy(agent, 1) == []
    for number, new_mib in enumerate(rounds_mib, 1):
        assert move_by_precopy(agent, 1, arrived=number - 1) == [
            AskToSave(ONE, runs_on=True, is_a_round=True)
        ]
        stats = events.CheckpointStats(1000 << 20, new_mib << 20)
        agent.handle(events.Saved(ONE, Snapshot(number, NOTHING, {}), stats, runs_on=True), 1)
    assert move_by_precopy(agent, 1, arrived=len(rounds_mib)) == [AskToSave(ONE, runs_on=False)]
    assert agent.attempts[ONE].migration.way == way


def test_beside_its_owner_a_job_is_copied_under_a_cap_and_for_half_of_the_limit():
    agent = hosting(ONE, migrate=MigrationMode.PRECOPY)
    touch(agent, 1)
    assert wake(agent) == (
        2,
        [Thaw(ONE, for_a_turn=True), actions.SetUploadRate(ONE, RULES.precopy_bytes_per_s)],
    )
    assert wake(agent) == (2 + RULES.save_limit_s / 2, [AskToSave(ONE), actions.SetUploadRate(ONE, 0)])


@pytest.mark.parametrize(
    ("new_mib", "is_owner_here", "wants_destination"),
    [
        (None, False, True),
        (None, True, False),
        (1, True, True),
        (80, False, True),
        (80, True, False),
        (900, False, False),
    ],
)
def test_the_way_is_chosen_by_the_rate_of_change_and_the_owner(new_mib, is_owner_here, wants_destination):
    agent = hosting(ONE)
    saved(agent, 1, 1, 1000)
    if new_mib:
        saved(agent, 2, 3, new_mib)
    if is_owner_here:
        touch(agent, 4)
        wake(agent)
    else:
        agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, draining=True)), 4)
    assert agent.attempts[ONE].report().wants_destination == wants_destination


@pytest.mark.parametrize(
    ("took_s", "loss_every_s", "interval_s"),
    [(0.01, 28800, 60), (1, 28800, 240), (1, 720000, 1200), (1, 600, 125), (4, 600, 500)],
)
def test_the_interval_follows_the_cost_and_the_machines_record(took_s, loss_every_s, interval_s):
    agent = hosting(ONE)
    run = agent.attempts[ONE]
    run.assignment = replace(run.assignment, loss_every_s=loss_every_s)
    assert run.checkpoint_due_after_s == 60
    saved(agent, 1, 5, 0, took_s)
    assert run.checkpoint_due_after_s == pytest.approx(5 + interval_s) and took_s / interval_s < 0.01


def test_a_job_whose_destination_stalls_still_gets_checkpoints():
    agent = hosting(ONE)
    move_by_precopy(agent, 1)
    move_by_precopy(agent, 1)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}), runs_on=True), 1)
    stalled = Orders(
        BOOT, 0, 1, move=((ONE, MigrationMode.PRECOPY),), recorded=((ONE, 1),), copied=((ONE, 0),)
    )
    agent.handle(events.Ordered(HOME, stalled), 1)
    assert [now for now in range(2, 700) if agent.handle(events.Sampled(), now)] == [601]


def test_no_destination_waits_for_a_job_that_has_run_out_of_time_to_save():
    agent = hosting(ONE, migrate=MigrationMode.PRECOPY, stay=True)
    touch(agent, 1)
    wake(agent)
    assert agent.attempts[ONE].report().wants_destination
    wake(agent)
    touch(agent, 4)
    assert wake(agent)[1] == [Freeze(ONE)] and not agent.attempts[ONE].report().wants_destination


def test_kept_chunks_outlast_a_repeated_order_and_go_before_a_guest_does():
    agent = hosting(ONE, TWO)
    saved(agent, 1, 1, 1000)
    agent.handle(events.Ended(ONE, AttemptEnd(EndReason.MIGRATE)), 1)
    forget = events.Ordered(HOME, Orders(BOOT, 0, 1, forget=(ONE,)))
    assert [agent.handle(forget, 1) for _ in range(2)] == [[actions.Discard(ONE, but_its_chunks=True)], []]
    short = events.Sampled(disk_is_short=True, usage={TWO: events.ResourceUsage()})
    assert agent.handle(replace(short, cache_can_free_disk=True), 2) == [] and agent.handle(short, 3) == []
    assert [kill.ending.by for kill in agent.handle(short, 8)] == [EndReason.FAULT]


def test_a_report_does_not_say_what_the_owner_is_doing():
    machine = MachineInfo("desk", 2, 1 << 30, "linux", "x86_64", "3.11", gpus=1)
    agent = Agent(machine, RULES, HOME, BOOT, 0, IdleHistory())
    agent.handle(events.Sampled(memory_is_short=True, owners_gpus=frozenset({0})), 0)
    (idle,) = agent.handle(events.Connected(HOME), 0)
    assert (idle.report.shortage, idle.report.free_gpus) == ("it is short of memory", 0)
    (used,) = agent.handle(events.Input(1, "a terminal"), 1)
    assert (used.report.reason, used.report.shortage, used.report.free_gpus) == ("in use", "", 1)
    assert agent.handle(events.Input(1.5, "the keyboard or mouse"), 1.5) == []
    assert agent.availability().full_reason == "you are using the keyboard or mouse"


def test_a_folder_is_saved_periodically_while_its_job_runs_on():
    agent = hosting(ONE, savable=False, saving=CheckpointMode.FOLDER)
    assert agent.attempts[ONE].report().savable
    asked = {now: decided for now in range(1, 70) if (decided := agent.handle(events.Sampled(), now))}
    assert asked == {60: [AskToSave(ONE, runs_on=True)]}


def test_a_folder_moves_by_disk_whatever_is_asked():
    agent = hosting(ONE, savable=False, saving=CheckpointMode.FOLDER)
    assert move_by_precopy(agent, 1) == [AskToSave(ONE, runs_on=False)]
    assert not agent.attempts[ONE].report().wants_destination


def test_usage_alone_causes_fewer_reports_as_a_job_gets_older():
    agent = hosting(ONE, savable=False)
    agent.handle(events.Connected(HOME), 0)
    agent.handle(events.Ordered(HOME, Orders(BOOT, 1, 30)), 0)
    reported_at = []
    for quarter in range(1, 4 * 300):
        now = quarter / 4
        usage = events.ResourceUsage(measured=events.Measured(now, 1 << 20))
        for action in agent.handle(events.Sampled(usage={ONE: usage}), now):
            if isinstance(action, actions.Send):
                assert action.report.attempts[0].usage.cpu_s == now
                reported_at.append(now)
                agent.handle(events.Ordered(HOME, Orders(BOOT, action.report.sequence, 30)), now)
    assert reported_at[0] <= 1 and 20 < len(reported_at) < 50
    assert reported_at[-1] - reported_at[-2] > 20
