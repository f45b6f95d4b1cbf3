"""Moves by pre-copy, and faults at each of their steps. A relay's dam holds a move at the step."""

import itertools
import random
import signal
import zlib
from pathlib import Path

import psutil
import pytest

from harness import programs
from harness.lab import with_own_disk
from harness.waiting import until
from harvester.model import home_id
from harvester.protocol import messages
from harvester_agent.runner import workspace

MIB = 1 << 20
LOOP = """
def go_on(job):
    control, here = map(os.environ.get, ("HARVESTER_CONTROL", "HARVESTER_MACHINE"))  # With no move between.
    if os.environ["WAY"] == "process":  # It keeps the variables that it began with.
        here = machine()
    if shared := os.environ.get("SHARED"):
        with open(shared + "/turns", "a") as turns:
            print(control, here, file=turns)
        if os.path.exists(shared + "/fork"):
            os.rename(shared + "/fork", shared + "/forked")
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    assert {job.churn[at] for at in range(0, len(job.churn), 1 << 20)} == {job.turns % 256}
    job.turns += 1
    for at in range(0, len(job.churn), 4096):
        job.churn[at : at + 8] = job.turns.to_bytes(8, "little")
    time.sleep(0.005)
    return here == "first" and not (shared and os.path.exists(shared + "/go"))

import os, random, sys, threading, time, types, zlib
from gate import machine
churn = bytearray(random.Random(1).randbytes(int(os.environ.get("CHURN", 2)) << 20))
churn[:: 1 << 20] = bytes(len(churn) >> 20)
ballast = random.Random(2).randbytes(int(os.environ.get("BALLAST", 8)) << 20)
fresh = dict(turns=0, churn=churn, ballast=ballast)
print("starting")
"""
ENDING = """
print(zlib.crc32(job.ballast), file=open("result", "w"))
if os.environ["WAY"] == "process" and "SHARED" in os.environ:
    print(open("/proc/self/coredump_filter").read(), end="", file=open(os.environ["SHARED"] + "/mark", "w"))
print("finished")
"""
UNCHANGED = f"{LOOP}job = types.SimpleNamespace(**fresh)\nwhile go_on(job):\n    pass{ENDING}"
SCRIPTS = {
    "process": UNCHANGED,
    "frames": UNCHANGED,
    "state": f"{LOOP}import harvester\njob = harvester.state(**fresh)\nwhile go_on(job):\n"
    f"    harvester.safepoint(){ENDING}",
}
STEPS = ("preparing", "sending a round", "fetching a round", "sending the last difference", "handing over")
FAULTS = ("source dies", "destination dies", "coordinator dies", "owner returns there", "cancel")


def process_and(*others):
    """Runs a test with the process method, and under `--full` with other methods too."""
    in_full = (pytest.param(way, marks=pytest.mark.full) for way in others)
    return pytest.mark.parametrize("way", ["process", *in_full])


class Move:
    """A job on `first`, and an empty `second`."""

    def __init__(self, lab, way, *flags, ballast=8, agent_flags=(), second_program=None, is_watched=True):
        self.lab, self._ballast, self.shared = lab, ballast, lab.shared_folder()
        programs.install(lab, SCRIPTS[way], input=random.Random(3).randbytes(MIB))
        watching = ("--share", f"{self.shared}:rw") * is_watched
        self._flags = ("--dedicated", "--save-after", "0", *watching, *agent_flags)
        self.relays = {}
        self.first = self._start("first")
        flags += (*programs.flags_for(way), "--env", f"WAY={way}", "--env", f"BALLAST={ballast}")
        self.job = lab.admin.submit(*("--env", f"SHARED={self.shared}") * is_watched, *flags, "job.py")
        lab.await_output(self.job, "starting")
        self.second = self._start("second", **{"program": second_program} if second_program else {})

    def _start(self, name, **options):
        self.relays[name] = (agent := self.lab.enrol(name, "agent")).behind_relay()
        return self.lab.run_agent(agent, *self._flags, **options)

    def begin(self, *flags):
        self.lab.admin.do("migrate", self.job, *flags or ("--migrate", "precopy"))

    def hold_at(self, step):
        """Begins the move, and returns the relay whose dam holds it at this step.

        The two machines take turns to send and to fetch. Each dam is closed before the other one opens.
        """
        source, destination = self.relays["first"], self.relays["second"]
        two_rounds = [(source, 4 * MIB), (destination, 5 * MIB), (source, 0), (destination, 0)]
        dams = {
            "preparing": [(destination, 0)],
            "sending a round": two_rounds[:1],
            "fetching a round": two_rounds[:2],
            "sending the last difference": [*two_rounds, (source, 0)],
            "handing over": [*two_rounds, (source, 0), (destination, 0)],
        }[step]
        go_on = self.begin
        for relay, size in dams:
            relay.dam(size, upward=relay is source)
            go_on()
            until(lambda relay=relay: relay.is_dammed_up, step)
            go_on = relay.open_dam
        if step == "handing over":
            until(lambda: self.lab.route(self.job) == [("first", "migrate")])
        return relay

    def waiting_process(self):
        """Returns the one Python process in the destination's sandbox."""
        below = psutil.Process(self.second.daemon.process.pid).children(recursive=True)
        (sandbox, *_) = (each for each in below if each.name() == "bwrap")
        (waiting,) = (each for each in sandbox.children(recursive=True) if "python" in each.name())
        return waiting

    def limit_clock_jump(self, seconds):
        """Sets how long the job may stand still before the destination replaces its waiting processes.

        That is usually 3 s, which a test that holds up the hand-over on a busy machine would exceed.
        """
        (copy,) = self.second.folder.path.glob("agent/**/harvester_checkpoint/process/preloading.py")
        with copy.open("a") as source:
            source.write(f"_CLOCK_JUMP_NS_MAX = {seconds} * 10**9\n")

    def mark_waiting_process(self):
        """No resume sets this filter, so the job has it at its end only if it has gone on in this process."""
        Path(f"/proc/{self.waiting_process().pid}/coredump_filter").write_text("1")

    def has_ended_in_marked_process(self):
        return (self.shared / "mark").read_text() == "00000001\n"

    def await_news(self, text):
        ask = messages.AskWhy(self.job)
        until(lambda: text in "\n".join(self.lab.admin.ask(ask, messages.Why).why.history), text)

    def let_it_end(self):
        (self.shared / "go").touch()

    def check_result(self):
        code, output, files = programs.outcome(self.lab, self.job)
        checksum = zlib.crc32(random.Random(2).randbytes(self._ballast * MIB))
        assert (code, output, int(files["result"])) == (0, "starting\nfinished\n", checksum)
        if (turns := self.shared / "turns").exists():
            stays = [machine for machine, _ in itertools.groupby(turns.read_text().splitlines())]
            assert len(stays) <= len(self.lab.route(self.job)), "two attempts ran side by side"

    def check_nothing_leaks(self):
        lab, admin = self.lab, self.lab.admin
        home = home_id(admin.folder.membership().coordinator_key)
        until(lambda: not [*lab.root.glob("homes/*/agent/runs/*"), *lab.guests()], "the agents to clear up")
        assert not [*workspace.ROOT.glob(f"harvester-{home}-*")]
        admin.ask(messages.Forget(self.job), messages.Done)
        (empty := lab.root / "empty").mkdir()
        for tries in itertools.count():  # Each needs a whole machine, and each `forget` brings a sweep.
            admin.remote_run("--on", ("first", "second")[tries % 2], "true", cwd=empty).finish()
            admin.ask(messages.Forget("last"), messages.Done)
            if tries and len([*self.chunks_at_home()]) <= 2:  # Those jobs' own empty lists of files.
                return
            assert tries < 20, "the coordinator keeps chunks"

    def chunks_at_home(self):
        return (self.lab.admin.folder.path / "coordinator/chunks").glob("*/[!.]*")


@process_and("frames", "state")
def test_a_job_runs_on_through_its_rounds_and_is_handed_to_a_waiting_process(lab, way):
    move = Move(lab, way, is_watched=way != "state")
    move.limit_clock_jump(600)
    relay = move.hold_at("sending the last difference")
    waiting = move.waiting_process()
    assert lab.job(move.job).checkpoint_method == way
    assert lab.route(move.job) == [("first", None)] and lab.admin.do("logs", move.job) == "starting\n"
    ending = lab.admin.harvester("logs", "-f", move.job)
    loader = waiting.parent() if way == "process" else waiting
    move.mark_waiting_process()
    loader.suspend()  # If it were not the one to go on, the job would end without it.
    relay.open_dam()
    until(lambda: lab.route(move.job) == [("first", "migrate"), ("second", None)])
    assert lab.admin.json("show", move.job)["moves"][0]["downtime_s"] is None
    loader.resume()

    move.check_result()
    if way == "process":
        assert move.has_ended_in_marked_process()
    assert ending.finish().out == "starting\nfinished\n"
    (seen,) = lab.admin.json("show", move.job)["moves"]
    assert (seen["source"], seen["destination"], seen["way"], seen["rounds"]) == (
        "first",
        "second",
        "precopy",
        2,
    )
    # The first round is 10 MiB, and each later one 2. A process also brings Python and its libraries.
    assert 14 * MIB <= seen["bytes"] < (45 if way == "process" else 15) * MIB and seen["downtime_s"] > 0
    assert "first  second  precopy  2" in lab.admin.do("show", move.job)
    move.check_nothing_leaks()


@pytest.mark.full
def test_a_waiting_process_is_replaced_if_the_job_would_see_its_clocks_jump(lab):
    move = Move(lab, "process")
    move.limit_clock_jump(0)
    relay = move.hold_at("sending the last difference")
    move.mark_waiting_process()
    relay.open_dam()
    move.check_result()
    assert not move.has_ended_in_marked_process()
    assert lab.route(move.job) == [("first", "migrate"), ("second", "exit")]


@pytest.mark.full
def test_the_top_of_a_script_that_can_reach_out_does_not_run_beside_the_job(lab):
    move = Move(lab, "state")
    relay = move.hold_at("sending the last difference")
    assert not move.second.guests()
    relay.open_dam()
    move.check_result()


@pytest.mark.full
def test_agents_that_share_a_host_and_have_no_namespaces_leave_each_others_folder_alone(lab):
    move = Move(lab, "frames", agent_flags=("--isolation", "landlock"))
    move.begin()
    move.check_result()
    assert lab.route(move.job) == [("first", "migrate"), ("second", "exit")]
    assert lab.job(move.job).moves[0].way == "precopy"
    move.check_nothing_leaks()


def _faults_at_steps():
    """Each fault and each step is met once in every run, by the process method.

    With `--full` every pair is met by that method, and by one of the others.
    """
    for (row, fault), (column, step) in itertools.product(enumerate(FAULTS), enumerate(STEPS)):
        marks = () if (row + 3) % len(STEPS) == column else pytest.mark.full
        yield pytest.param(fault, step, "process", marks=marks)
        yield pytest.param(fault, step, ("frames", "state")[(row + column) % 2], marks=pytest.mark.full)


@pytest.mark.full
@pytest.mark.parametrize(("fault", "step", "way"), [*_faults_at_steps()])
def test_a_fault_at_any_step_changes_no_result_and_leaks_nothing(lab, fault, step, way):
    move = Move(lab, way)
    relay = move.hold_at(step)
    victim = {"source dies": move.first, "destination dies": move.second, "coordinator dies": lab.admin}
    if fault in victim:
        victim[fault].daemon.stop(signal.SIGKILL)
        until(lambda: not victim[fault].guests())
        victim[fault].start_daemon()
        lab.await_coordinator()
    elif fault == "cancel":
        lab.admin.ask(messages.Cancel(move.job), messages.Done)
    else:
        move.second.do("pause")
    if fault in ("destination dies", "owner returns there") and step != "handing over":
        move.await_news("called off")
        move.let_it_end()
    relay.open_dam()
    if fault == "owner returns there":
        move.let_it_end()
        lab.await_job(move.job, "done")
        move.second.do("resume")

    if fault == "cancel":
        lab.await_job(move.job, "cancelled")
        assert "second" not in (move.shared / "turns").read_text()
    else:
        if fault == "destination dies":
            move.let_it_end()
        move.check_result()
        route = lab.route(move.job)
        if fault == "source dies":
            assert route == [("first", "migrate" if step == "handing over" else "lost"), ("second", "exit")]
        elif fault == "coordinator dies":
            assert route == [("first", "migrate"), ("second", "exit")]
        elif step != "handing over":
            assert route == [("first", "exit")]
    move.check_nothing_leaks()


@pytest.mark.full
@pytest.mark.parametrize("way", ["process", "state"])
def test_a_chunk_that_is_damaged_on_its_way_is_sent_again(lab, way):
    move = Move(lab, way)
    relay = move.hold_at("preparing")
    lab.await_checkpoints(move.job)
    ballast = random.Random(2).randbytes(8 * MIB)
    whole = (each for each in move.chunks_at_home() if each.stat().st_size == MIB)
    chunk = next(each for each in whole if each.read_bytes() in ballast)
    chunk.write_bytes(bytes(MIB))
    relay.open_dam()
    move.check_result()
    move.await_news("is damaged), so it moves by disk")
    assert lab.route(move.job) == [("first", "migrate"), ("second", "exit")]
    assert lab.job(move.job).moves[0].way == "disk"
    move.check_nothing_leaks()


@pytest.mark.full
@process_and("frames")
def test_a_destination_whose_disk_fills_calls_the_move_off(lab, way):
    move = Move(
        lab,
        way,
        agent_flags=("--reserve-disk", "1K"),
        second_program=with_own_disk(workspace.ROOT, "6m"),
    )
    move.begin()
    move.await_news("called off: [Errno 28] No space left")
    move.let_it_end()
    move.check_result()
    assert lab.route(move.job) == [("first", "exit")]
    move.check_nothing_leaks()


@pytest.mark.parametrize("way", SCRIPTS)
@pytest.mark.full
def test_a_job_that_rewrites_all_its_memory_falls_back_to_disk(lab, way):
    move = Move(lab, way, "--env", f"CHURN={40 if way == 'process' else 12}", ballast=0)
    move.begin()
    move.check_result()
    (seen,) = lab.job(move.job).moves
    assert (seen.way, seen.rounds) == ("disk", 3)


@pytest.mark.full
@pytest.mark.parametrize(("ballast", "way"), [(1, "disk"), (64, "precopy")])
@pytest.mark.parametrize("method", ["process", "frames"])
def test_a_drain_chooses_by_size(lab, method, ballast, way):
    move = Move(lab, method, "--checkpoint-every", "1s", ballast=ballast)
    # Until a few more are made, the making of the ballast may look like fast change.
    lab.await_checkpoints(move.job, lab.job(move.job).attempts[0].checkpoints + 3)
    lab.admin.do("drain", "first")
    move.check_result()
    assert lab.route(move.job) == [("first", "drain"), ("second", "exit")]
    assert lab.job(move.job).moves[0].way == way


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "moved_by", "rounds"),
    [
        (("--save-limit", "10m"), "precopy", 2),
        pytest.param(("--precopy-rate", "0"), "disk", 0, marks=pytest.mark.full),
        pytest.param(("--precopy-rate", "1K", "--save-limit", "10s"), "disk", 1, marks=pytest.mark.full),
    ],
    ids=["lingering", "forbidden", "too slow"],
)
@process_and("state")
def test_with_its_owner_back_a_job_lingers_only_as_far_as_it_may(lab, way, flags, moved_by, rounds):
    move = Move(lab, way, "--migrate", "precopy", agent_flags=flags)
    move.first.do("pause")
    move.check_result()
    assert lab.route(move.job) == [("first", "owner"), ("second", "exit")]
    (seen,) = lab.job(move.job).moves
    assert (seen.way, seen.rounds) == (moved_by, rounds)


@pytest.mark.full
@pytest.mark.parametrize("way", ["process", "frames"])
def test_with_nowhere_to_go_a_job_is_saved_to_disk(lab, way):
    move = Move(lab, way, "--migrate", "precopy")
    lab.admin.do("drain", "second")
    move.first.do("pause")
    lab.await_job(move.job, "queued")
    lab.admin.do("drain", "second", "--undo")
    move.check_result()
    assert [(each.way, each.rounds) for each in lab.job(move.job).moves] == [("disk", 0)]


def test_a_program_that_saves_itself_is_refused_pre_copy(pool):
    refused = pool.admin.remote_run("--checkpoint", "files", "--migrate", "precopy", "true")
    assert "--checkpoint files cannot" in refused.finish(125).err
    job = pool.admin.submit("--checkpoint", "files", "sh", "-c", "echo up; sleep 600")
    pool.await_output(job, "up")
    assert "only by disk" in pool.admin.harvester("migrate", job, "--migrate", "precopy").refusal()


@pytest.mark.full
def test_processes_that_were_made_early_are_replaced_if_the_job_has_others_by_the_hand_over(lab):
    move = Move(lab, "process")
    relay = move.hold_at("fetching a round")
    (move.shared / "fork").touch()
    until(lambda: (move.shared / "forked").exists(), "the job to start a thread")
    relay.open_dam()
    until(lambda: len(lab.route(move.job)) == 2, "the hand-over")
    move.check_result()
    assert lab.route(move.job) == [("first", "migrate"), ("second", "exit")]


def _hold_half_way_by_disk(lab, way, *, by_owner=False):
    """Returns a move by disk whose source is held up, once its destination has fetched some of the job.

    The job keeps rewriting 80 MiB. Under the process method it has an earlier checkpoint, which the
    destination fetches first. The size of that is returned too.
    """
    move = Move(lab, way, "--migrate", "disk", "--checkpoint-every", "0", "--env", "CHURN=80", ballast=1)
    source = move.relays["first"]
    destination = move.relays["second"]
    earlier_bytes = 0
    if way == "process":
        lab.await_checkpoints(move.job)
        earlier_bytes = 80 * MIB
    source.dam(56 * MIB, upward=True)
    if by_owner:
        move.first.do("pause")
    else:
        move.begin("--migrate", "disk")
    until(lambda: source.is_dammed_up, "the source to send")
    until(lambda: destination.bytes_down > earlier_bytes + 24 * MIB, "the destination to fetch")
    assert lab.route(move.job) == [("first", None)] and not move.second.guests()
    return move, earlier_bytes


@pytest.mark.full
@pytest.mark.parametrize(("way", "cause"), [("process", "migrate"), ("state", "owner")])
def test_in_a_move_by_disk_the_destination_fetches_each_chunk_once_while_the_source_sends(lab, way, cause):
    move, earlier_bytes = _hold_half_way_by_disk(lab, way, by_owner=cause == "owner")
    move.relays["first"].open_dam()
    move.check_result()
    assert lab.route(move.job) == [("first", cause), ("second", "exit")]
    move.first.do("resume")
    (seen,) = lab.job(move.job).moves
    assert (seen.way, seen.rounds) == ("disk", 0) and seen.bytes > 80 * MIB
    assert move.relays["second"].bytes_down < earlier_bytes + 100 * MIB
    move.check_nothing_leaks()


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "way"),
    [("source dies", "process"), ("destination dies", "state"), ("coordinator dies", "state")],
)
def test_a_fault_half_way_through_a_move_by_disk_changes_no_result_and_leaks_nothing(lab, fault, way):
    move, _ = _hold_half_way_by_disk(lab, way)
    victim = {"source dies": move.first, "destination dies": move.second, "coordinator dies": lab.admin}[
        fault
    ]
    victim.daemon.stop(signal.SIGKILL)
    until(lambda: not victim.guests())
    victim.start_daemon()
    lab.await_coordinator()
    if fault == "destination dies":
        move.await_news("called off")
    move.relays["first"].open_dam()
    if fault != "coordinator dies":
        move.let_it_end()
    move.check_result()
    routes = {
        "source dies": [("first", "lost"), ("second", "exit")],
        "destination dies": [("first", "exit")],
        "coordinator dies": [("first", "migrate"), ("second", "exit")],
    }
    assert lab.route(move.job) == routes[fault]
    move.check_nothing_leaks()


@pytest.mark.full
def test_a_save_ends_though_its_upload_is_held_up_and_a_chunk_damaged_meanwhile_is_found(lab):
    move, _ = _hold_half_way_by_disk(lab, "state")
    runs = move.first.folder.path / "agent/runs"

    def whole_chunks():
        chunks = [each for each in runs.glob("*/chunks/[!.]*") if each.stat().st_size == MIB]
        return len(chunks) >= 80 and chunks

    max(until(whole_chunks), key=lambda each: each.stat().st_mtime_ns).write_bytes(bytes(MIB))
    move.relays["first"].open_dam()
    move.await_news("is damaged")
    move.let_it_end()
    move.check_result()
    assert lab.route(move.job) == [("first", "exit")]
