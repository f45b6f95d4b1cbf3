"""Shows, holds, releases and requeues jobs."""

import os
import time
from collections.abc import Callable, Sequence

from harvester.client.batch_jobs import background
from harvester.client.batch_jobs.records import Records
from harvester.errors import HarvesterError, RequestError
from harvester.protocol.messages import Done, Hold, Release, Retry
from harvester.slurm_commands import job_fields, layout, values
from harvester.slurm_commands.arguments import Arguments, Flag, UnknownJob, complain
from harvester.slurm_commands.job_fields import NULL
from harvester.slurm_commands.queries import ENDED_JOBS_STAY_S, HELD_BY_USER, Pool
from harvester.slurm_commands.records import JobState, Record, with_ranges
from harvester.slurm_commands.selection import JobId, Selection, read_ids

_USAGE = "scontrol show job [ID] | hold IDS | release IDS | requeue IDS"
_FLAGS = (
    Flag("details", "d", help="as without it"),
    Flag("oneliner", "o", help="one line for each job"),
)


def run(words: Sequence[str]) -> int:
    arguments = Arguments(_USAGE, _FLAGS, words)
    match [part for word in arguments.words for part in word.lower().split("=")]:
        case ["show", "job" | "jobs" | "jobid", *texts]:
            return _show(read_ids(texts), is_one_line=arguments.has("oneliner"))
        case [verb, *texts] if verb in _ACTIONS and texts:
            return _steer(_ACTIONS[verb], read_ids(text for text in texts if text != "jobid"))
    raise HarvesterError(f"that is not supported here; use {_USAGE}")


def _show(ids: tuple[JobId, ...], *, is_one_line: bool) -> int:
    with Pool() as pool:
        records = pool.records(ids, ended_since=time.time() - ENDED_JOBS_STAY_S)
    chosen = with_ranges(filter(Selection(ids=ids).admits, records))
    if ids and not chosen:
        raise UnknownJob
    texts = [
        " ".join(lines) if is_one_line else "\n   ".join(lines) + "\n" for lines in map(describe, chosen)
    ]
    layout.print_lines(texts or ["No jobs in the system"])
    return 0


def describe(job: Record) -> list[str]:
    array = f"ArrayJobId={job.number} ArrayTaskId={job.task_text} " if job.tasks else ""
    start = values.instant(job.started_at, "Unknown")
    end = values.instant(job_fields.expected_end(job), "Unknown")
    lines = [
        f"JobId={job.raw_id} {array}JobName={job.name}",
        f"UserId={job.user}",
        f"Account={job.detail('account', NULL)} QOS={job.detail('qos', NULL)}",
        f"JobState={job.state.name} Reason={job.reason} Dependency={job.detail('dependency', NULL)}",
        f"BatchFlag=1 ExitCode={job_fields.exit_code(job, of_step=job.has_started)}",
        f"RunTime={values.duration(job.run_s)} TimeLimit={job_fields.time_limit(job)}",
        f"SubmitTime={values.instant(job.submitted_at, 'Unknown')}",
        f"StartTime={start} EndTime={end}",
        f"Partition={job.partition}",
        f"NodeList={job.node_list or NULL}",
        f"NumNodes={job.nodes} NumCPUs={job_fields.total_cpus(job)} NumTasks={job.detail('ntasks', '1')}",
        f"TRES={job_fields.resource_list(job)}",
        f"MinCPUsNode={job.cpus} MinMemoryNode={values.size(job.memory_bytes)}",
        f"Command={job.detail('command', NULL)}",
        f"WorkDir={job.folder}",
        *([f"Comment={job.detail('comment')}"] if job.detail("comment") else []),
        f"StdErr={job.stderr or NULL}",
        f"StdOut={job.stdout or NULL}",
        f"HarvesterId={job.pool_id}",
    ]
    return [values.as_cell(line) for line in lines]


def _steer(act: Callable[[Pool, list[Record]], None], ids: tuple[JobId, ...]) -> int:
    exit_code = 0
    with Pool() as pool:
        for each in ids:
            records = pool.records([each])
            try:
                if not any(map(each.names, records)):
                    raise RequestError("Invalid job id specified")
                if not all(map(each.names, records)):
                    raise RequestError(f"Only a whole array can be named here, as {records[0].number},")
                act(pool, records)
            except RequestError as error:
                complain("scontrol", f"{error} for job {each.text}")
                exit_code = 1
    return exit_code


def _hold(pool: Pool, records: list[Record]) -> None:
    """As in Slurm, a job goes on if none of its tasks waits."""
    _check_is_alive(records)
    if any(record.state is JobState.PENDING for record in records):
        pool.channel.call(Hold(records[0].pool_id), Done)


def _release(pool: Pool, records: list[Record]) -> None:
    """The pool's release would also overlook a failed parent, which Slurm's does not."""
    _check_is_alive(records)
    if any(record.reason == HELD_BY_USER for record in records):
        pool.channel.call(Release(records[0].pool_id), Done)


def _requeue(pool: Pool, records: list[Record]) -> None:
    if not all(record.state.is_final for record in records):
        raise RequestError("Only a job that has ended can be requeued from outside; run scancel first")
    pool.channel.call(Retry(records[0].pool_id, os.urandom(16).hex()), Done)
    if Records(pool.member).job(records[0].number):
        background.follow_again(pool.member, records[0].number)


def _check_is_alive(records: list[Record]) -> None:
    if not any(record.state.is_alive for record in records):
        raise RequestError("Job has already finished")


_ACTIONS = {"hold": _hold, "uhold": _hold, "release": _release, "requeue": _requeue}
