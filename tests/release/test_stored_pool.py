"""Today's daemons open what a release stored, and finish its jobs. `make_stored_pool.py` made the archive."""

import contextlib
import fcntl
import json
import os
import random
import shutil
import socket
import tarfile
from pathlib import Path

import pytest

from harness.lab import BIN, Member
from harvester.membership import address_book
from harvester.membership.member import MemberFolder
from harvester_agent import identity
from harvester_agent.owner.idle_history_file import IdleHistoryFile

ARCHIVE = Path(__file__).with_name("pool-5428530.tar.gz")
MOVED_STEPS = """\
step 0 on first gives 0
step 1 on first gives 1
step 2 on first gives 5
step 3 on first gives 14
step 4 on second gives 30
step 5 on second gives 55
step 6 on second gives 91
step 7 on second gives 140
"""
"""A job that started again, instead of resuming, would take all of its steps on the second machine."""


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # Early 3.11 has no filters.
        archive.extractall(folder)


@pytest.fixture
def alone_on_this_host():
    """The stored jobs have fixed ids, so two copies of this pool would work in the same folders."""
    descriptor = os.open("/var/tmp", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    yield
    os.close(descriptor)


@contextlib.contextmanager
def reserved_address():
    """The kernel gives this port to nobody else, yet a server that asks for it can listen there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def upgraded(alone_on_this_host, bare_lab, request):
    """The stored pool, at a new address, with its coordinator and both agents running."""
    lab = bare_lab
    unpack(lab.root)
    if getattr(request, "param", None) == "postgres":
        url = request.getfixturevalue("postgres").new_database()
        lab.admin.do("move-storage", "--database", url, "--data", lab.root / "data")
        shutil.rmtree(lab.admin.folder.path / "coordinator/before-the-move")
    with reserved_address() as address:
        for file in lab.root.glob("homes/*/member.json"):
            file.write_text(json.dumps(json.loads(file.read_text()) | {"address": address}))
        lab.admin.start_daemon(BIN / "harvester", "coordinator", "--listen", address)
        lab.await_coordinator()
    for name in ("first", "second"):
        lab.agents[name] = Member(lab, name)
        lab.agents[name].start_daemon(BIN / "harvester", "agent")
    return lab


def expected_results():
    """Gives each job's exit code, its stdout, and the files that it made."""
    generator = random.Random(7)
    draws = [str(generator.random()) for _ in range(8)]
    finished = "finished on first\n"
    answer = "known only to the first run\n"
    squares = {f"square-{number}.txt": f"{number * number}\n" for number in range(1, 7)}
    array_output = "".join(f"{n} squared on {'first' if n <= 3 else 'second'}\n" for n in range(1, 7))
    frames_files = {"frames.txt": MOVED_STEPS, "draws.txt": "\n".join(draws) + "\n"}
    return {
        "finished": (0, finished, {"finished.txt": finished}),
        "failed": (3, "half\n", {"failed.txt": "half\n"}),
        "undelivered": (0, "waiting\n" + answer, {"undelivered.txt": answer}),
        "frames": (0, MOVED_STEPS + "8 draws\n", frames_files),
        "state": (0, MOVED_STEPS + " ".join(draws) + "\n", {"state.txt": MOVED_STEPS}),
        "files": (0, MOVED_STEPS, {"files.txt": MOVED_STEPS, "position.txt": "4 14"}),
        "array": (0, array_output, squares),
        "child": (0, finished + MOVED_STEPS, {"child.txt": finished + MOVED_STEPS}),
        "queued": (0, "queued 3\n", {"queued.txt": "queued 3\n"}),
        "table": (0, "small=1\nvery large=200\n", {}),
        "held": (0, "released\n", {}),
    }


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "upgraded", ["sqlite", pytest.param("postgres", marks=pytest.mark.full)], indirect=True
)
def test_a_released_pool_keeps_its_settings_and_finishes_every_job(upgraded):
    lab = upgraded
    ada = Member(lab, "ada")
    jobs = json.loads((lab.root / "homes/jobs.json").read_text())
    assert lab.job(jobs["held"]).state == "held"
    old = ada.json("show", jobs["finished"])
    unknown = ("started_at", "ended_at", "run_s", "cpu_s", "peak_memory_bytes")
    assert {each[field] for each in (old, *old["attempts"]) for field in unknown} == {None}
    assert [event["kind"] for event in old["events"]] == ["submitted", "note", "ended"]
    assert "running on first" in ada.do("show", old["id"])
    past = {each["id"]: (each["state"], each["exit_code"], each["machines"]) for each in ada.json("history")}
    assert past[jobs["finished"]] == ("done", 0, ["first"]) and past[jobs["failed"]][:2] == ("failed", 3)
    assert jobs["held"] not in past
    ada.do("release", jobs["held"])

    expected = expected_results()
    assert expected.keys() == jobs.keys()
    expected_files = texts_in(lab.project)
    for name, (exit_code, stdout, files) in expected.items():
        ada.harvester("wait", jobs[name]).finish(exit_code)
        expected_files |= files
        assert ada.do("logs", jobs[name]) == stdout, name
        assert texts_in(lab.project) == expected_files, name

    assert lab.route(jobs["undelivered"]) == [("second", "exit")]
    for name in ("frames", "state", "files"):
        assert lab.route(jobs[name]) == [("first", "owner"), ("second", "exit")], name
        half_known = lab.job(jobs[name])
        assert half_known.cpu_s is None and half_known.attempts[1].cpu_s > 0, name

    lab.await_machine("first", "paused")
    second = lab.agents["second"].json("status")
    assert second["rules"]["memory_bytes"] == 1 << 30
    assert second["rules"]["cpus"] == 1
    assert {user["name"]: user["group"] for user in lab.admin.json("users")}["ada"] == "physics"
    assert "revoked" in Member(lab, "eve").harvester("jobs").refusal()
    assert ada.remote_run("echo", "new").finish().out == "new\n"


def test_the_files_of_an_installed_agent_are_read(tmp_path):
    unpack(tmp_path)
    folder = tmp_path / "homes/apart"
    (site,) = address_book.read(folder)
    assert (site.key, site.name, site.address) == (bytes(range(32)), "annex", "annex.invalid:7461")
    assert identity.made_on(MemberFolder(folder)) == identity.Fingerprint("0123abcd", frozenset(["card"]))
    forecaster = IdleHistoryFile(folder).record
    assert (set(forecaster.seen), set(forecaster.hits), forecaster.quiet_slots, forecaster.surprises) == (
        {2},
        {0.5},
        40,
        3,
    )
