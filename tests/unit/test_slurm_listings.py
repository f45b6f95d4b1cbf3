"""The output of squeue, sacct, sinfo and scontrol, and the jobs that their filters choose."""

from dataclasses import replace
from datetime import datetime

import msgspec
import pytest

from harvester.errors import HarvesterError
from harvester.model import Availability, EndReason, State, Sweep
from harvester.model.views import AttemptView, JobView, MachineView, QueueView, TaskView
from harvester.slurm_commands import queries, sacct, scontrol, sinfo, squeue, submitit_jobs, values
from harvester.slurm_commands.records import JobState, Record, read_states
from harvester.slurm_commands.selection import Selection, read_ids, targets_of

JOB = Record(number=7, state=JobState.RUNNING, name="a long job name", user="ada", partition="short")
RUNNING = replace(JOB, started_at=1.0, run_s=65, machines=("desk",), time_limit_s=5400, cpus=2)
WAITING = replace(JOB, number=12, state=JobState.PENDING, name="sweep", at_once=2, reason="JobArrayTaskLimit")
ARRAY = [
    replace(WAITING, tasks=(1,), task_number=12, state=JobState.FAILED, exit_code=3, started_at=1.0),
    replace(WAITING, tasks=(2,), task_number=13, state=JobState.RUNNING, machines=("desk",), started_at=1.0),
    *(replace(WAITING, tasks=(index,), task_number=11 + index) for index in (3, 4, 5, 7)),
]
VIEW = JobView("ab", "x", "ada", State.RUNNING, "", None, 0.0, {}, [], number=7, started_at=1.0)


def queue_lines(records, *words):
    return squeue.listing(records, squeue.read_arguments(words))


def account_lines(records, *words):
    return sacct.listing(records, sacct.read_arguments(words))


def machine(name, state=Availability.AVAILABLE, busy_cpus=0):
    fixed = (4, 8 << 30, "linux", "x86_64", "3.11", False, "bubblewrap", False, 0, (), "1")
    return MachineView(name, state, "in use", busy_cpus, *fixed, busy_cpus=busy_cpus)


def test_squeue_joins_the_waiting_tasks_and_lists_them_first():
    assert queue_lines([RUNNING, *ARRAY[1:]]) == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        "      12_[3-5,7%2]     short    sweep      ada PD       0:00      1 (JobArrayTaskLimit)",
        "                 7     short a long j      ada  R       1:05      1 desk",
        "              12_2     short    sweep      ada  R       0:00      1 desk",
    ]


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        (("-ho", "%i|%5j|%.4C|%l|%L"), ["7|a lon|   2|1:30:00|1:28:55"]),
        (("--noheader", "--form=id=%A\t%T"), ["id=7\tRUNNING"]),
        (("-O", "JobID:4,Name:.3|,State:"), ["JOBINAM|STATE", "7   a l|RUNNING"]),
        (("-hO", "username,numcpus"), ["ada                 2                   "]),
    ],
)
def test_squeue_follows_a_format(words, lines):
    assert queue_lines([RUNNING], *words) == lines


def test_squeue_sorts_numbers_as_numbers():
    assert queue_lines([RUNNING, *ARRAY[1:3]], "-hr", "-o%i", "-S-i") == ["12_3", "12_2", "7"]


def test_sacct_gives_a_job_and_its_batch_step_in_fixed_columns():
    assert account_lines([replace(RUNNING, state=JobState.TIMEOUT)]) == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        "7            a long jo+      short                     2    TIMEOUT      0:0 ",
        "7.batch           batch                                2  CANCELLED     0:15 ",
    ]


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        (("-bXnP",), ["12_1|FAILED|3:0", "12_2|RUNNING|0:0", "12_[3-5,7%2]|PENDING|0:0"]),
        (("-Xp", "-o", "jobidraw", "--delimiter=,"), ["JobIDRaw,", "12,", "13,", "12,"]),
        (("-Xn", "--format=jobid%5,stat%-8"), [" 12_1 FAILED   ", " 12_2 RUNNING  ", "12_[+ PENDING  "]),
        (("-nP", "-j12.batch", "-ojobid"), ["12_1.batch", "12_2.batch"]),
    ],
)
def test_sacct_follows_a_format(words, lines):
    assert account_lines(ARRAY, *words) == lines


def test_sacct_gives_memory_in_the_unit_that_is_asked_for():
    job = replace(RUNNING, state=JobState.OUT_OF_MEMORY, peak_memory_bytes=1_600_000, memory_bytes=1536 << 20)
    words = ("-nP", "-o", "State,ExitCode,ReqMem,MaxRSS")
    assert account_lines([job], *words) == ["OUT_OF_MEMORY|0:125|1.50G|", "OUT_OF_MEMORY|0:125||1562K"]
    assert account_lines([job], *words, "--units=M")[1].endswith("|1.53M")


def test_a_name_can_start_no_line_and_no_column():
    job = replace(RUNNING, name="a|b\n\x1b[2J")
    assert account_lines([job], "-XnP", "-o", "JobName,State") == ["a\\x7cb\\n\\x1b[2J|RUNNING"]
    assert queue_lines([job], "-ho", "%j|%t") == ["a\\x7cb\\n\\x1b[2J|R"]
    assert scontrol.describe(job)[0] == "JobId=7 JobName=a|b\\n\\x1b[2J"


@pytest.mark.parametrize(
    ("attempt", "problem"),
    [
        (lambda: queue_lines([], "--frobnicate"), "--frobnicate not recognized"),
        (lambda: queue_lines([], "12"), "Unrecognized option: 12"),
        (lambda: queue_lines([], "-o", "%9"), "Invalid format specification"),
        (lambda: queue_lines([], "-O", "jobidd"), "did you mean jobid"),
        (lambda: account_lines([], "-o", "Elapsd"), "did you mean elapsed"),
        (lambda: account_lines([], "--units=X"), "Invalid unit"),
        (lambda: squeue.read_arguments(["-u", ""]).items("user"), "empty list"),
        (lambda: read_states(["runing"]), "Invalid job state"),
        (lambda: values.read_instant("someday", 0), "Invalid time"),
        *((lambda text=text: read_ids([text]), "Invalid job id") for text in ("", ",", "x", "1_", "1_[3-1]")),
    ],
)
def test_bad_input_is_refused(attempt, problem):
    with pytest.raises(HarvesterError, match=problem):
        attempt()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now-2days", datetime(2025, 3, 8, 15)),
        ("midnight", datetime(2025, 3, 10)),
        ("2025-01-31T14:00", datetime(2025, 1, 31, 14)),
        ("09:30", datetime(2025, 3, 10, 9, 30)),
        ("0301", datetime(2025, 3, 1)),
        ("03/01/24", datetime(2024, 3, 1)),
    ],
)
def test_the_times_that_select_jobs(text, expected):
    assert values.read_instant(text, datetime(2025, 3, 10, 15).timestamp()) == expected.timestamp()


@pytest.mark.parametrize(
    ("ids", "filters", "tasks"),
    [
        ("12", {}, [None]),
        ("12_[2-4,7]", {}, [Sweep(((2, 3, 1), (7, 1, 1)))]),
        ("14", {}, [Sweep(((3, 1, 1),))]),
        ("12", {"states": read_states(["R"])}, [Sweep(((2, 1, 1),))]),
        ("12_99", {}, []),
        ("7_1", {}, []),
        ("12", {"names": ["other"]}, []),
        ("12", {"states": read_states(["SUSPENDED"])}, []),
    ],
)
def test_a_request_reaches_only_what_every_filter_admits(ids, filters, tasks):
    records = [RUNNING, *ARRAY]
    selection = Selection(ids=read_ids([ids]), **filters)
    chosen = [record for record in records if record.state.is_alive and selection.admits(record)]
    assert [target.tasks for target in targets_of(chosen, records)] == tasks


@pytest.mark.parametrize("state", [state for state in State if not state.is_final])
def test_an_evicted_job_is_only_ever_pending_or_running(state):
    view = msgspec.structs.replace(VIEW, state=state, attempts=[AttemptView("desk", EndReason.OWNER, 1)])
    assert queries.job_record(view, "ada").state.is_alive


@pytest.mark.parametrize(
    ("ended_by", "state"),
    [("time", JobState.TIMEOUT), ("memory", JobState.OUT_OF_MEMORY), ("environment", JobState.FAILED)],
)
def test_an_end_shows_only_once_the_files_are_here(ended_by, state):
    task = TaskView(4, {}, State.FAILED, started_at=1.0, ended_at=2.0, ended_by=EndReason(ended_by))
    record = queries.task_record(queries.job_record(VIEW, "ada"), task, 3)
    assert (record.id, record.raw_id, record.state) == ("7_4", 11, state)
    assert queries.undelivered(record).state is JobState.COMPLETING


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        (
            (),
            [
                "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
                "default*     up   infinite      2   idle a,c",
                "default*     up   infinite      1   resv b",
                "gpu          up    2:00:00      1    mix g",
            ],
        ),
        (("-sh", "-p", "default"), ["default*     up   infinite          0/2/1/3 a,b,c"]),
        (
            ("-Nh", "-t", "mix,resv"),
            ["b              1  default* resv  ", "g              1       gpu mix   "],
        ),
        (("-ho", "%C"), ["1/11/4/16"]),
    ],
)
def test_sinfo_groups_the_machines_that_look_alike(words, lines):
    machines = [machine("a"), machine("b", Availability.OWNER), machine("c"), machine("g", busy_cpus=1)]
    queues = [QueueView("default"), QueueView("gpu", 7200, ("g",))]
    assert sinfo.listing(machines, queues, sinfo.read_arguments(words)) == lines


def test_submitits_script_tells_which_pickles_will_come():
    script = b"#!/bin/bash\nsrun --unbuffered /v/bin/python -u -m submitit.core._submit '/my logs/%j'\n"
    pattern = submitit_jobs.folder_pattern(script)
    assert str(submitit_jobs.top_folder(pattern)) == "/my logs"
    assert submitit_jobs.pickles_of(pattern, 5, None) == ["/my logs/5/5_submitted.pkl"]
    assert submitit_jobs.pickles_of(pattern, 5, [0]) == ["/my logs/5_0/5_0_submitted.pkl"]
    assert submitit_jobs.folder_pattern(b"#!/bin/bash\n# python -m submitit.core._submit logs\n") is None
