"""What the coordinator's handlers answer about jobs, their output and their items."""

import pytest

from harness.in_process_site import QUOTA_BYTES
from harvester.errors import RequestError
from harvester.model import Array, Call, Calls, ItemResult, JobSpec, Role, Sweep
from harvester.protocol import messages
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import digest_of, split_bytes

KEY = "ab" * 16


def test_a_submission_that_is_sent_twice_makes_one_job(ada):
    request = messages.Submit(KEY, JobSpec(("job",), ada.upload({})))
    assert ada.ask(request).job == ada.ask(request).job
    assert len(ada.ask(messages.ListJobs()).jobs) == 1


def test_a_job_is_accepted_only_once_all_of_its_files_are_there(ada):
    chunks = []
    listed = manifest.Manifest((manifest.File(b"data", split_bytes(b"content")),))
    inputs = manifest.dump(listed, lambda data: chunks.append(data) or digest_of(data))
    request = messages.Submit(KEY, JobSpec(("job",), inputs))
    ada.ask(messages.PutChunks(None, chunks))
    with pytest.raises(RequestError, match="not at the coordinator"):
        ada.ask(request)
    assert ada.ask(messages.ListJobs()).jobs == []
    ada.ask(messages.PutChunks(None, [b"content"]))
    assert ada.state_of(ada.ask(request).job) == "queued"


def test_a_fetch_that_a_retry_has_overtaken_does_not_count_for_the_new_result(site, ada, agent):
    job = ada.submit()
    agent.finish(agent.start(), {"result": b"half"}, exit_code=1)
    fetched = ada.ask(messages.Watch(job))
    ada.ask(messages.Retry(job, KEY))
    agent.finish(agent.start(), {"result": b"whole"})

    ada.ask(messages.Received(job, fetched.retry_key))
    assert site.views.jobs[job].received_at is None
    ada.ask(messages.Received(job, ada.ask(messages.Watch(job)).retry_key))
    assert site.views.jobs[job].received_at is not None


def test_an_upload_past_the_quota_is_refused_at_its_first_message(ada, eve):
    with pytest.raises(RequestError, match="quota"):
        ada.ask(messages.PutChunks(None, [b"first"], upload_bytes=QUOTA_BYTES + 1))
    ada.ask(messages.PutChunks(None, [bytes(QUOTA_BYTES)]))
    with pytest.raises(RequestError, match="quota"):
        ada.ask(messages.PutChunks(None, [b"more"]))
    eve.ask(messages.PutChunks(None, [b"more"]))


def test_last_is_each_users_own_newest_job_that_they_have_not_forgotten(ada, eve):
    older = ada.submit()
    newer = ada.submit()
    eve.submit()
    assert ada.ask(messages.Watch("last")).job.id == newer
    with pytest.raises(RequestError, match="has not ended"):
        ada.ask(messages.Forget("last"))
    ada.ask(messages.Cancel("last"))
    ada.ask(messages.Forget("last"))
    assert ada.ask(messages.Watch("last")).job.id == older
    with pytest.raises(RequestError, match="ada ran `harvester forget`"):
        ada.ask(messages.Watch(newer))


def test_a_long_list_of_jobs_comes_in_pages(ada):
    spec = JobSpec(("job",), ada.upload({}))
    submitted = [ada.ask(messages.Submit(f"{number:08x}", spec)).job for number in range(201)]
    first = ada.ask(messages.ListJobs())
    second = ada.ask(messages.ListJobs(before=first.more_before))
    assert [job.id for job in (*first.jobs, *second.jobs)] == submitted[::-1]
    assert second.jobs and second.more_before is None


def test_output_that_is_sent_twice_is_kept_once_and_comes_with_the_result(site, ada, agent):
    job = ada.submit()
    attempt = agent.start()
    for offset, data, length in ((0, b"one ", 4), (0, b"one ", 4), (4, b"two", 7)):
        assert agent.ask(messages.Append(attempt, "stdout", offset, data)).length == length
    agent.finish(attempt, {"answer": b"42"}, exit_code=3, output_bytes={"stdout": 7})

    progress = ada.ask(messages.Watch(job))
    assert (progress.job.state, progress.job.exit_code) == ("failed", 3)
    assert ada.ask(messages.ReadOutput(job, 0, 1, "stdout", 0, 7)).data == b"one two"
    result = site.storage.chunks.read_manifest(ada.key.hex(), progress.files)
    assert [entry.path for entry in result.entries] == [b"answer"]
    assert ada.download(b"42") == b"42"


def test_a_retry_that_is_sent_twice_runs_the_job_once_more(ada, agent):
    job = ada.submit()
    agent.finish(agent.start(), exit_code=1)
    ada.ask(messages.Retry(job, KEY))
    agent.finish(agent.start(), exit_code=2)
    ada.ask(messages.Retry(job, KEY))
    assert ada.ask(messages.Watch(job)).job.exit_code == 2
    assert not agent.report().start


def test_a_rank_or_an_item_that_a_job_lacks_is_named(ada):
    plain = ada.submit()
    array = ada.submit(kind=Array(Sweep(((1, 3, 1),))))
    for request, complaint in (
        (messages.Watch(plain, task=1), "has no rank 1"),
        (messages.Watch(plain, label=1), "is no array"),
        (messages.Watch(array, label=4), "has no task 4"),
    ):
        with pytest.raises(RequestError, match=complaint):
            ada.ask(request)


def test_an_executors_calls_reach_a_worker_and_their_results_come_back_once(site, ada, agent):
    job = ada.submit(kind=Calls())
    calls = messages.SubmitCalls(job, 0, [Call(b"the call")], total=1)
    ada.ask(calls)
    ada.ask(calls)
    worker = agent.start()
    batch = agent.ask(messages.GetBatch(worker, 1, [], wants=5))
    assert (batch.items, batch.calls) == ([0], [Call(b"the call")])

    result = ItemResult(0, inline={"value": b"the value"})
    agent.ask(messages.GetBatch(worker, 2, [result], wants=0))
    with pytest.raises(RequestError, match="is another's"):
        site.admin.ask(messages.GetResults(job, [], 1, 0))
    (returned,) = ada.ask(messages.GetResults(job, [], 1, 0)).results
    assert returned.inline == result.inline
    assert ada.ask(messages.GetResults(job, [0], 1, 0)).results == []


def test_two_machines_cannot_share_a_name(site, agent):
    agent.report()
    twin = site.enrol("twin", Role.AGENT)
    twin.name = agent.name
    with pytest.raises(RequestError, match="another machine is called desk"):
        twin.report()


def test_a_reservation_for_a_mistyped_user_is_refused_with_a_suggestion(site, ada):
    with pytest.raises(RequestError, match=r"no user or group 'adda'.*ada"):
        site.admin.ask(messages.Reserve(KEY, "adda", 0, 1, count=1))
