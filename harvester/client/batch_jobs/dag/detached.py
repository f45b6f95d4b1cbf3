"""Runs a DAG in the background, under a name such as `dag-12` that `wait` and `cancel` accept."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from harvester.client.batch_jobs import drivers
from harvester.client.batch_jobs.waiting import Waiter
from harvester.errors import HarvesterError, Unreachable
from harvester.host.terminal import notice
from harvester.host.versioned_file import VersionedFile
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder

_NAME = re.compile(r"dag-[0-9]{1,18}")
_CANCELLED = 137
_OWN_FAILURE = 125
_LINES_KEPT = 40
_LOOK_S = 0.05
_RETRY_S = 5.0


class _Record(Struct):
    """Only the driver changes this, once it has been written."""

    file: str
    has_started: bool = False
    exit_code: int | None = None
    lines: list[str] = []
    """These are the last things that the run has had to tell."""


def is_name(word: str) -> bool:
    return bool(_NAME.fullmatch(word))


def start(member: MemberFolder, file: str, number: int) -> str:
    """Returns the DAG's name once its driver has the DAG's lock."""
    name = f"dag-{number}"
    member.make("batch-jobs")
    _cancel_mark(member, name).unlink(missing_ok=True)
    _file_of(member, name).write(_Record(file))
    drivers.start(member, name, "dag", name)
    record = _await(member, name, lambda record: record.has_started)
    if not record.has_started:
        raise HarvesterError("; ".join(record.lines[-1:]) or f"{file} has not started; submit it without -d")
    return name


def wait(member: MemberFolder, name: str) -> int:
    record = _await(member, name, lambda _: False)
    for line in record.lines:
        notice(line)
    if record.exit_code is None:
        raise HarvesterError(f"{name} has stopped before its end; submit {record.file} again to go on")
    return record.exit_code


def cancel(member: MemberFolder, name: str) -> None:
    record = _read(member, name)
    if record.exit_code is not None:
        raise HarvesterError(f"{name} has ended already")
    _cancel_mark(member, name).touch()
    notice(f"cancelling {name}; `harvester wait {name}` says when its jobs have stopped")


def drive(member: MemberFolder, name: str) -> None:
    """The follower calls this in a process of its own, and again if that is killed."""
    from harvester.client.batch_jobs.dag.driver import run_dag
    from harvester.client.batch_jobs.dag.node_jobs import NodeJobs
    from harvester.client.batch_jobs.dag.run import Session

    record = _read(member, name)

    def tell(line: str) -> None:
        record.lines = [*record.lines, line][-_LINES_KEPT:]
        _file_of(member, name).write(record, durable=False)

    def on_start() -> None:
        record.has_started = True
        _file_of(member, name).write(record)

    def cancel_code() -> int:
        return _CANCELLED if _cancel_mark(member, name).exists() else 0

    while record.exit_code is None:
        try:
            with connect(member.membership().endpoint, persistent=True) as channel:
                session = Session(NodeJobs(channel, member, Waiter(member)), tell)
                number = int(name.removeprefix("dag-"))
                record.exit_code = run_dag(record.file, session, number, cancel_code, on_start)
        except Unreachable:  # After a reboot, the network may not be up yet.
            time.sleep(_RETRY_S)
        except (HarvesterError, OSError) as error:
            tell(str(error))
            record.exit_code = _OWN_FAILURE
    _file_of(member, name).write(record)


def _await(member: MemberFolder, name: str, is_enough: Callable[[_Record], bool]) -> _Record:
    """Returns the record once it is enough, or once the driver has ended."""
    waiter = Waiter(member)
    while drivers.is_unfinished(member, name) and not is_enough(_read(member, name)):
        waiter.wait_for_any((), _LOOK_S)  # This restarts the follower, and so the driver, if it has died.
    return _read(member, name)


def _read(member: MemberFolder, name: str) -> _Record:
    if (record := _file_of(member, name).read()) is None:
        raise HarvesterError(f"there is no {name} here; a DAG is known only where it was submitted")
    return record


def _file_of(member: MemberFolder, name: str) -> VersionedFile[_Record]:
    return VersionedFile(member.path / "batch-jobs" / f"{name}.dag", _Record)


def _cancel_mark(member: MemberFolder, name: str) -> Path:
    return member.path / "batch-jobs" / f"{name}.cancel"
