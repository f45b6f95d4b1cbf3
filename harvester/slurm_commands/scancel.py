"""Cancels jobs, or sends them a signal."""

import os
import signal
from collections.abc import Sequence

from harvester.errors import HarvesterError, RequestError
from harvester.model import Signal, SignalTarget
from harvester.protocol.messages import Cancel, Done, SendSignal
from harvester.slurm_commands.arguments import Arguments, Flag, complain
from harvester.slurm_commands.queries import Pool
from harvester.slurm_commands.records import JobState, read_states
from harvester.slurm_commands.selection import Selection, read_ids, targets_of

_FLAGS = (
    Flag("account", "A", "ACCOUNT", "only jobs of this account"),
    Flag("batch", "b", help="signal only the batch script's shell"),
    Flag("full", "f", help="signal the batch script and all that it has started"),
    Flag("me", help="only your jobs"),
    Flag("name", "n", "NAME", "only jobs with this name", ("jobname",)),
    Flag("nodelist", "w", "NODES", "only jobs on these machines"),
    Flag("partition", "p", "NAME", "only jobs in this partition"),
    Flag("quiet", "Q", help="as without it"),
    Flag("signal", "s", "SIGNAL", "send this to the job's steps, and do not cancel it"),
    Flag("state", "t", "STATE", "only jobs in this state"),
    Flag("user", "u", "USER", "only jobs of this user"),
    Flag("verbose", "v", help="say if a job is unknown or has ended"),
)
_FILTERS = ("account", "me", "name", "nodelist", "partition", "state", "user")


def run(words: Sequence[str]) -> int:
    arguments = Arguments("scancel [OPTIONS] [ID...]", _FLAGS, words)
    ids = read_ids(arguments.words)
    if not (ids or any(map(arguments.has, _FILTERS))):
        raise HarvesterError("No job identification provided")
    if step := next((each for each in ids if each.step), None):
        raise HarvesterError(f"one step cannot be reached here; name its job, {step.text.partition('.')[0]}")
    to_send = _signal_of(arguments)
    with Pool() as pool:
        selection = Selection(
            ids=ids,
            # A filter alone reaches only the caller's jobs, even for the admin.
            users=pool.users(arguments) or (() if ids else (pool.login,)),
            names=arguments.values("name"),
            partitions=arguments.items("partition"),
            accounts=arguments.items("account"),
            machines=arguments.items("nodelist"),
            states=read_states(arguments.items("state")) if arguments.has("state") else None,
        )
        states = (JobState.RUNNING,) if to_send else (JobState.RUNNING, JobState.PENDING)
        records = pool.records(ids)
        chosen = [record for record in records if record.state in states and selection.admits(record)]
        exit_code = 0
        for each in ids:
            named = [record for record in records if each.names(record) and not record.state.is_final]
            if to_send and not any(record.state is JobState.RUNNING for record in named):
                complain("scancel", f"Kill job error on job id {each.text}: Job is not running")
                exit_code = 1
            elif not named and arguments.has("verbose"):
                complain("scancel", f"Kill job error on job id {each.text}: Invalid job id specified")
        for target in targets_of(chosen, records):
            try:
                if to_send:
                    pool.channel.call(
                        SendSignal(target.job, os.urandom(16).hex(), to_send, target.tasks), Done
                    )
                else:
                    pool.channel.call(Cancel(target.job, target.tasks), Done)
            except RequestError as error:
                complain("scancel", f"Kill job error on job id {target.number}: {error}")
                exit_code = 1
    return exit_code


def _signal_of(arguments: Arguments) -> Signal | None:
    """Returns None if the jobs are to be cancelled, which SIGKILL means too."""
    text = arguments.value("signal")
    if text is None:
        return None
    wanted = text.upper().removeprefix("SIG")
    name = next((each.name for each in signal.Signals if wanted in (each.name[3:], str(each.value))), None)
    if name is None:
        raise HarvesterError(f"Unknown job signal: {text}")
    if name == "SIGKILL":
        return None
    if arguments.has("full"):
        return Signal(name, SignalTarget.ALL)
    return Signal(name, SignalTarget.MAIN if arguments.has("batch") else SignalTarget.STEPS)
