"""Brings back what one of Snakemake's jobs has made, and says why one has failed."""

import os
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from harvester.client.delivery import notices, steps
from harvester.client.delivery.plan import Result
from harvester.errors import HarvesterError
from harvester.formatting.text import printable, some_of
from harvester.jobs import changes
from harvester.membership.member import MemberFolder
from harvester.model import State
from harvester.protocol.messages import Done, Progress, Received
from harvester.protocol.rpc import RpcClient
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.manifest import Entry, Folder
from snakemake_executor_plugin_harvester.inputs import STATE_FOLDER
from snakemake_executor_plugin_harvester.rule_job import RuleJob

_LOG_BYTES_SHOWN = 4000


def deliver(channel: RpcClient, progress: Progress, job: RuleJob, root: Path, member: MemberFolder) -> None:
    """Delivers the declared files, and then any others that the job has written. Nothing is deleted."""
    if progress.files and progress.has_result:
        result = steps.read_result(channel, progress, [progress.files])
        named = (*job.logs, *(job.outputs if progress.job.state is State.DONE else ()))
        declared = {_place_of(each, root) for each in named}
        _deliver_declared(channel, result, declared, root, member)
        if progress.job.state is State.DONE:
            _deliver_others(channel, result, declared, root, member)
    channel.call(Received(progress.job.id, progress.retry_key), Done)


def ends_of_logs(job: RuleJob) -> str:
    """Returns the last lines of each log, under its name."""
    lines = []
    for log in filter(os.path.isfile, job.logs):
        with open(log, "rb") as file:
            file.seek(max(0, os.path.getsize(log) - _LOG_BYTES_SHOWN))
            text = file.read().decode(errors="replace")
        lines += [f"The end of {log}:", *(f"    {line}" for line in text.splitlines())]
    return "".join(f"\n{printable(line.expandtabs())}" for line in lines)


def _place_of(path: str, root: Path) -> bytes:
    return os.fsencode(Path(os.path.relpath(path, root)).as_posix())


def _top_among(path: bytes, tops: set[bytes]) -> bytes:
    """Returns the one of `tops` that holds the path, or else nothing."""
    while path and path not in tops:
        path = changes.parent_of(path)
    return path


def _deliver_declared(
    channel: RpcClient, result: Result, declared: set[bytes], root: Path, member: MemberFolder
) -> None:
    """Each file goes to its own folder, so that a link on the way there is followed, as Snakemake would."""
    tops = set(changes.outermost(declared))
    given_by_folder = _by_folder(result.given, tops)
    for folder, made in _by_folder(result.made, tops).items():
        target = root / os.fsdecode(folder)
        target.mkdir(parents=True, exist_ok=True)
        given = given_by_folder[folder]
        for name in (each for each in made if b"/" not in each and each not in given):
            disk.remove(target / os.fsdecode(name))  # An earlier run may have left a benchmark.
        plan = steps.deliver(channel, Result(result.job, given, made, ()), target.resolve(), member)
        if plan.conflicts:
            raise HarvesterError(
                f"{some_of(list(map(os.fsdecode, plan.conflicts)))} is in the way in {target}"
            )


def _by_folder(tree: changes.Tree, tops: set[bytes]) -> dict[bytes, dict[bytes, Entry]]:
    """Takes the `tops` and all that is in them, and gives each a path from the folder of its top."""
    by_folder: dict[bytes, dict[bytes, Entry]] = defaultdict(dict)
    for path, entry in tree.items():
        if top := _top_among(path, tops):
            folder = changes.parent_of(top)
            inner = path[len(folder) :].lstrip(b"/")
            by_folder[folder][inner] = replace(entry, path=inner)
    return by_folder


def _deliver_others(
    channel: RpcClient, result: Result, declared: set[bytes], root: Path, member: MemberFolder
) -> None:
    made: dict[bytes, Entry] = {}
    for path, entry in result.made.items():
        is_ours = _top_among(path, declared) or os.fsencode(STATE_FOLDER) in path.split(b"/")
        is_new = path not in result.given or not changes.has_same_content(entry, result.given[path])
        if is_new and not is_ours and not isinstance(entry, Folder):
            while path and path not in made:
                made[path] = result.made[path]
                path = changes.parent_of(path)
    made = dict(sorted(made.items()))
    given = {path: result.given[path] for path in made if path in result.given}
    plan = steps.deliver(channel, Result(result.job, given, made, ()), root, member)
    notices.report_surprises(plan, result.job)
