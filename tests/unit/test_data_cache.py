"""What an agent's cache serves to whom, and what it does when it is full, damaged or cleared."""

import math
import mmap
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from harness.cached_attempts import MIB, Attempt, Home, Machine
from harvester.jobs import data_hints
from harvester.model.parents import DependencyOutput
from harvester_agent.checkpointing import methods
from harvester_agent.errors import AttemptAborted
from harvester_agent.runner.cache import whole_files
from harvester_agent.runner.chunk_packs import PackedChunkStore
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import digest_of, join

DATA, OTHER, THIRD = (random.Random(seed).randbytes(4 * MIB) for seed in range(3))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def age(machine, seconds):
    """Makes all chunks that much older."""
    for path in machine.cache.users.glob("*/*/*"):
        os.utime(path, (then := path.stat().st_mtime - seconds, then))


def test_data_is_fetched_once_whatever_its_name_and_also_after_a_restart(machine, tmp_path):
    assert machine.run({"data": DATA, "job.py": b"1"}) == 4
    assert machine.run({"renamed": DATA, "job.py": b"2"}) == 0
    restarted = Machine(tmp_path)
    assert restarted.hints == machine.hints != {}
    assert restarted.run({"data": DATA + OTHER[:MIB]}) == 1


@pytest.mark.parametrize("stranger", [{"user": "bob"}, {"site": b"other"}], ids=["user", "site"])
def test_naming_a_hash_gives_nothing_of_another_users(machine, stranger):
    machine.run({"data": DATA})
    home = Home({"data": DATA})
    home.chunks = {digest: home.chunks[digest] for digest in home.inputs.chunks}
    with pytest.raises(AttemptAborted):
        Attempt(machine, home, **stranger).start()
    assert machine.run({"data": DATA}, **stranger) == 4


def test_nothing_is_served_unless_the_home_grants_the_manifest(machine):
    machine.run({"data": DATA})
    (home := Home({"data": DATA})).chunks = {}
    with pytest.raises(AttemptAborted):
        Attempt(machine, home).start()


@pytest.mark.parametrize("first_is_killed", [False, True])
def test_jobs_that_start_together_share_one_fetch(machine, first_is_killed):
    first, second = (Attempt(machine, Home({"data": DATA})) for _ in range(2))
    is_half_way, is_waiting = threading.Event(), threading.Event()

    def pause_half_way():
        if first.home.fetched_bytes > 2 * MIB:
            is_half_way.set()
            assert is_waiting.wait(10)
            if first_is_killed:
                raise InterruptedError

    first.home.before_each_chunk = pause_half_way
    second.cache._check = is_waiting.set
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(first.start)
        assert is_half_way.wait(10)
        second.start()
        assert (starting.exception() is not None) == first_is_killed
    assert (second.work / "data").read_bytes() == DATA
    assert second.home.fetched_bytes // MIB == (2 if first_is_killed else 0)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?", lambda data: None])
def test_damaged_entries_are_fetched_again_once(machine, tmp_path, damage):
    machine.run({"data": DATA})
    for path in machine.cached_files():
        if (data := damage(path.read_bytes())) is None:
            path.unlink()
        else:
            path.write_bytes(data)
    restarted = Machine(tmp_path)
    assert restarted.run({"data": DATA}) == 4
    assert restarted.run({"data": DATA, "twin": DATA}) == 0


@pytest.mark.full
def test_the_data_unused_for_longest_goes_first_and_whole_files_before_it(tmp_path):
    machine = Machine(tmp_path, size_bytes=10 * MIB)
    for data, fetched in ((DATA, 4), (OTHER, 4), (DATA, 0), (THIRD, 4), (DATA, 0), (THIRD, 0)):
        assert machine.run({"data": data}) == fetched
        assert machine.cached_bytes() <= 10 * MIB
        age(machine, 60)
    assert machine.run({"data": OTHER}) >= 3


@pytest.mark.parametrize("size_bytes", [0, 2 * MIB])
def test_data_larger_than_the_cache_is_shared_while_in_use_and_trimmed_afterwards(tmp_path, size_bytes):
    machine = Machine(tmp_path, size_bytes)
    running = machine.start({"data": DATA})
    assert machine.run({"data": DATA}) == 0
    running.end()
    assert machine.cached_bytes() <= size_bytes + 1024


def test_the_cache_yields_to_a_short_disk_and_then_says_that_it_has_no_more(machine, monkeypatch):
    machine.run({"data": DATA})
    assert machine.cache.can_free_disk
    monkeypatch.setattr(machine.cache, "free_bytes", lambda _: 6 * MIB - machine.cached_bytes())
    machine.cache.trim()
    assert 4 * MIB <= machine.cached_bytes() <= 6 * MIB and machine.hints
    monkeypatch.setattr(machine.cache, "free_bytes", lambda _: -100 * MIB)
    for _ in range(2):
        machine.cache.trim()
    assert machine.cached_bytes() < 1024 and not machine.hints and not machine.cache.can_free_disk


def test_a_cleared_cache_gets_nothing_from_the_guests_that_were_there(machine):
    running = machine.start({"data": DATA}).write_at_home({".cache/torch/model": OTHER})
    machine.cache.clear()()
    running.cache.keep_checkpoint(running.stager.store)
    running.end()
    assert machine.cached_bytes() < 1024 and not machine.hints
    assert [machine.run({"data": DATA}) for _ in range(2)] == [4, 0]


def test_hints_name_a_dataset_whatever_the_script(machine):
    machine.run({"data": DATA, "job.py": b"1"})
    sample = data_hints.sample(Home({"data": DATA, "job.py": b"22"}).listed.chunks())
    assert machine.hints == {b"site".hex(): {data_hints.for_chunk("ann", each) for each in sample.chunks}}


PROJECT = {f"{number}.py": random.Random(number).randbytes(1000) for number in range(300)}


def files_fetched(machine, files, **options):
    """Runs a job that checks its inputs, and returns how many of them it fetched."""
    attempt = Attempt(machine, Home(files), **options)
    chunks = []
    attempt.home.before_each_chunk = lambda: chunks.append(None)
    attempt.start()
    assert {path.name: path.read_bytes() for path in attempt.work.iterdir()} == files
    attempt.end()
    return len(chunks) - len(attempt.home.inputs.chunks)


def test_small_files_share_a_few_files_of_their_users_cache_and_an_edit_fetches_few_again(machine, tmp_path):
    assert files_fetched(machine, PROJECT) == 300
    assert len(machine.cached_files()) < 30
    assert files_fetched(Machine(tmp_path), PROJECT) == 0
    assert 0 < files_fetched(machine, {"new.py": b"1"} | PROJECT | {"150.py": b"edited"}) < 150
    assert files_fetched(machine, PROJECT, user="bob") == 300


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_pack_is_fetched_again_and_replaced(machine, damage):
    files_fetched(machine, PROJECT)
    pack = max(machine.cached_files(), key=lambda path: path.stat().st_size)
    pack.write_bytes(damage(pack.read_bytes()))
    while_damaged, replacing, afterwards = (files_fetched(machine, PROJECT) for _ in range(3))
    assert 0 < while_damaged == replacing < 300 and afterwards == 0


@pytest.mark.parametrize("others", [PROJECT, {"data": DATA[:MIB]}], ids=["in a pack", "alone"])
def test_a_damaged_input_is_fetched_again_when_a_parents_additions_to_it_are_read(machine, others):
    inputs = others | {"log": b"given\n"}
    files_fetched(machine, inputs)
    (holder,) = (path for path in machine.cache.users.glob("*/chunks/*") if b"given\n" in path.read_bytes())
    holder.write_bytes(b"")

    home = Home(inputs)
    given = replace(home.listed, redirections=manifest.Redirections(["log"], []))
    parents = tuple(
        DependencyOutput(job, home.add(given), home.add(home.listing_of(inputs | {"log": log})))
        for job, log in (("aaaaaaaa", b"given\nfirst\n"), ("bbbbbbbb", b"given\nsecond\n"))
    )
    child = Attempt(machine, home)
    child.assignment = replace(child.assignment, parent_outputs=parents)
    assert (child.start().work / "log").read_bytes() == b"given\nfirst\nsecond\n"


def test_an_attempts_packs_outlast_the_cache_and_a_restart_of_the_agent(machine):
    running = machine.start(PROJECT)
    machine.cache.clear()()
    running.stager.tidy()
    reopened = PackedChunkStore(running.store_folder)
    assert all(reopened.get(digest_of(data)) == data for data in PROJECT.values())


def test_a_result_has_small_inputs_that_were_changed_behind_their_old_size_and_date(machine):
    attempt = machine.start(PROJECT)
    with open(attempt.work / "0.py", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] ^= 1
    (attempt.work / "1.py").write_bytes(PROJECT["5.py"])
    (attempt.work / "3.py").replace(attempt.work / "2.py")
    for name in ("0.py", "1.py"):
        os.utime(attempt.work / name, ns=(0, 0))
    result, _ = attempt.stager.pack_result("job", math.inf, {})
    read = attempt.stager.store.get
    entries = manifest.load(result.manifest, read).entries
    packed = {entry.path.decode(): b"".join(join(entry.blob, read)) for entry in entries}
    assert packed == {path.name: path.read_bytes() for path in attempt.work.iterdir()}
    assert {name for name in PROJECT if packed.get(name) != PROJECT[name]} == {"0.py", "1.py", "2.py", "3.py"}


def test_a_checkpoint_of_a_project_in_packs_is_whole_on_another_machine(machine, tmp_path):
    first = machine.start(PROJECT)
    (first.work / "0.py").write_bytes(b"edited")
    saved = first.stager.stage((), with_compiled=False)
    snapshot, _ = first.stager.pack(saved, {})
    first.stager.tidy()
    home = first.home
    home.chunks |= {
        each: first.stager.store.get(each) for each in (*saved.chunks(), *snapshot.manifest.chunks)
    }
    (tmp_path / "other").mkdir()
    second = Attempt(Machine(tmp_path / "other"), home)
    checkpoint = replace(snapshot, folder=str(second.work), method=methods.FOLDER.name)
    second.assignment = replace(second.assignment, checkpoint=checkpoint)
    second.start()
    assert {path.name: path.read_bytes() for path in second.work.iterdir()} == PROJECT | {"0.py": b"edited"}


def test_hints_name_a_dataset_of_small_files(machine):
    size = 16 << 10
    files = {str(start): DATA[start : start + size] for start in range(0, len(DATA), size)}
    machine.run(files)
    sample = data_hints.sample(Home(files).listed.chunks())
    assert machine.hints == {b"site".hex(): {data_hints.for_chunk("ann", each) for each in sample.chunks}}


def hold_and_end(machine, change=lambda path: None, **how):
    """Runs a job, and returns its input as an open file, so that the inode's number cannot be used again."""
    attempt = machine.start({"data": DATA})
    held = open(attempt.work / "data", "rb")  # noqa: SIM115
    change(attempt.work / "data")
    attempt.end(**how)
    return held


def is_the_same_file(held, attempt):
    return os.path.samestat(os.fstat(held.fileno()), (attempt.work / "data").stat())


@pytest.mark.parametrize(
    ("change", "is_killed"),
    [
        (lambda path: None, False),
        (lambda path: None, True),
        (lambda path: path.rename(path.with_name("moved")).chmod(0o4400), False),
    ],
)
def test_an_unchanged_input_is_handed_to_one_later_job_at_a_time(machine, change, is_killed):
    with hold_and_end(machine, change, is_killed=is_killed) as held:
        attempts = [machine.start({"data": DATA}) for _ in range(2)]
        assert [is_the_same_file(held, each) for each in attempts] == [True, False]
    for status in ((each.work / "data").stat() for each in attempts):
        assert (status.st_mode & 0o7777, status.st_mtime_ns, status.st_nlink) == (0o644, 0, 1)


def overwrite_keeping_the_date(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[MIB] ^= 1
    os.utime(path, ns=(0, 0))


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        overwrite_keeping_the_date,
        lambda path: os.truncate(path, MIB),
        lambda path: path.unlink(),
        lambda path: os.link(path, path.parents[2] / "elsewhere"),
        lambda path: os.setxattr(path, "user.note", b"hello"),
    ],
)
def test_no_job_can_alter_what_the_next_one_gets(machine, change, is_killed):
    with hold_and_end(machine, change, is_killed=is_killed) as held:
        attempt = machine.start({"data": DATA})
        assert not is_the_same_file(held, attempt)
    assert (attempt.work / "data").read_bytes() == DATA and attempt.home.fetched_bytes < MIB


@pytest.mark.parametrize("cause", ["reboot", "a day"])
def test_a_whole_file_is_not_trusted_for_ever(machine, monkeypatch, cause):
    with hold_and_end(machine) as held:
        if cause == "reboot":
            monkeypatch.setattr(whole_files, "_boot", lambda: "another")
        else:
            monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + whole_files.TRUSTED_NS)
        assert not is_the_same_file(held, machine.start({"data": DATA}))


MODEL = {
    ".cache/huggingface/hub/models--a/blobs/1": DATA,
    ".cache/huggingface/hub/models--a/refs/main": b"1",
}
WEIGHTS = {".cache/torch/hub/checkpoints/net.pth": OTHER}


def downloads_on(machine, **options):
    attempt = machine.start(**options)
    found = attempt.files_at_home()
    attempt.end(is_killed=True)
    return found


def test_downloads_are_kept_for_the_same_user_only_and_without_tokens(machine):
    private = (".cache/huggingface/token", ".cache/pip/x", ".ssh/key", ".cache/torch/net.pth.1.partial")
    machine.start().write_at_home(MODEL | dict.fromkeys(private, b"x")).end()
    assert downloads_on(machine) == downloads_on(machine) == MODEL
    assert downloads_on(machine, user="bob") == downloads_on(machine, site=b"other") == {}


def test_jobs_that_run_at_once_each_have_their_own_downloads_and_both_add_to_them(machine):
    machine.start().write_at_home(MODEL).end()
    first, second, killed = (machine.start() for _ in range(3))
    killed.write_at_home(dict.fromkeys(MODEL, b"cut short")).end(is_killed=True)
    assert first.files_at_home() == second.files_at_home() == MODEL
    first.write_at_home(WEIGHTS).end()
    second.write_at_home({".keras/models/m": b"m"}).end()
    assert downloads_on(machine) == MODEL | WEIGHTS | {".keras/models/m": b"m"}


def test_a_job_may_change_or_delete_a_download(machine):
    machine.start().write_at_home(MODEL | WEIGHTS).end()
    attempt = machine.start().write_at_home(changed := {".cache/huggingface/hub/models--a/refs/main": b"2"})
    (attempt.workspace.home / next(iter(WEIGHTS))).unlink()
    attempt.end()
    assert downloads_on(machine) == MODEL | changed


def test_a_damaged_download_is_left_out_whole_until_it_is_downloaded_again(machine):
    machine.start().write_at_home(MODEL | WEIGHTS).end()
    for path in machine.cached_files():
        if path.stat().st_size >= MIB and path.read_bytes()[:100] in DATA:
            path.write_bytes(b"damaged")
    assert downloads_on(machine) == WEIGHTS
    machine.start().write_at_home(MODEL).end()
    assert downloads_on(machine) == downloads_on(machine) == MODEL | WEIGHTS


def test_a_link_in_place_of_a_folder_of_downloads_is_not_followed(machine, tmp_path):
    (tmp_path / "owners/torch").mkdir(parents=True)
    (secret := tmp_path / "owners/torch/secret").write_text("secret")
    attempt = machine.start()
    (attempt.workspace.home / ".cache").symlink_to(tmp_path / "owners")
    attempt.downloads.keep(lambda: False)
    attempt.downloads.start_again()
    attempt.workspace.delete(f"home.harvester-{attempt.assignment.key.job}/.cache")
    assert downloads_on(machine) == {} and secret.exists()


def test_large_downloads_go_only_to_jobs_that_may_need_them(machine, monkeypatch):
    monkeypatch.setattr("harvester_agent.runner.cache.downloads._BYTES_FOR_ANY_JOB", MIB)
    machine.start().write_at_home(MODEL | (small := {".cache/torch/small": b"s"})).end()
    assert downloads_on(machine) == small
    for sign in ({"network": True}, {"env": {"HF_HUB_OFFLINE": "1"}}):
        assert downloads_on(machine, **sign) == MODEL | small


def test_a_model_is_given_only_together_with_the_weights_that_it_links_to(machine, monkeypatch):
    monkeypatch.setattr("harvester_agent.runner.cache.downloads._BYTES_FOR_ANY_JOB", MIB)
    hub = ".cache/huggingface/hub"
    files = {f"{hub}/blobs/ab/ab12": DATA, f"{hub}/blobs/cd/cd34": b"c", f"{hub}/models--a/config": b"{}"}
    attempt = machine.start().write_at_home(files)
    (attempt.workspace.home / hub / "models--a/weights").symlink_to("../blobs/ab/ab12")
    attempt.end()
    assert downloads_on(machine) == {f"{hub}/blobs/cd/cd34": b"c"}
    assert downloads_on(machine, network=True) == files | {f"{hub}/models--a/weights": DATA}


def test_downloads_count_against_the_size_of_the_cache(tmp_path):
    machine = Machine(tmp_path, size_bytes=6 * MIB)
    machine.start().write_at_home(MODEL).end()
    age(machine, 60)
    machine.start().write_at_home(WEIGHTS | {".cache/torch/huge": DATA + THIRD}).end()
    assert machine.cached_bytes() <= 6 * MIB and downloads_on(machine) == WEIGHTS
