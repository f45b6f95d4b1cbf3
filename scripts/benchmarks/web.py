"""The web page in a real Chromium: how soon it shows things, and what it costs the pool."""

import contextlib
import os
import random
import time
from collections.abc import Callable
from statistics import median

from benchmarks.crowds import scripted_agents
from harness.lab import Lab
from harness.web import Web, chromium
from harvester.membership.connect import connect
from harvester.model import JobSpec
from harvester.protocol import messages
from harvester.protocol.transfer import Transfer, lengths
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import digest_of

MACHINES = 1000
JOBS = 100_000
OPEN_PAGES = 20
_ADDRESSES = ("#/", "#/jobs", "#/machines", "#/users", "#/jobs/last")
_SHOWS = "text => document.querySelector('main').textContent.includes(text)"


def change_s(lab: Lab) -> float:
    """Returns the longest of twenty waits from a job's submission until the list of jobs has it."""
    lab.coordinator()
    web = Web(lab.admin)
    samples = []
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{web.url}#/jobs")
        page.wait_for_function(_SHOWS, arg="No jobs yet")
        for number in range(20):
            time.sleep(random.uniform(0.2, 1))
            began = time.perf_counter()
            web.submit("true", name=f"change {number}.")
            page.wait_for_function(_SHOWS, arg=f"change {number}.")
            samples.append(time.perf_counter() - began)
    return max(samples)


def load_s(lab: Lab) -> dict[str, float]:
    """Returns for each page of a large pool the median time until a new tab shows all of its data."""
    lab.coordinator()
    _queue_jobs(lab)
    web = Web(lab.admin)
    last_to_appear = {
        "#/": ".map a",
        "#/jobs": "tbody tr",
        "#/jobs?search=sample+77": "tbody tr",
        "#/jobs/last": "[aria-label=History] tbody tr",
        "#/machines": "tbody tr",
        "#/users": "tbody tr",
    }
    with scripted_agents(lab, MACHINES), chromium() as browser:

        def once(address: str, selector: str) -> float:
            page = browser.new_page()
            began = time.perf_counter()
            page.goto(web.url + address, wait_until="commit")
            page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
            took_s = time.perf_counter() - began
            page.close()
            return took_s

        return {each[0]: median(once(*each) for _ in range(5)) for each in last_to_appear.items()}


def beside_pages(lab: Lab, measure: Callable[[Lab], float], pages: int) -> float:
    """Takes a measurement while this many pages are open and live.

    A browser and its server are on their user's own machine, so here they have one core between them, and
    the pool has the others.
    """
    with contextlib.ExitStack() as stack:
        cores = os.sched_getaffinity(0)
        stack.callback(os.sched_setaffinity, 0, cores)
        pools_cores = cores - {max(cores)}
        os.sched_setaffinity(0, pools_cores)
        lab.coordinator()
        os.sched_setaffinity(0, cores - pools_cores)
        browser = stack.enter_context(chromium())
        web = Web(lab.admin)
        os.sched_setaffinity(0, pools_cores)
        web.submit("true", gpus=1)
        for number in range(pages):
            page = browser.new_page()
            page.goto(web.url + _ADDRESSES[number % len(_ADDRESSES)])
            page.wait_for_selector("main .card")
            assert not page.evaluate("document.hidden")
        return measure(lab)


def _queue_jobs(lab: Lab) -> None:
    """They ask for a GPU, so that the scripted machines are never told to run one."""
    chunks: dict[bytes, bytes] = {}

    def keep(data: bytes) -> bytes:
        chunks[digest_of(data)] = data
        return digest_of(data)

    inputs = manifest.dump(manifest.Manifest(), keep)
    submissions = (
        messages.Submit(f"{number:032x}", JobSpec(("true",), inputs, name=f"sample {number}", gpus=1))
        for number in range(JOBS)
    )
    with connect(lab.admin.folder.membership().endpoint) as channel:
        Transfer(channel).upload(lengths(inputs), chunks.__getitem__)
        assert sum(1 for _ in channel.call_all(submissions, messages.Submitted)) == JOBS
