"""Checkpoints of large jobs: what is sent, read and fetched, and what the job sees of the fork."""

import os
import random

import pytest

from harness import programs
from harness.verifying import NUMERIC, SCIENCE
from harness.waiting import until

MIB = 1 << 20
HOLD = ("--env", "HOLD_ON=first")
BUFFERS = {
    "bytes": "source",
    "bytearray": "bytearray(source)",
    "array": "array.array('d', source)",
    "numpy": "numpy.frombuffer(source).copy()",
    "fortran": "numpy.frombuffer(source).reshape(1024, -1).T.copy('F')",
    "times": "numpy.frombuffer(source, 'M8[ns]').copy()",
}
SCIENTIFIC = {
    "pandas": "__import__('pandas').DataFrame({'x': numpy.frombuffer(source, 'i8')})",
    "torch": "__import__('torch').from_numpy(numpy.frombuffer(source, 'i8').copy()).clone()",
}


def in_full(*ways):
    return [pytest.param(way, marks=pytest.mark.full) for way in ways]


def script(way, top, body):
    """`job` holds what `top` has put in `fresh`, and `wait` waits at the gate."""
    begin, pause = {
        "process": ("types.SimpleNamespace(**fresh)", ""),
        "frames": ("types.SimpleNamespace(**fresh)", ""),
        "state": ("harvester.state(**fresh)", "harvester.safepoint"),
    }[way]
    head = "import array, os, random, types, zlib, harvester\nfrom gate import gate, machine"
    return f"{head}\n{top}\njob = {begin}\ndel fresh\nwait = lambda: gate({pause})\n{body}"


def server(lab, name, *flags, python=NUMERIC):
    relay = (agent := lab.enrol(name, "agent")).behind_relay()
    lab.run_agent(agent, "--dedicated", "--save-after", "0", "--share", python.parents[1], *flags)
    return agent, relay


def await_fresh_checkpoint(lab, job):
    lab.await_checkpoints(job, lab.job(job).attempts[-1].checkpoints + 2)


@pytest.mark.full
@pytest.mark.parametrize("way", ["process", "frames", "state"])
@pytest.mark.parametrize(
    ("kinds", "python"),
    [(BUFFERS, NUMERIC), (SCIENTIFIC, SCIENCE)],
    ids=["plain", "scientific"],
)
def test_buffers_are_sent_once_whatever_grows_before_them_and_come_back_whole(lab, way, kinds, python):
    top = f"""
import numpy
makers = [{", ".join(f"lambda source: {each}" for each in kinds.values())}]
make = lambda seed: [each(random.Random(seed + n).randbytes(4 << 20)) for n, each in enumerate(makers)]
fresh = dict(before=[], buffers=make(100 * (os.environ["HARVESTER_MACHINE"] == "second")))
plain = lambda each: (type(each), numpy.asarray(each).dtype, numpy.asarray(each).tobytes("A"))
"""
    body = """
if not job.before:
    print("made")
    wait()
    job.before += ["grown"] * 1000, b"so that all which follows is shifted" * 999
    print("grown")
wait()
print([*map(plain, job.buffers)] == [*map(plain, make(0))])
"""
    programs.install(lab, script(way, top, body))
    first, relay = server(lab, "first", python=python)
    job = lab.admin.submit(
        *programs.flags_for(way), *HOLD, "--python", python, "--checkpoint-every", "1s", "job.py"
    )
    lab.await_output(job, "made")
    await_fresh_checkpoint(lab, job)
    assert relay.bytes_up > len(kinds) * 4 * MIB
    sent = relay.bytes_up
    lab.open_gate(first)
    lab.await_output(job, "grown")
    await_fresh_checkpoint(lab, job)
    assert relay.bytes_up - sent < 4 * MIB
    server(lab, "second", python=python)
    first.do("pause")
    assert programs.outcome(lab, job)[:2] == (0, "made\ngrown\nTrue\n")


@pytest.mark.full
@pytest.mark.parametrize("way", ["frames", "state"])
def test_a_large_array_is_mapped_from_its_image_and_behaves_as_before(lab, way):
    top = "import numpy\nfresh = dict(data=numpy.arange(5_000_000), had=None)"
    body = """
job.had = job.had or [job.data.flags.owndata]
print("made") if os.environ["HARVESTER_MACHINE"] == "first" else None
wait()
print("/memory/" in open("/proc/self/maps").read(), job.data.flags.writeable)
job.data[::1000] += 1
if "state" not in os.environ["WAY"]:
    job.data.resize(9_000_000, refcheck=False)
print(job.data.sum())
del job.data
print("/memory/" in open("/proc/self/maps").read())
"""
    programs.install(lab, script(way, top, body))
    first, _ = server(lab, "first")
    job = lab.admin.submit(
        *programs.flags_for(way), *HOLD, "--env", f"WAY={way}", "--python", NUMERIC, "job.py"
    )
    lab.await_output(job, "made")
    server(lab, "second")
    first.do("pause")
    total = sum(range(5_000_000)) + 5000
    assert programs.outcome(lab, job)[:2] == (0, f"made\nTrue True\n{total}\nFalse\n")


RACING = """
import signal
signal.signal(signal.SIGCHLD, lambda *_: print("a child has ended"))
while machine() == "first":
    job.turns += 1
    job.data[:] = job.turns
    with open("turns", "w") as file:
        file.write(str(job.turns))
    if job.turns == 1:
        print("racing")
    harvester.safepoint()
print(set(job.data.tolist()) == {job.turns} == {int(open("turns").read())}, job.turns > 0)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("way", "array"),
    [
        ("process", "numpy.zeros(1 << 20, int)"),
        pytest.param("process", "numpy.frombuffer(mmap.mmap(-1, 8 << 20), int)", marks=pytest.mark.full),
        pytest.param("frames", "numpy.zeros(1 << 20, int)", marks=pytest.mark.full),
        pytest.param("state", "numpy.zeros(1 << 20, int)", marks=pytest.mark.full),
        pytest.param("state", "numpy.frombuffer(mmap.mmap(-1, 8 << 20), int)", marks=pytest.mark.full),
    ],
    ids=["process", "process with shared memory", "frames", "state", "state with shared memory"],
)
def test_a_checkpoint_is_of_one_instant_though_the_job_races_on(bare_lab, way, array):
    lab = bare_lab
    lab.coordinator("--lost-after", "3s")
    programs.install(lab, script(way, f"import mmap, numpy\nfresh = dict(turns=0, data={array})", RACING))
    first, _ = server(lab, "first")
    job = lab.admin.submit(
        *programs.flags_for(way), "--python", NUMERIC, "--checkpoint-every", "200ms", "job.py"
    )
    lab.await_output(job, "racing")
    await_fresh_checkpoint(lab, job)
    server(lab, "second")
    first.daemon.process.kill()
    assert programs.outcome(lab, job)[:2] == (0, "racing\nTrue True\n")


@pytest.mark.full
@pytest.mark.parametrize("way", ["process", "state"])
def test_the_copy_does_not_count_against_the_jobs_memory(lab, way):
    top = "fresh = dict(data=bytearray(b'x') * (150 << 20), turns=0)"
    body = """
print("grown")
while not os.path.exists(os.environ["TMPDIR"] + "/go"):
    job.turns += 1
    job.data[::4096] = bytes([job.turns % 256]) * (len(job.data) // 4096)
    harvester.safepoint()
"""
    programs.install(lab, script(way, top, body))
    first, _ = server(lab, "first")
    job = lab.admin.submit(
        *programs.flags_for(way), "--memory", "190M", "--checkpoint-every", "200ms", "job.py"
    )
    if way == "state":
        until(lambda: len([each for each in first.guests() if "python" in each.name()]) == 2, "a copy")
    lab.await_output(job, "grown")
    await_fresh_checkpoint(lab, job)
    lab.open_gate(first)
    assert programs.outcome(lab, job)[:2] == (0, "grown\n") and "could not" not in lab.admin.do("why", job)


@pytest.mark.full
def test_memory_that_workers_share_counts_once_while_there_is_a_copy(lab):
    top = """
import time
fresh = dict(data=bytearray(b'x') * (40 << 20))
for _ in range(5):
    if os.fork() == 0:
        time.sleep(600)
"""
    programs.install(lab, script("state", top, "wait()"))
    server(lab, "first")
    job = lab.admin.submit(
        *programs.BY_FRAMES_OR_STATE, *HOLD, "--memory", "120M", "--checkpoint-every", "50ms", "job.py"
    )
    until(lambda: (seen := lab.job(job)).state == "failed" or sum(a.checkpoints for a in seen.attempts) > 30)
    assert lab.job(job).state == "running"


def test_memory_that_a_fork_leaves_out_is_saved_while_the_job_stands_still(lab):
    top = """
import mmap, numpy
block = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE)
block.madvise(mmap.MADV_DONTFORK)
fresh = dict(data=numpy.frombuffer(block, int))
"""
    programs.install(lab, script("state", top, "wait()"))
    server(lab, "first")
    job = lab.admin.submit(
        *programs.BY_FRAMES_OR_STATE, *HOLD, "--python", NUMERIC, "--checkpoint-every", "200ms", "job.py"
    )
    lab.await_checkpoints(job, 2)
    assert "could not" not in lab.admin.do("why", job)


def bytes_read(agent):
    with open(f"/proc/{agent.daemon.process.pid}/io") as counts:
        return int(counts.readline().split()[1])


@pytest.mark.full
@pytest.mark.parametrize("way", [*in_full("process"), "state"])
def test_an_unchanged_file_is_not_read_again_but_one_that_changes_unseen_is(lab, way):
    top = """
import mmap
with open("mapped", "r+b") as file:
    mapped = mmap.mmap(file.fileno(), 0)
fresh = {}
"""
    body = """
mapped[:1] = b"1"
print("written")
wait()
mapped[:1] = b"2"
mapped.close()
was = os.stat("disguised")
with open("disguised", "r+b") as file:
    file.write(b"2")
os.utime("disguised", ns=(was.st_atime_ns, was.st_mtime_ns))
print("changed")
wait()
"""
    programs.install(lab, script(way, top, body), large=os.urandom(20 * MIB), mapped="0", disguised="0")
    first, _ = server(lab, "first")
    job = lab.admin.submit(*programs.flags_for(way), *HOLD, "--checkpoint-every", "300ms", "job.py")
    lab.await_output(job, "written")
    if way == "process":
        await_fresh_checkpoint(lab, job)  # For its first, the agent also reads Python and its libraries.
    before = bytes_read(first)
    await_fresh_checkpoint(lab, job)
    lab.open_gate(first)
    lab.await_output(job, "changed")
    await_fresh_checkpoint(lab, job)
    assert bytes_read(first) - before < 20 * MIB
    lab.admin.do("fetch", job, "--to", saved := lab.root / "saved")
    assert [(saved / name).read_text() for name in ("mapped", "disguised")] == ["2", "2"]


def test_what_compresses_well_travels_compressed(lab):
    words = [b"%d " % number for number in range(50)]
    lab.write({"text": (text := b"".join(random.Random(1).choices(words, k=3_000_000)))})
    _, relay = server(lab, "first")
    lab.admin.remote_run("sh", "-c", "rev text > reversed").finish()
    assert (lab.project / "reversed").read_bytes() == text[::-1]
    assert max(relay.bytes_down, relay.bytes_up) < 0.6 * len(text)


@pytest.mark.full
@pytest.mark.parametrize("way", ["process", "state"])
def test_a_job_that_comes_back_fetches_only_what_has_changed(lab, way):
    top = "import time\nfresh = dict(data=None)"
    body = """
job.data = job.data or os.urandom(12 << 20)
printed = None
while not os.path.exists(os.environ["TMPDIR"] + "/go"):
    if printed != (here := machine()):
        print(printed := here)
    harvester.safepoint()
    time.sleep(0.01)
"""
    programs.install(lab, script(way, top, body), input=os.urandom(6 * MIB))
    first, relay = server(lab, "first")
    job = lab.admin.submit(*programs.flags_for(way), "job.py")
    lab.await_output(job, "first")
    second, its_relay = server(lab, "second")
    fetched = relay.bytes_down
    for printed in ("first\nsecond\n", "first\nsecond\nfirst\n"):
        lab.admin.do("migrate", job, "--migrate", "disk")
        lab.await_output(job, printed)
    # The chunk at either end of a process's data may hold changed pages too, wherever the kernel has put it.
    changed_max = 3 * MIB if way == "process" else MIB
    assert its_relay.bytes_down > 18 * MIB
    assert max(its_relay.bytes_up, relay.bytes_down - fetched) < changed_max
    assert [*second.folder.path.glob("agent/data/users/*/chunks/*")]
    lab.open_gate(first)
    assert programs.outcome(lab, job)[0] == 0
    until(lambda: not [*lab.root.glob("homes/*/agent/runs/*")], "the agents to clear up")
