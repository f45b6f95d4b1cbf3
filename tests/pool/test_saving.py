"""Each checkpoint method, and what happens when saving or loading fails."""

import shutil
import signal
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from harness import programs
from harness.lab import with_own_disk
from harness.waiting import until

PROCESS_AND_STATE = ["process", pytest.param("state", marks=pytest.mark.full)]


def move(lab, job, to):
    started = len(lab.route(job))
    lab.admin.do("migrate", job, "--to", to, "--migrate", "disk")
    until(lambda: len(lab.route(job)) > started, f"the move to {to}")


def run_over(lab, script, *stops):
    """Moves a job along some machines, each time once it has printed `at STAGE`."""
    for name in stops:
        lab.server(name)
        if name == stops[0]:
            programs.install(lab, script)
            job = lab.admin.submit(
                *programs.BY_FRAMES_OR_STATE, "--env", f"HOLD_ON={','.join(stops[:-1])}", "job.py"
            )
    for stage, (source, destination) in enumerate(pairwise(stops)):
        if stage:
            lab.open_gate(lab.agents[source])
        lab.await_output(job, f"at {stage}")
        move(lab, job, destination)
    result = programs.outcome(lab, job)
    assert lab.route(job) == [*((name, "migrate") for name in stops[:-1]), (stops[-1], "exit")]
    return result


def staged(top, fields, each_stage, end):
    """A script with three stages, which waits after each."""
    return f"""
import harvester
from gate import gate
{top}
state = harvester.state(stage=0, worked=False, {fields})
while state.stage < 3:
    if not state.worked:
        {each_stage}
        print("at", state.stage)
        state.worked = True
    gate(harvester.safepoint)
    state.stage, state.worked = state.stage + 1, False
{end}
"""


@pytest.mark.full
def test_open_and_closed_files_match_an_undisturbed_run_after_two_moves(lab):
    script = staged(
        top="log = open('top.txt', 'w'); log.write('header\\n')",
        fields="kept=open('kept.csv', 'w', newline=''), shut=None",
        each_stage="state.kept.write(f'{state.stage}\\r\\n'); log.write(f'{state.stage}\\n'); "
        "state.shut = open(f'shut{state.stage}', 'wb'); state.shut.write(b'data'); state.shut.close()",
        end="print(state.shut.closed, state.shut.name); state.kept.close(); log.close()",
    )
    assert run_over(lab, script, "a", "b", "c") == programs.undisturbed(lab, script)
    assert lab.read("top.txt") == "header\n0\n1\n2\n"


@pytest.mark.full
def test_classes_closures_generators_and_what_only_dill_can_save_survive(lab):
    top = """
import dataclasses, enum, random, threading
class Colour(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Point:
    x: float
def counter():
    count = 0
    def bump():
        nonlocal count
        count += 1
        return count
    return bump
random.seed(5)
"""
    script = staged(
        top=top,
        fields="lock=threading.Lock(), points=[], colour=Colour.RED, bump=counter()",
        each_stage="state.points.append(Point(random.random())); state.bump(); state.lock.acquire(False)",
        end="print(state.points, [type(p) is Point for p in state.points], state.colour is Colour.RED, "
        "state.bump(), state.lock.locked())",
    )
    code, output, files = run_over(lab, script, "a", "b", "c")
    assert (code, output, files) == programs.undisturbed(lab, script)
    assert output.endswith("[True, True, True] True 4 True\n")


@pytest.mark.full
def test_a_sibling_packages_objects_survive_three_moves(lab):
    lab.write({"model/__init__.py": "", "model/cell.py": "class Cell:\n    age = 0\n"})
    script = staged(
        top="from model.cell import Cell",
        fields="cell=Cell()",
        each_stage="state.cell.age += 1",
        end="print(state.cell.age, type(state.cell) is Cell)",
    )
    assert run_over(lab, script, "a", "b", "c", "d")[:2] == (0, "at 0\nat 1\nat 2\n3 True\n")


@pytest.mark.full
def test_aliases_input_and_the_order_of_sets_survive(lab):
    lab.write({"lines": "é\r\n".encode() * 9000, "../typed": "one\ntwo\nthree\nfour\n"})
    script = """
        import sys, harvester
        from gate import gate
        order, outer = list(set(map(str, range(50)))), []
        def main():
            inner = []
            readers = {"lines": open("lines"), "stdin": sys.stdin}
            state = harvester.state(n=0, outer=outer, inner=inner, order=order[:], **readers)
            open("settings", "w").close()
            for line in state.lines:
                state.n += 1
                if state.n % 3000 == 0:
                    outer.append(next(state.stdin).strip())
                    inner.append(line)
                    print("at", state.n // 3000 - 1)
                    gate(harvester.safepoint)
            print(state.n, state.outer, state.inner, state.order == order)
        main()
    """
    programs.install(lab, script)
    lab.server("a")
    job = lab.admin.submit(
        *programs.BY_FRAMES_OR_STATE, "--stdin", "../typed", "--env", "HOLD_ON=a", "job.py"
    )
    lab.await_output(job, "at 0")
    lab.server("b")
    move(lab, job, "b")
    code, output, _ = programs.outcome(lab, job)
    assert (code, output.splitlines()[-1]) == (
        0,
        "9000 ['one', 'two', 'three'] " + str(["é\n"] * 3) + " True",
    )


@pytest.mark.full
@pytest.mark.parametrize(
    "filling",
    [
        "report = open('report', 'w'); report.write('work')",
        "open('report', 'w').close(); open('report', 'a').write('work')",
    ],
)
def test_emptying_a_checkpointed_file_is_an_error_that_names_it(pool, filling):
    script = f"""
        import harvester
        from gate import gate
        state = harvester.state(phase=1)
        if state.phase == 1:
            state.phase = 2
            harvester.safepoint()
        {filling}
        print("ready")
        gate(harvester.safepoint)
    """
    programs.install(pool, script)
    job = pool.admin.submit(*programs.BY_FRAMES_OR_STATE, "--env", "HOLD_ON=a", "job.py")
    pool.await_output(job, "ready")
    pool.server("b")
    move(pool, job, "b")
    pool.admin.harvester("wait", job).finish(1)
    assert "would empty report" in pool.admin.harvester("logs", job).finish().err


def test_what_a_checkpoint_cannot_carry_stops_the_save_and_is_named(pool):
    script = """
        import gzip, os, sqlite3, tempfile, harvester
        from contextlib import chdir
        from gate import gate
        state = harvester.state()
        harvester.safepoint()
        with chdir("/"):
            gate(harvester.safepoint)
        with gzip.open("out.gz", "w"):
            gate(harvester.safepoint)
        with tempfile.TemporaryFile():
            gate(harvester.safepoint)
        with sqlite3.connect("out.db") as database:
            database.execute("BEGIN")
            gate(harvester.safepoint)
    """
    programs.install(pool, script)
    run = pool.admin.remote_run(
        *programs.BY_FRAMES_OR_STATE, "--checkpoint-every", "100ms", "--env", "HOLD_ON=a", "job.py"
    )
    for told in ("changed folder", "gzip file is open", "temporary file is open", "SQLite transaction"):
        until(lambda told=told: told in run.err)
        pool.open_gate(pool.agents["a"])
    run.finish()


@pytest.mark.full
def test_a_checkpoint_that_fails_to_load_on_one_machine_is_tried_on_another(pool):
    picky = """
class Picky:
    def __reduce__(self):
        return eval, ("1 / (__import__('os').environ['HARVESTER_MACHINE'] != 'b')",)
state = harvester.state(picky=Picky(), """
    programs.install(pool, programs.SAVABLE.replace("state = harvester.state(", picky))
    run = pool.admin.remote_run(*programs.BY_FRAMES_OR_STATE, "--env", "HOLD_ON=a", "job.py")
    until(lambda: "step 9" in run.out)
    pool.server("b")
    pool.agents["a"].do("pause")
    until(lambda: "did not load on b (ZeroDivisionError" in run.err)
    pool.server("c")
    assert run.code == 7 and "resuming on c" in run.err
    assert pool.route() == [("a", "owner"), ("b", "unloadable"), ("c", "exit")]


def run_until_step_9(lab, ballast_mib):
    """Starts a job that then waits on `first`, and is not saved until it has to leave."""
    ballast = f"total=0.0, ballast=random.randbytes({ballast_mib} << 20)"
    programs.install(lab, programs.SAVABLE.replace("total=0.0", ballast))
    flags = (*programs.flags_for("state"), "--checkpoint-every", "0", "--env", "HOLD_ON=first")
    run = lab.admin.remote_run(*flags, "job.py")
    until(lambda: "step 9" in run.out)
    return run


@pytest.mark.full
@pytest.mark.parametrize("reason", ["owner", "drain"])
def test_a_leaving_guests_checkpoint_waits_on_its_machine_until_the_coordinator_has_room(bare_lab, reason):
    lab = bare_lab
    chunks = lab.admin.folder.make("coordinator") / "chunks"
    lab.coordinator(program=with_own_disk(chunks, "16m"))
    first = lab.server("first")
    run = run_until_step_9(lab, ballast_mib=4)
    filler = Path(f"/proc/{lab.admin.daemon.process.pid}/root{chunks}/filler")
    filler.write_bytes(bytes(14 << 20))
    if reason == "owner":
        first.do("pause")
    else:
        lab.admin.do("drain", "first")
    until(lambda: "its checkpoint waits here" in run.err and not first.guests())
    filler.unlink()
    lab.server("second")
    assert run.code == 7 and "resuming on second" in run.err
    assert lab.route() == [("first", reason), ("second", "exit")]


@pytest.mark.full
def test_a_job_that_is_cancelled_during_its_upload_brings_back_its_files_but_sends_no_more_memory(lab):
    first = lab.enrol("first", "agent")
    relay = first.behind_relay(bytes_per_s=2 << 20)
    lab.run_agent(first, "--dedicated", "--save-after", "0")
    run = run_until_step_9(lab, ballast_mib=64)
    first.do("pause")
    until(lambda: "left to send" in lab.admin.do("why", "last"))
    lab.admin.do("cancel", "last")
    assert run.code == 137 and lab.route() == [("first", "cancel")]
    assert lab.read("steps.txt").split() == [str(step) for step in range(10)]
    assert relay.bytes_up < 48 << 20


@pytest.mark.full
@pytest.mark.parametrize("method", PROCESS_AND_STATE)
def test_a_requested_move_is_called_off_if_the_checkpoint_cannot_be_stored(bare_lab, method):
    lab = bare_lab
    lab.coordinator(program=with_own_disk(lab.admin.folder.make("coordinator") / "chunks", "2m"))
    first = lab.server("first")
    programs.install(
        lab, programs.SAVABLE.replace("total=0.0", "total=0.0, ballast=random.randbytes(4 << 20)")
    )
    run = lab.admin.remote_run(*programs.flags_for(method), "--env", "HOLD_ON=first", "job.py")
    until(lambda: "step 9" in run.out)
    lab.server("second")
    lab.admin.do("migrate", "last")
    until(lambda: "No space left" in run.err)
    for chunk in Path(f"/proc/{lab.admin.daemon.process.pid}/root{lab.admin.folder.path}").glob(
        "*/chunks/*/*"
    ):
        if chunk.stat().st_size > 100_000:
            chunk.unlink()
    lab.open_gate(first)
    assert run.code == 7 and lab.route() == [("first", "exit")]


@pytest.mark.full
@pytest.mark.parametrize(
    "flags",
    [(), pytest.param(("--checkpoint-signal", "usr1"), marks=pytest.mark.full)],
    ids=["SIGTERM", "SIGUSR1"],
)
def test_a_program_that_saves_itself_moves(lab, flags):
    programs.install(lab, programs.SELF_SAVING)
    first = lab.server("first")
    run = lab.admin.remote_run("--checkpoint", "files", *flags, "--env", "HOLD_ON=first", "job.py")
    until(lambda: "step 9" in run.out)
    lab.server("second")
    first.do("pause")
    assert run.finish().out == programs.STEPS == lab.admin.do("logs", "last")
    assert lab.route() == [("first", "owner"), ("second", "exit")]
    assert lab.read("position") == "10"


@pytest.mark.full
def test_a_program_that_saves_itself_is_checkpointed_in_place(pool):
    programs.install(pool, programs.SELF_SAVING)
    job = pool.admin.submit(
        "--checkpoint", "files", "--checkpoint-every", "3s", "--env", "HOLD_ON=a", "job.py"
    )
    pool.await_checkpoints(job)
    pool.open_gate(pool.agents["a"])
    assert programs.outcome(pool, job)[:2] == (0, programs.STEPS)
    assert pool.route(job) == [("a", "exit")]


@pytest.mark.parametrize("code", [0, pytest.param(1, marks=pytest.mark.full)])
def test_any_other_exit_after_the_signal_is_neither_done_nor_failed(lab, code):
    programs.install(lab, programs.SELF_SAVING.replace("sys.exit(85)", f"sys.exit({code})"))
    first = lab.server("first")
    job = lab.admin.submit("--checkpoint", "files", "--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "step 9")
    lab.server("second")
    first.do("pause")
    assert programs.outcome(lab, job)[:2] == (0, programs.STEPS)
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]
    assert not (lab.project / "position").exists()


@pytest.mark.full
def test_an_unpicklable_variable_is_named_and_the_last_good_checkpoint_survives(lab):
    script = """
        import os, harvester
        from gate import gate
        state = harvester.state(steps=0)
        print("steps so far", state.steps, file=open("resumed", "a"))
        state.steps = 1
        gate(harvester.safepoint)
        state.steps, state.stream = 2, (n for n in range(9))
        gate(harvester.safepoint)
    """
    programs.install(lab, script)
    first = lab.server("first", "--grace", "0")
    job = lab.admin.submit(
        *programs.BY_FRAMES_OR_STATE, "--checkpoint-every", "200ms", "--env", "HOLD_ON=first", "job.py"
    )
    lab.await_checkpoints(job)
    lab.open_gate(first)
    until(lambda: "state.stream cannot be saved" in lab.admin.do("why", job))
    lab.server("second")
    first.do("pause")
    lab.admin.harvester("wait", job).finish()
    assert lab.read("resumed") == "steps so far 0\nsteps so far 1\n"


GROWING = """
import os, harvester
from gate import gate, machine
state = harvester.state(began_on=machine(), grown_on=None, data=b"")
if not state.data:
    print("small")
    gate(harvester.safepoint)
    state.data = os.urandom({mebibytes} << 20)
    state.grown_on = machine()
    print("grown")
gate(harvester.safepoint)
print(state.began_on, state.grown_on, file=open("machines", "w"))
"""


@pytest.mark.full
@pytest.mark.parametrize("method", PROCESS_AND_STATE)
@pytest.mark.parametrize(
    "full", [pytest.param("admin/coordinator/chunks", marks=pytest.mark.full), "first/agent/runs"]
)
def test_when_a_disk_fills_the_job_goes_on_from_the_checkpoint_before(bare_lab, full, method):
    lab = bare_lab
    mebibytes = 48 if method == "process" else 6
    small = {full.partition("/")[0]: {"program": with_own_disk(lab.root / "homes" / full, f"{mebibytes}m")}}
    lab.coordinator("--keep-for", "4s", **small.get("admin", {}))
    first = lab.server("first", "--grace", "0", **small.get("first", {}))
    programs.install(lab, GROWING.format(mebibytes=mebibytes))
    flags = (*programs.flags_for(method), "--checkpoint-every", "500ms")
    run = lab.admin.remote_run(*flags, "--env", "HOLD_ON=first", "job.py")
    until(lambda: run.out)
    lab.await_checkpoints("last", lab.job().attempts[0].checkpoints + 2)
    assert lab.job().checkpoint_method == method
    lab.open_gate(first)
    until(lambda: "No space left" in run.err)
    lab.server("second")
    first.do("pause")
    run.finish()
    assert lab.read("machines") == "first second\n"


@pytest.mark.full
@pytest.mark.parametrize("method", PROCESS_AND_STATE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(lab, method):
    def evict_and_list_chunks(printed):
        lab.await_output(job, printed)
        first.do("pause")
        lab.await_job(job, "queued")
        return set((lab.admin.folder.path / "coordinator/chunks").glob("*/*"))

    programs.install(lab, GROWING.format(mebibytes=3))
    first = lab.server("first")
    job = lab.admin.submit(*programs.flags_for(method), "--env", "HOLD_ON=first", "job.py")
    earlier = evict_and_list_chunks("small")
    first.do("resume")
    lab.open_gate(first)
    largest = max(evict_and_list_chunks("grown") - earlier, key=lambda chunk: chunk.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    assert lab.job(job).checkpoint_method == method

    lab.server("second")

    assert programs.outcome(lab, job)[0] == 0 and lab.read("machines") == "first second\n"
    assert lab.admin.do("logs", job) == "small\n" * (1 if method == "process" else 2) + "grown\n"
    assert "did not load on second" in lab.admin.do("why", job)


@pytest.mark.full
@pytest.mark.parametrize("method", PROCESS_AND_STATE)
def test_a_checkpoint_waits_for_its_own_python_version(lab, method):
    programs.install(lab, programs.SAVABLE)
    first = lab.server("first")
    job = lab.admin.submit(*programs.flags_for(method), "--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "step 9")
    first.do("pause")
    lab.await_job(job, "queued")
    claims_another_version = (
        "from harvester_agent.environments import pythons\n"
        "pythons.OWN = pythons.OWN._replace(version='3.99')\n"
        "pythons._candidates = lambda *_: ()\n"
        "import harvester.__main__"
    )
    lab.server("newer", program=(sys.executable, "-c", claims_another_version))

    lab.await_refusal(job, "newer", "has no Python 3.")
    lab.server("same")
    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert [machine for machine, _ in lab.route(job)] == ["first", "same"]


@pytest.mark.parametrize("method", PROCESS_AND_STATE)
def test_a_power_cut_costs_only_the_work_since_the_last_checkpoint(bare_lab, method):
    lab = bare_lab
    lab.coordinator("--lost-after", "4s")
    programs.install(lab, programs.SAVABLE)
    first = lab.server("first")
    run = lab.admin.remote_run(
        *programs.flags_for(method), "--checkpoint-every", "300ms", "--env", "HOLD_ON=first", "job.py"
    )
    until(lambda: "step 9" in run.out)
    lab.await_checkpoints("last")
    assert lab.job().checkpoint_method == method

    first.daemon.stop(signal.SIGKILL)
    shutil.rmtree(first.folder.path)
    lab.server("second")

    assert (run.code, run.out, programs.files_in(lab.project)) == programs.undisturbed(lab, programs.SAVABLE)
    assert lab.route() == [("first", "lost"), ("second", "exit")]
    assert "resuming on second" in run.err


@pytest.mark.full
@pytest.mark.parametrize("how", ["drain", "shutdown"])
def test_a_drained_or_stopped_agent_hands_its_job_on(lab, how):
    programs.install(lab, programs.SAVABLE)
    first = lab.server("first")
    job = lab.admin.submit("--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "step 9")
    lab.server("second")
    if how == "drain":
        lab.admin.do("drain", "first")
        assert lab.machine("first").state == "draining"
    else:
        assert first.daemon.stop() == 0

    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert lab.route(job) == [("first", how), ("second", "exit")]
    assert "saved, and left first" in lab.admin.do("why", job)


def test_a_drained_machine_takes_nothing_until_that_is_undone(pool):
    pool.admin.do("drain", "a")
    job = pool.admin.submit("true")
    assert "a: draining" in pool.admin.do("why", job)
    pool.admin.do("drain", "a", "--undo")
    pool.await_job(job, "done")


@pytest.mark.full
def test_a_move_that_would_lose_work_or_has_no_destination_is_refused(pool):
    programs.install(pool, programs.SAVABLE)
    savable = pool.admin.submit("--env", "HOLD_ON=a", "job.py")
    pool.await_output(savable, "step 9")
    assert "no other machine" in pool.admin.harvester("migrate", savable).refusal()
    assert "no machine 'b'" in pool.admin.harvester("migrate", savable, "--to", "b").refusal()
    pool.server("b")
    pool.server("c")
    unsavable = pool.admin.submit("--checkpoint", "off", "--env", "HOLD_ON=b,c", "job.py")
    pool.await_output(unsavable, "step 9")
    assert "cannot be saved" in pool.admin.harvester("migrate", unsavable).refusal()
    assert "only a Python script" in pool.admin.remote_run("--checkpoint", "frames", "true").refusal()
    assert "cannot be saved" in pool.admin.remote_run("-d", "--gpus", "1", "true").finish().err


@pytest.mark.full
def test_fetch_gives_the_last_checkpoint_and_wait_then_replaces_it(pool):
    programs.install(pool, programs.SAVABLE)
    job = pool.admin.submit("--checkpoint-every", "1s", "--env", "HOLD_ON=a", "job.py")
    pool.await_output(job, "step 9")
    pool.await_checkpoints(job, 2)
    pool.admin.do("fetch", job)
    assert pool.read("steps.txt").split() == [str(step) for step in range(10)]
    pool.open_gate(pool.agents["a"])
    assert programs.outcome(pool, job) == programs.undisturbed(pool, programs.SAVABLE)
