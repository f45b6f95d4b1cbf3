"""What the coordinator keeps of a service's output."""

from concurrent.futures import ThreadPoolExecutor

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
