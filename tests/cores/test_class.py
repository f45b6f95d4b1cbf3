"""A class walks in: the order of transfers, checkpoints beforehand, and the whole case in the simulator."""

import json
import subprocess

import pytest
from msgspec.structs import replace

from cores.factories import HOME
from cores.test_agent import BOOT, ONE, RULES, TWO, hosting, offer, saved, touch, wake
from cores.test_idle_forecast import DAY, HOUR, lived, office
from harness.lab import BIN
from harvester.model import AttemptEnd, AttemptKey, EndReason, JobSpec, MigrationMode, Service, Snapshot
from harvester.protocol.messages import LAST_UPLOADS_S, Assignment, Orders, TransferProgress
from harvester_agent.core import checkpoint_cost, events
from harvester_agent.core.actions import AskToSave, Kill, PauseTransfer, Proceed, Thaw, Upload
from harvester_agent.core.agent import Agent
from harvester_agent.core.idle_forecast import IdleForecaster
from harvester_coordinator.core.placement import sending_ahead
from harvester_coordinator.core.state.link import TransferQueue, Urgency
from harvester_simulator import configurations
from harvester_simulator.bandwidth import GIGABIT, Hardware
from harvester_simulator.classroom import CLASS_AT, Classroom, ClassScenario, Preparation
from harvester_simulator.fault_injection import FaultScenario
from harvester_simulator.guest import NOTHING, job

MIB = 1 << 20
SAVE_LIMIT_S = 30
THREE = AttemptKey(HOME, "cccccccc", 0, 1)
SMALL = Classroom(desktops=4, spare=4)


def queue_of(left_mib):
    queue = TransferQueue()
    for key, size in left_mib.items():
        queue.note(key, key.job, TransferProgress(0, size * MIB), 0)
    return queue


def going(queue, now, urgencies=None):
    queue.review(lambda key, _: (urgencies or {}).get(key, Urgency.STRANDED), now)
    return [key for key in queue.flows if not queue.is_paused(key)]


def test_the_most_urgent_transfer_goes_first_and_then_the_shortest():
    queue = queue_of({ONE: 900, TWO: 100, THREE: 500})
    assert going(queue, 0) == [TWO]
    assert going(queue, 1, {ONE: Urgency.AWAITED, TWO: Urgency.PRECAUTION}) == [ONE]
    assert going(queue, 2, {ONE: None, TWO: Urgency.PRECAUTION}) == [THREE]


def test_a_transfer_that_stalls_holds_up_no_other():
    queue = queue_of({ONE: 100, TWO: 200, THREE: 300})
    assert going(queue, 0) == going(queue, 4) == [ONE]
    assert going(queue, 5) == [ONE, TWO]
    queue.note(ONE, ONE.job, TransferProgress(MIB, 99 * MIB), 6)
    assert going(queue, 6) == [ONE]


def test_a_transfer_that_has_waited_for_an_hour_goes_before_newer_ones():
    queue = queue_of({ONE: 900})
    queue.note(TWO, TWO.job, TransferProgress(0, 100 * MIB), HOUR - 2)
    queue.note(ONE, ONE.job, TransferProgress(MIB, 899 * MIB), HOUR - 2)
    assert going(queue, HOUR - 1, {ONE: Urgency.PRECAUTION}) == [TWO]
    assert going(queue, HOUR, {ONE: Urgency.PRECAUTION}) == [ONE]


def test_a_machine_that_is_stopping_goes_even_before_a_transfer_that_has_waited_for_an_hour():
    queue = queue_of({ONE: 900})
    queue.note(ONE, ONE.job, TransferProgress(MIB, 899 * MIB), HOUR)
    queue.note(TWO, TWO.job, TransferProgress(0, 100 * MIB), HOUR)
    assert going(queue, HOUR, {ONE: Urgency.PRECAUTION, TWO: Urgency.LAST_CHANCE}) == [TWO]


def delivered_before_they_stop(machines, size_mib, desktop_mib_per_s, link_mib_per_s):
    """Returns how many uploads end in the time that their agents wait, if all of them stop together."""
    left = {replace(ONE, task=number): size_mib for number in range(machines)}
    queue = queue_of(left)
    for now in range(int(LAST_UPLOADS_S)):
        sending = going(queue, now, {key: Urgency.LAST_CHANCE if left[key] else None for key in left})
        for key in sending:
            left[key] = max(0, left[key] - min(desktop_mib_per_s, link_mib_per_s // len(sending)))
            queue.note(key, key.job, TransferProgress((size_mib - left[key]) * MIB, left[key] * MIB), now + 1)
    return list(left.values()).count(0)


def test_machines_that_stop_together_take_turns_only_if_they_would_not_all_be_in_time():
    assert delivered_before_they_stop(8, 2500, desktop_mib_per_s=100, link_mib_per_s=1000) == 8
    assert delivered_before_they_stop(8, 800, desktop_mib_per_s=100, link_mib_per_s=100) == 3


def test_a_result_does_not_wait_in_the_place_of_the_checkpoint_that_it_replaces():
    agent = hosting(ONE)
    agent.handle(events.Transferring(ONE, TransferProgress(0, 4000 * MIB)), 1)
    pause = events.Ordered(HOME, Orders(BOOT, 0, 1, pause=(ONE,)))
    agent.handle(pause, 1)
    ending = AttemptEnd(EndReason.EXIT, exit_code=0, result=Snapshot(2, NOTHING, {}))
    assert PauseTransfer(ONE, False) in agent.handle(events.Ended(ONE, ending), 2)
    assert agent.attempts[ONE].report().transfer is None


def test_a_pause_ends_with_the_connection():
    agent = hosting(ONE)
    agent.handle(events.Transferring(ONE, TransferProgress(0, 100 * MIB)), 1)
    pause = events.Ordered(HOME, Orders(BOOT, 0, 1, pause=(ONE,)))
    assert agent.handle(pause, 1) == [PauseTransfer(ONE, True)]
    assert agent.handle(events.Disconnected(HOME), 2) == [PauseTransfer(ONE, False)]


def test_after_one_touch_a_saved_guest_is_killed_at_the_save_limit_and_its_checkpoint_kept():
    agent = hosting(ONE, rules=replace(RULES, idle_after_s=120, save_limit_s=20, grace_s=600))
    touch(agent, 1)
    wake(agent)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {})), 3)
    assert wake(agent) == (21, [Kill(ONE, AttemptEnd(EndReason.OWNER))])
    agent.handle(events.Ended(ONE, AttemptEnd(EndReason.OWNER)), 21)
    agent.handle(events.Tick(), DAY)
    assert agent.attempts[ONE].snapshot.number == 1 and agent.attempts[ONE].report().is_only_on_disk


def saved_and_killed(**spec):
    agent = hosting(ONE, **spec)
    touch(agent, 1)
    wake(agent)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}, has_memory=True)), 2.1)
    assert touch(agent, 3) == [Kill(ONE, AttemptEnd(EndReason.OWNER))]
    agent.handle(events.Ended(ONE, AttemptEnd(EndReason.OWNER)), 3)
    return agent, agent.attempts[ONE].snapshot


def test_a_saved_job_that_is_cancelled_sends_only_its_files_and_waits_for_no_turn():
    agent, checkpoint = saved_and_killed()
    agent.handle(events.Transferring(ONE, TransferProgress(0, 4000 * MIB)), 4)
    agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, pause=(ONE,))), 4)
    cancel = events.Ordered(HOME, Orders(BOOT, 0, 1, pause=(ONE,), cancel=(ONE,)))
    upload = Upload(ONE, checkpoint, is_result=False, waits_for_room=True, without_memory=True)
    assert agent.handle(cancel, 5)[1:] == [upload, PauseTransfer(ONE, False)]
    assert agent.handle(cancel, 6) == []
    files = replace(checkpoint, has_memory=False)
    agent.handle(events.Uploaded(ONE, 1, instead=files), 7)
    report = agent.attempts[ONE].report()
    assert (report.checkpoint, report.ending.by) == (files, EndReason.CANCEL)


@pytest.mark.parametrize("lacks_room", [True, False])
def test_a_killed_guests_checkpoint_is_kept_if_it_is_refused_only_for_lack_of_room(lacks_room):
    agent, checkpoint = saved_and_killed()
    decided = agent.handle(events.UploadFailed(ONE, 1, "it was refused", lacks_room), 4)
    assert decided == [Upload(ONE, checkpoint, is_result=False, waits_for_room=True)] * lacks_room
    assert (agent.attempts[ONE].report().ending is None) == lacks_room


NO_ROOM = events.UploadFailed(ONE, 1, "its disk is full", lacks_room=True)


def refused_beside_the_owner(**rules):
    agent = hosting(ONE, rules=replace(RULES, save_limit_s=20, grace_s=600, **rules))
    touch(agent, 1)
    wake(agent)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}, has_memory=True)), 3)
    assert agent.handle(NO_ROOM, 4) == []
    return agent


def refused_when_asked_to_leave(**orders):
    agent = hosting(ONE)
    agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, **orders)), 1)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}, has_memory=True)), 2)
    return agent, agent.handle(NO_ROOM, 3)


def waits_for_room_once_killed(agent, reason, now):
    upload = Upload(ONE, agent.attempts[ONE].snapshot, is_result=False, waits_for_room=True)
    return upload in agent.handle(events.Ended(ONE, AttemptEnd(reason)), now)


@pytest.mark.parametrize(("worked_s", "waits_s"), [(1, 600), (3000, 3000)])
def test_a_checkpoint_waits_for_room_as_long_as_its_work_took_and_at_least_the_grace(worked_s, waits_s):
    agent = hosting(ONE, rules=replace(RULES, save_after_s=0, grace_s=600), checkpoint_every_s=0)
    for now in range(worked_s):
        agent.handle(events.Sampled(), now)
    touch(agent, worked_s)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}, has_memory=True)), worked_s)
    assert touch(agent, worked_s + 1) == [Kill(ONE, AttemptEnd(EndReason.OWNER))]
    agent.handle(events.Ended(ONE, AttemptEnd(EndReason.OWNER)), worked_s + 1)
    agent.handle(events.WaitsForRoom(ONE, "its checkpoint waits here"), worked_s + 1)
    over_at = worked_s + 1 + waits_s
    assert agent.handle(events.Tick(), over_at - 1) == [] and agent.next_deadline() <= over_at
    last_try = Upload(ONE, agent.attempts[ONE].snapshot, is_result=False, waits_for_room=False)
    assert agent.handle(events.Tick(), over_at) == [last_try]
    assert agent.handle(NO_ROOM, over_at) == []
    report = agent.attempts[ONE].report()
    assert (report.ending.by, report.checkpoint, report.saved_and_frozen) == (EndReason.OWNER, None, False)


def test_a_result_waits_for_room_without_end():
    agent = hosting(ONE)
    ending = AttemptEnd(EndReason.EXIT, exit_code=0, result=Snapshot(1, NOTHING, {}))
    agent.handle(events.Ended(ONE, ending), 1)
    agent.handle(events.WaitsForRoom(ONE, "its result waits here"), 1)
    assert agent.handle(events.Tick(), DAY) == []


def test_a_service_does_not_stay_down_until_its_checkpoint_finds_room():
    agent, _ = saved_and_killed(kind=Service())
    assert agent.handle(NO_ROOM, 4) == []
    assert agent.attempts[ONE].report().ending.by is EndReason.OWNER


def test_a_frozen_guest_whose_checkpoint_finds_no_room_leaves_memory_and_loses_no_work():
    agent = refused_beside_the_owner(idle_after_s=120)
    assert wake(agent) == (21, [Kill(ONE, AttemptEnd(EndReason.OWNER))])
    assert waits_for_room_once_killed(agent, EndReason.OWNER, 21)


def test_a_frozen_guest_whose_checkpoint_finds_no_room_runs_on_if_the_owner_leaves():
    agent = refused_beside_the_owner(idle_after_s=10)
    assert wake(agent) == (11, [Thaw(ONE), Proceed(ONE)])
    assert agent.attempts[ONE].report().why_unsaved == "its disk is full"
    assert agent.attempts[ONE].snapshot is None


def test_a_drained_guest_whose_checkpoint_finds_no_room_loses_no_work():
    agent, decided = refused_when_asked_to_leave(draining=True)
    assert decided == [Kill(ONE, AttemptEnd(EndReason.DRAIN))]
    assert waits_for_room_once_killed(agent, EndReason.DRAIN, 3)


def test_a_guest_that_was_only_asked_to_move_runs_on_if_its_checkpoint_finds_no_room():
    assert refused_when_asked_to_leave(move=((ONE, MigrationMode.DISK),))[1] == [Proceed(ONE)]


def test_a_guest_runs_on_if_its_checkpoint_finds_no_room_and_only_an_upgrade_waits():
    agent = hosting(ONE)
    agent.handle(events.Upgrading(True), 1)
    assert agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1)), 1) == [AskToSave(ONE)]
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}, has_memory=True)), 2)
    assert agent.handle(NO_ROOM, 3) == [Proceed(ONE)]
    assert agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1)), 4) == []
    assert agent.attempts[ONE].leave_reason is None


def test_a_drained_guest_whose_round_of_precopy_finds_no_room_is_saved_to_its_own_disk():
    agent = hosting(ONE, migrate=MigrationMode.PRECOPY)
    for _ in range(2):
        agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, draining=True, copied=((ONE, 0),))), 1)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}, has_memory=True), runs_on=True), 2)
    assert agent.handle(NO_ROOM, 3) == [AskToSave(ONE, runs_on=False)]
    agent.handle(events.Saved(ONE, Snapshot(2, NOTHING, {}, has_memory=True)), 4)
    assert agent.handle(replace(NO_ROOM, number=2), 5) == [Kill(ONE, AttemptEnd(EndReason.DRAIN))]
    assert waits_for_room_once_killed(agent, EndReason.DRAIN, 5)


def test_a_frozen_guest_whose_periodic_checkpoint_finds_no_room_still_has_its_turn_to_be_saved():
    agent = hosting(ONE)
    agent.handle(events.Saved(ONE, Snapshot(1, NOTHING, {}, has_memory=True), runs_on=True), 1)
    touch(agent, 1)
    agent.handle(NO_ROOM, 1)
    assert AskToSave(ONE) in wake(agent)[1]


def test_an_owner_is_expected_only_by_the_record_and_only_within_the_hour():
    assert lived(office, 15 * DAY + 8 * HOUR + 600).owner_expected_at == 15 * DAY + 9 * HOUR
    for forecaster in (lived(office, 15 * DAY + 7 * HOUR), lived(office, 8 * HOUR + 600), lived(office, 0)):
        assert forecaster.owner_expected_at == float("inf")


def checkpoint_times(new_mib, **spec):
    """Returns when a job of 1000 MiB is saved, with its owner expected at 1600."""
    agent = hosting(ONE, rules=replace(RULES, sample_every_s=10), **spec)
    agent.forecaster.owner_expected_at = 1600
    times = []
    for now in range(10, 1700, 10):
        if AskToSave(ONE, runs_on=True) in agent.handle(events.Sampled(), now):
            times.append(now)
            saved(agent, len(times), now, new_mib)
    return times


def test_checkpoints_come_ever_closer_before_the_owner():
    assert checkpoint_times(1, checkpoint_every_s=DAY) == [800, 1200, 1400, 1500, 1560, 1620, 1680]


def test_none_is_taken_beforehand_if_the_user_wants_none_or_the_job_changes_too_fast():
    assert checkpoint_times(1, checkpoint_every_s=0) == []
    assert checkpoint_times(1000, checkpoint_every_s=DAY) == [800, 1200, 1400, 1500, 1560]


def test_an_attempt_that_is_sent_ahead_takes_no_room_and_withdraws_if_its_room_is_taken():
    agent = hosting()
    ahead = Assignment(ONE, JobSpec(("job",), NOTHING, cpus=2), "ada", prepared=True, is_ahead=True)
    agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, start=(ahead,))), 0)
    assert offer(agent, TWO, 1)
    arrival = Orders(BOOT, 0, 1, start=(replace(ahead, is_ahead=False),))
    assert agent.handle(events.Ordered(HOME, arrival), 2) == [Kill(ONE, AttemptEnd(EndReason.WITHDRAWN))]


def scenario(room=SMALL, preparation=Preparation.UNPREPARED, **hardware):
    return ClassScenario(room, Hardware(**hardware), configurations.parse("default", 1), preparation, 0)


def check_promises(outcome, moved):
    assert (outcome.moved, outcome.lost_work_s) == (moved, 0), outcome
    assert 0 < outcome.longest_in_memory_s <= SAVE_LIMIT_S and outcome.slowest_message_s < 1.5, outcome


@pytest.mark.full
def test_forty_owners_return_within_a_minute():
    unordered, unprepared, learned = (scenario(Classroom(), each).run() for each in Preparation)
    for outcome in (unprepared, learned):
        assert outcome.jobs == 40
        check_promises(outcome, moved=40)
    assert learned.median_move_s < unprepared.median_move_s / 5
    assert unprepared.median_move_s < 0.6 * unordered.median_move_s
    assert unprepared.longest_move_s < 1.1 * unordered.longest_move_s


@pytest.mark.full
def test_jobs_with_somewhere_to_go_leave_first():
    busy = scenario(Classroom(desktops=20, spare=2), change_bytes_per_s=64 * MIB)
    outcome = busy.run()
    check_promises(outcome, moved=2)
    assert outcome.longest_move_s < 5 * (4 << 30) / GIGABIT  # All twenty take twenty times as long as one.


@pytest.mark.full
@pytest.mark.parametrize("preparation", [Preparation.UNPREPARED, Preparation.LEARNED])
def test_several_guests_on_each_desktop_are_saved_while_the_network_is_cut(preparation):
    cut = scenario(Classroom(desktops=4, guests=4, spare=4), preparation, memory_bytes=1 << 30)
    sides = cut.world.network.sides
    cut.world.clock.at(CLASS_AT - 1, lambda: sides.update({cut.site.name: 1}))
    cut.world.clock.at(CLASS_AT + 300, sides.clear)
    outcome = cut.run()
    check_promises(outcome, moved=16)
    assert outcome.median_move_s > 240


@pytest.mark.full
@pytest.mark.parametrize("fault", ["is cut off", "reboots", "loses its coordinator"])
def test_the_queue_goes_on_if_the_uploader_whose_turn_it_is(fault):
    troubled = scenario(change_bytes_per_s=64 * MIB)
    world, site = troubled.world, troubled.site
    world.clock.run(CLASS_AT + 75 - world.clock.now)
    uploads = site.core.state.uploads
    assert uploads.is_congested
    uploader = world.desktops[next(flow.machine for flow in uploads.flows.values() if not flow.is_paused)]
    if fault == "is cut off":
        world.network.sides[uploader.name] = 1
    elif fault == "reboots":
        uploader.reboot()
    else:
        site.crash()
        for desktop in world.desktops.values():
            desktop.notice_silence(site.site.id)  # A process that dies closes its connections.
        world.clock.after(20, site.start)
    world.clock.run(300)
    assert len(troubled.moves_s()) == (3 if fault == "is cut off" else 4)
    world.network.sides.clear()
    world.clock.run(300)
    assert len(troubled.moves_s()) == 4 and troubled.lost_work_s() == 0


@pytest.mark.full
def test_slow_desktops_upload_together_until_they_fill_the_link():
    room = Classroom(desktops=8, spare=8)
    slow = scenario(
        room, desktop_link_bytes_per_s=GIGABIT / 10, memory_bytes=1 << 30, change_bytes_per_s=64 * MIB
    ).run()
    check_promises(slow, moved=8)
    assert slow.longest_move_s < 4 * (1 << 30) / (GIGABIT / 10)  # One at a time, it would be nine times.


@pytest.mark.full
def test_a_job_whose_owner_leaves_before_its_upload_is_done_resumes_in_place():
    brief = scenario(
        Classroom(desktops=3, spare=0, class_s=30), link_bytes_per_s=GIGABIT / 8, change_bytes_per_s=64 * MIB
    )
    world = brief.world
    world.clock.run(CLASS_AT + 1200 - world.clock.now)
    tasks = [brief.site.core.state.tasks[name][0] for name in world.checker.jobs]
    assert [[each.machine for each in task.attempts] for task in tasks] == [
        [task.attempts[0].machine] * 2 for task in tasks
    ]
    assert brief.lost_work_s() == 0 and brief.site.link_out.carried_bytes == 0


@pytest.mark.full
def test_machines_that_hold_checkpoints_beforehand_take_other_jobs_at_once():
    learned = scenario(preparation=Preparation.LEARNED)
    world, state = learned.world, learned.site.core.state
    world.clock.run(CLASS_AT - 600 - world.clock.now)
    assert sum(len(session.prepared) for session in state.sessions.values()) == 4
    others = [world.submit(learned.site, job(DAY, can_be_saved=True)) for _ in range(4)]
    world.clock.run(5)
    assert all(state.tasks[name][0].live.started for name in others)
    assert not any(session.prepared for session in state.sessions.values())


@pytest.mark.full
def test_the_promises_hold_under_faults_with_a_slow_link_and_owners_always_expected(monkeypatch):
    monkeypatch.setattr(IdleForecaster, "_first_likely_return", lambda _, local_s: local_s)
    monkeypatch.setattr(sending_ahead, "_RISK_MAX", 1)
    monkeypatch.setattr(checkpoint_cost, "_INTERVAL_S_MIN", 2)
    hardware = Hardware(link_bytes_per_s=10 * MIB, memory_bytes=32 * MIB, change_bytes_per_s=MIB // 4)
    seen = set()
    real_handle = Agent.handle

    def handle(agent, event, now):
        decided = real_handle(agent, event, now)
        seen.update(type(each) for each in decided)
        seen.update("ahead" for each in agent.attempts.values() if each.assignment.is_ahead)
        return decided

    monkeypatch.setattr(Agent, "handle", handle)
    for seed in range(10, 25):
        FaultScenario(seed, hardware=hardware).run()
    assert {PauseTransfer, "ahead"} <= seen


def simulate(*words):
    return subprocess.run([BIN / "harvester", "simulate", *words], capture_output=True, text=True)


@pytest.mark.full
def test_the_command_takes_sizes_and_speeds():
    room = ("--class", "--machines", "classroom=1,server=1", "--job-memory", "1G", "--job-changes", "64M")
    for link, wire_s in (("1Gbit", 9.2), ("10M", 102.4)):
        runs = json.loads(simulate(*room, "--link", link, "--json").stdout)["runs"]
        assert [run["preparation"] for run in runs] == list(Preparation)
        assert wire_s < runs[1]["median_move_s"] < 2 * wire_s + SAVE_LIMIT_S
    for words, complaint in (
        (("--link", "fast"), "is not a rate"),
        (("--disk", "0"), "too slow"),
        (("--class", "--machines", "office=3"), "classroom=40,server=40"),
        (("--class", "--load", "0.5"), "--class does not go with --load"),
        (("--faults", "1", "--load", "0.5"), "--faults does not go with --load"),
        (("--trace", __file__, "--sites", "2"), "--trace does not go with --sites"),
        (("--unsavable", "1.5"), "is not a share from 0 to 1"),
        (("--guests", "2"), "need --class"),
    ):
        assert complaint in simulate(*words).stderr
