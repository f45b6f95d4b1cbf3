"""Runs a command as the one step of a new job, and acts as if it had run here."""

import os
import select
import shlex
import signal
import stat
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from tempfile import NamedTemporaryFile

import msgspec

from harvester.batch_files.plan import JobPlan
from harvester.batch_files.slurm.command_line import COMMAND_LINE, Setting
from harvester.batch_files.slurm.options import SBATCH_OPTIONS
from harvester.batch_files.slurm.reader import read_job
from harvester.client.batch_jobs.slurm_jobs import this_submitter
from harvester.client.batch_jobs.waiting import Waiter
from harvester.client.logs import JobLog
from harvester.client.submission import STDIN_BYTES_MAX
from harvester.client.watch import EventPrinter, follow
from harvester.errors import HarvesterError
from harvester.formatting.units import format_size
from harvester.host.terminal import notice
from harvester.membership.connect import ask
from harvester.protocol.messages import Cancel, Done
from harvester.sandbox.slurm import CommandError, options
from harvester.slurm_commands import planning
from harvester.slurm_commands.arguments import VERSION, Answered
from harvester.slurm_commands.connection import Connection

assert sys.platform != "win32"

_HELP = """\
Usage: srun [OPTIONS] COMMAND [ARGS...]
It takes the options of `sbatch --help` that say what a job needs, and those of a step, such as --label."""
_OF_THE_STEP_ONLY = ("input", "output", "error", "open-mode", "wait", "verbose")
"""sbatch has options with these names too, which mean something else."""
_OF_BOTH = ("ntasks", "cpus-per-task")
_REFUSED = {
    "pty": "there is no interactive job; submit `sbatch --wrap 'sleep 2h'`, and open a shell in that job "
    "with `harvester exec ID`",
    "x11": "a job has no screen; save its plots to files",
    "jobid": "to run a command inside a job, use `harvester exec ID -- COMMAND`",
    "immediate": "the pool cannot promise that; leave it out, and press Ctrl-C if the wait is too long",
    "test-only": "use `sbatch --test-only --wrap COMMAND`",
}
_FIRST_INPUT_S = 1.0


def run(words: Sequence[str]) -> int:
    given, command = _read_command_line(words)
    by_name = {option.name: option for option in SBATCH_OPTIONS if option.name not in _OF_THE_STEP_ONLY}
    of_the_job = {"job-name": os.path.basename(command[0])}
    of_the_job |= {name: value for name, value in given.items() if name in by_name}
    of_the_step = [
        f"--{name}={value}" if value else f"--{name}"
        for name, value in given.items()
        if name not in by_name or name in _OF_BOTH
    ]
    script = os.fsencode(f"#!/bin/sh\nexec srun {shlex.join((*of_the_step, *command))}\n")
    settings = [Setting(by_name[name], value, COMMAND_LINE) for name, value in of_the_job.items()]
    submitter = this_submitter()
    variables = {name: value for name, value in submitter.variables.items() if not name.startswith("SBATCH_")}
    job = read_job(script, None, (), settings, replace(submitter, variables=variables))
    stdin = b"" if "input" in given else _read_stdin()
    with Connection(persistent=True) as pool:
        with NamedTemporaryFile(prefix="srun-input-", buffering=0) as file:
            file.write(stdin)
            plan = _with_streams(planning.plan_for(job, pool), file.name if stdin else "")
            pool_id = planning.submit(plan, pool)
        return _follow(plan, pool_id, pool)


def _read_command_line(words: Sequence[str]) -> tuple[Mapping[str, str], list[str]]:
    try:
        given, command = options.parse(words)
    except CommandError as error:
        raise HarvesterError(f"{error}; see `srun --help`") from None
    if "version" in given or "help" in given:
        raise Answered(VERSION if "version" in given else _HELP)
    for name in _REFUSED.keys() & given:
        raise HarvesterError(f"--{name}: {_REFUSED[name]}")
    if not command:
        raise HarvesterError("No command given to execute.")
    return given, command


def _read_stdin() -> bytes:
    """Reads a file or a pipe to its end. A pipe that stays silent may never close, as under ssh."""
    try:
        kind = os.fstat(0).st_mode
    except OSError:
        return b""
    if stat.S_ISCHR(kind):
        return b""
    if not select.select([0], [], [], _FIRST_INPUT_S)[0]:
        notice("nothing has come on standard input, so the job's is empty; `--input FILE` gives it one")
        return b""
    data = sys.stdin.buffer.read(STDIN_BYTES_MAX + 1)
    if len(data) > STDIN_BYTES_MAX:
        raise HarvesterError(f"standard input is over {format_size(STDIN_BYTES_MAX)}; use --input FILE")
    return data


def _with_streams(plan: JobPlan, stdin: str) -> JobPlan:
    """Gives the job no log, since its output comes to this command."""
    (task,) = plan.tasks
    return replace(plan, tasks=(msgspec.structs.replace(task, stdin=stdin, stdout="", stderr=""),))


def _follow(plan: JobPlan, job: str, pool: Connection) -> int:
    """Relays the job's output until it has ended and its files are here. A signal cancels it."""
    interruptions: list[int] = []

    def cancel(number: int, _: object = None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C leaves at once.
        interruptions.append(128 + number)
        ask(Cancel(job), Done)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, cancel)
    events = EventPrinter(pool.channel, from_start=True)
    output = JobLog(pool.channel)
    for progress in follow(pool.channel, job):
        try:
            events.tell(progress, in_between=partial(output.catch_up, progress))
        except BrokenPipeError:
            output.mute()
            cancel(signal.SIGPIPE)
    assert plan.request.number is not None
    outcome = Waiter(pool.member).wait_for(plan.request.number)
    if output.is_wrong and not interruptions:
        raise HarvesterError(
            f"the job went back after it had printed lines; `harvester logs {job}` has those that count"
        )
    return next(iter(interruptions), 1 if outcome.exit_code is None else outcome.exit_code)
