"""The pages of an array's tasks."""

import pytest

from harvester.errors import RequestError
from harvester.model import INLINE_BYTES_MAX, Array, ItemResult, Sweep
from harvester.protocol import messages


def test_tasks_are_listed_by_their_numbers_whether_they_have_ended_or_not(ada, agent):
    job = ada.submit(kind=Array(Sweep(((10, 1_000_000, 10),))))
    agent.finish(agent.start(), exit_code=3)
    page = ada.ask(messages.ListTasks(job, limit=1))
    assert page.size == 1_000_000
    assert [(each.task, each.state, each.exit_code, each.machine) for each in page.tasks] == [
        (10, "failed", 3, "desk")
    ]
    last = ada.ask(messages.ListTasks(job, 999_998)).tasks
    assert [(each.task, each.state, each.run_s) for each in last] == [
        (9_999_990, "queued", None),
        (10_000_000, "queued", None),
    ]


def test_a_page_that_large_outputs_cut_short_calls_no_ended_task_queued(site, ada):
    job = ada.submit(kind=Array(Sweep(((1, 300, 1),))))
    output = {"stdout": bytes(INLINE_BYTES_MAX)}
    site.storage.items.add_results(job, [ItemResult(item, inline=output) for item in range(300)])
    tasks = ada.ask(messages.ListTasks(job)).tasks
    assert 0 < len(tasks) < 300
    assert {each.state for each in tasks} == {"done"}


def test_the_tasks_that_a_cancelled_array_never_started_are_cancelled(ada):
    job = ada.submit(kind=Array(Sweep(((1, 500, 1),))))
    ada.ask(messages.Cancel(job))
    assert ada.ask(messages.ListTasks(job, 499)).tasks[0].state == "cancelled"


def test_a_single_job_has_no_table(ada):
    with pytest.raises(RequestError, match="is no array"):
        ada.ask(messages.ListTasks(ada.submit()))
