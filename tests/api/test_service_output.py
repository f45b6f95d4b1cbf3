"""What the coordinator keeps of a service's output."""

from concurrent.futures import ThreadPoolExecutor

from harness.in_process_site import QUOTA_BYTES
from harvester.model import Role, Service
from harvester.protocol import messages
from harvester_coordinator.core.kinds.service import ATTEMPTS_KEPT
from harvester_coordinator.storage.gc import GarbageCollector


def test_only_the_output_of_the_latest_runs_is_listed_and_stays_on_the_disk(site):
    ada = site.enrol("ada")
    desk = site.enrol("desk", Role.AGENT)
    job = ada.submit(kind=Service())
    runs = 3 * ATTEMPTS_KEPT
    for run in range(runs):
        attempt = desk.start()
        desk.ask(messages.Append(attempt, "stdout", 0, b"%03d" % run))
        desk.finish(attempt, exit_code=1, output_bytes={"stdout": 3})
        ada.ask(messages.Hold(job))
        ada.ask(messages.Release(job))  # This ends the pause.

    with ThreadPoolExecutor(1) as workers:
        assert GarbageCollector(site.views, site.storage, workers, lambda _: None).sweep()
    progress = ada.ask(messages.Watch(job))
    (segments,) = progress.output_of_copies
    assert progress.output == segments
    printed = [
        int(ada.ask(messages.ReadOutput(job, 0, each.attempt, "stdout", 0, 3)).data) for each in segments
    ]
    assert printed == list(range(runs - ATTEMPTS_KEPT, runs))
    assert site.storage.output.bytes_by_job() == {job: 3 * ATTEMPTS_KEPT}


def test_the_home_drops_what_the_agent_has_dropped_and_frees_its_quota(site):
    ada = site.enrol("ada")
    desk = site.enrol("desk", Role.AGENT)
    job = ada.submit(kind=Service())
    attempt = desk.start()
    size = QUOTA_BYTES // 2
    for turn in range(10):
        kept_from = max(0, turn - 1) * size
        appended = desk.ask(messages.Append(attempt, "stdout", turn * size, b"%d" % turn * size, kept_from))
        assert appended.length == (turn + 1) * size

    def read(offset, length):
        return ada.ask(messages.ReadOutput(job, 0, attempt.attempt, "stdout", offset, length))

    assert read(0, 5) == messages.Output(b"", 8 * size)
    assert read(8 * size - 2, 4).data == b"88" and read(9 * size - 1, 2).data == b"89"
    # While the home was down, the agent has dropped output that it had never sent.
    assert desk.ask(messages.Append(attempt, "stdout", 50 * size, b"new", 50 * size)).length == 50 * size + 3
    assert read(50 * size, 3).data == b"new"
    assert site.storage.output.bytes_by_job()[job] < 100
    desk.finish(attempt, output_bytes={"stdout": 50 * size + 3})


def test_no_other_kind_of_job_loses_output(site):
    ada = site.enrol("ada")
    desk = site.enrol("desk", Role.AGENT)
    job = ada.submit()
    attempt = desk.start()
    desk.ask(messages.Append(attempt, "stdout", 0, b"first"))
    desk.ask(messages.Append(attempt, "stdout", 5, b"second", kept_from=5))
    assert ada.ask(messages.ReadOutput(job, 0, attempt.attempt, "stdout", 0, 11)).data == b"firstsecond"
