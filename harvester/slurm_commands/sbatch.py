"""Submits a batch script."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from harvester.batch_files.plan import JobPlan
from harvester.batch_files.slurm.command_line import Setting, parse_options
from harvester.batch_files.slurm.options import SBATCH_OPTIONS, Takes, Treatment
from harvester.batch_files.slurm.reader import BatchJob, read_job
from harvester.batch_files.slurm.script import SCRIPT_BYTES_MAX
from harvester.client.batch_jobs.records import Records
from harvester.client.batch_jobs.slurm_jobs import this_submitter
from harvester.client.batch_jobs.submitting import prepare
from harvester.errors import HarvesterError
from harvester.formatting.text import printable
from harvester.host.terminal import STDERR, STDOUT, print_line, write
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import Availability
from harvester.protocol.messages import ListMachines, Machines
from harvester.slurm_commands import planning, submitit_jobs
from harvester.slurm_commands.arguments import VERSION, Answered, Flag, help_text
from harvester.slurm_commands.connection import Connection
from harvester_checkpoint.store.blobs import StoreError

assert sys.platform != "win32"

_USAGE = "sbatch [OPTIONS] [SCRIPT [ARGS...]]"
_LATE_FILES_S = 0.5
"""A file that is named after the job is sent with it if it appears this soon after sbatch has returned."""
_INPUTS_OPEN_S = 5.0
"""The job starts after this long even if the submitter has gone silent."""
_PICKLES_S = 60.0
"""A job of submitit's waits this long for its pickle."""
_SENDING_S = 600.0
_LOOK_S = 0.02


def run(words: Sequence[str]) -> int:
    options, rest = parse_options(words)
    _answer_questions(options)
    path = rest[0] if rest else None
    is_wrapped = any(setting.option.name == "wrap" for setting in options)
    content = None if is_wrapped and not rest else _read_script(path)
    job = read_job(content, path, rest[1:], options, this_submitter())
    with Connection() as pool:
        plan = planning.plan_for(job, pool)
        number = plan.request.number
        assert number is not None
        if "test-only" in job.settings:
            return _test(plan, pool)
        plan, awaited = _with_open_inputs(plan, job, content or b"")
        pool_id = planning.submit(plan, pool)
    if "parsable" in job.settings:
        print_line(str(number))
    elif "quiet" not in job.settings:
        print_line(f"Submitted batch job {number}")
    if os.fork() == 0:
        _close_inputs_and_exit(plan, pool_id, pool.member, awaited)
    return _wait(number) if "wait" in job.settings else 0


def _answer_questions(options: Sequence[Setting]) -> None:
    names = {setting.option.name for setting in options}
    if "version" in names:
        raise Answered(VERSION)
    if names & {"help", "usage"}:
        flags = [
            Flag(option.name, option.letter, "VALUE" if option.takes is Takes.VALUE else "")
            for option in SBATCH_OPTIONS
            if option.treatment is Treatment.HONOURED
        ]
        rest = "These mean what they do in Slurm. Most others are passed over with a notice."
        raise Answered(f"{help_text(_USAGE, flags)}\n{rest}")


def _read_script(path: str | None) -> bytes:
    try:
        with open(0 if path is None else path, "rb", closefd=path is not None) as file:
            content = file.read(SCRIPT_BYTES_MAX + 1)
    except OSError as error:
        raise HarvesterError(f"Unable to open file {path}: {error.strerror}") from None
    if not content:
        raise HarvesterError("Batch script is empty!")
    return content


def _with_open_inputs(plan: JobPlan, job: BatchJob, script: bytes) -> tuple[JobPlan, list[str]]:
    """Leaves time for files that are named after the job. It also returns those that are known to come."""
    pattern = submitit_jobs.folder_pattern(script)
    if pattern is None:
        return replace(plan, request=plan.request.replace(inputs_open_s=_INPUTS_OPEN_S)), []
    request = plan.request.replace(inputs_open_s=_PICKLES_S + _SENDING_S)
    assert request.number is not None
    pickles = submitit_jobs.pickles_of(pattern, request.number, job.array.indices if job.array else None)
    return submitit_jobs.adapt(replace(plan, request=request), pattern), pickles


def _close_inputs_and_exit(plan: JobPlan, job: str, member: MemberFolder, awaited: list[str]) -> None:
    """Runs in a child that outlives sbatch. It drops its pipes, which a caller may read to their end."""
    try:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, STDOUT, STDERR):
            os.dup2(nothing, descriptor)
        time.sleep(0.0 if awaited else _LATE_FILES_S)
        deadline = time.monotonic() + _PICKLES_S
        for path in awaited:
            while not os.path.exists(path) and time.monotonic() < deadline:
                time.sleep(_LOOK_S)

        from harvester.client.batch_jobs.late_files import close_inputs

        with connect(member.membership().endpoint) as channel:
            close_inputs(channel, plan, job, member)
    except (HarvesterError, StoreError, OSError) as error:
        Records(member).leave_notice(
            f"job {plan.request.number} lacks any file that was made for it after sbatch returned: {error}"
        )
    finally:
        os._exit(0)


def _test(plan: JobPlan, pool: Connection) -> int:
    """Checks the job as a submission would, and names a machine that is large enough."""
    prepare(plan, pool.member)
    request = plan.request
    fitting = [
        machine
        for machine in pool.channel.call(ListMachines(), Machines).machines
        if machine.cpus >= request.cpus
        and machine.memory_bytes >= request.memory_bytes
        and machine.gpus >= request.gpus
    ]
    if not fitting:
        raise HarvesterError(
            "allocation failure: Requested node configuration is not available; see `sinfo -Nl`"
        )
    best = min(
        fitting, key=lambda each: (each.state is not Availability.AVAILABLE, each.busy_cpus - each.cpus)
    )
    start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(max(time.time(), request.not_before or 0)))
    line = (
        f"sbatch: Job {request.number} to start at {start} using {request.cpus} processors "
        f"on nodes {best.name} in partition {request.queue}"
    )
    write(STDERR, f"{printable(line)}\n".encode())
    return 0


def _wait(number: int) -> int:
    """Returns the highest exit code of the job's tasks, where one that was stopped counts as 1."""
    from harvester.client.batch_jobs.waiting import Waiter
    from harvester.slurm_commands.queries import Pool
    from harvester.slurm_commands.records import JobState
    from harvester.slurm_commands.selection import JobId

    Waiter(MemberFolder.for_commands()).wait_for(number)
    with Pool() as pool:
        records = pool.records([JobId(str(number), number)])
    return max(
        (0 if each.state is JobState.COMPLETED else each.exit_code or 1 for each in records), default=1
    )
