"""What a stream whose reader has stalled costs other work, as a ratio of the times with and without it."""

import contextlib
import itertools
import select
import time
from collections.abc import Callable, Iterator
from statistics import median

from harness.lab import Lab
from harness.waiting import until
from harvester.client.job_files import Source, open_job_files
from harvester.client.streams import JobSocket
from harvester.ipc import messages as local
from harvester.membership.connect import connect
from harvester.model.streams import Files
from harvester.protocol import file_messages
from harvester.protocol.messages import OpenStream

_PAGES_ASKED_FOR = 32
_FILLING_S = 1.0
_JOB = f"head -c {2 * _PAGES_ASKED_FOR}M /dev/urandom > large; echo ready; exec sleep 3600"


def submit_ratio(lab: Lab, rounds: int = 16) -> float:
    lab.coordinator()
    lab.server("server", "--cpus", "2")
    job = _start_job(lab)

    def submit_s() -> float:
        began = time.perf_counter()
        lab.admin.remote_run("true").process.wait()
        took_s = time.perf_counter() - began
        assert lab.job().exit_code == 0
        return took_s

    return _ratio(lab, job, submit_s, rounds)


def eviction_ratio(lab: Lab, rounds: int = 16) -> float:
    """Times a job from its owner's return until it runs elsewhere. The stream is to that job."""
    lab.coordinator()
    agents = {name: lab.server(name) for name in ("one", "two")}
    job = _start_job(lab)

    def eviction_s() -> float:
        route = lab.route(job)
        agent = agents[route[-1][0]]
        began = time.perf_counter()
        agent.ask_agent(local.Pause(None))
        while len((view := lab.job(job)).attempts) == len(route) or view.state != "running":
            time.sleep(0.005)
        took_s = time.perf_counter() - began
        agent.ask_agent(local.Resume())
        lab.await_machine(agent.name, "available")
        return took_s

    return _ratio(lab, job, eviction_s, rounds)


def _start_job(lab: Lab) -> str:
    job = lab.admin.submit("sh", "-c", _JOB)
    lab.await_output(job, "ready")
    return job


def _ratio(lab: Lab, job: str, measure: Callable[[], float], rounds: int) -> float:
    measure()  # This warms the caches.
    samples: dict[bool, list[float]] = {False: [], True: []}
    # Evictions go back and forth between two machines, and in this order each kind gets both directions.
    for is_stalled in itertools.islice(itertools.cycle((False, True, True, False)), 2 * rounds):
        until(lambda: _is_at_work(lab, job), "the job to resume")
        with _stalled_stream(lab, job) if is_stalled else contextlib.nullcontext():
            time.sleep(_FILLING_S)
            samples[is_stalled].append(measure())
    return median(samples[True]) / median(samples[False])


def _is_at_work(lab: Lab, job: str) -> bool:
    with connect(lab.admin.folder.membership().endpoint) as channel, open_job_files(channel, job) as files:
        return files.source is Source.MACHINE


@contextlib.contextmanager
def _stalled_stream(lab: Lab, job: str) -> Iterator[None]:
    """Asks for far more of a file than all buffers on the way hold, and reads none of it."""
    with JobSocket(lab.admin.folder.membership().endpoint, OpenStream(job, Files())) as stream:
        questions = [
            file_messages.ReadFile(b"large", 0, 1 << 40),
            *[file_messages.NextPage()] * _PAGES_ASKED_FOR,
        ]
        stream.socket.sendall(b"".join(map(file_messages.encode, questions)))
        until(lambda: select.select([stream.socket], [], [], 0)[0], "the file to come")
        yield
