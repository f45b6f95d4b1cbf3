"""Keeps programs running that submit jobs as others end, such as the one that works through a DAG.

Each driver is a process of its own, in the folder and with the variables of the command that started it. The
follower starts it again after a kill or a reboot, so it must keep its progress on disk. It hears of its jobs
through `waiting`.
"""

import os
from importlib import import_module

from msgspec import Struct

from harvester.client.batch_jobs import background
from harvester.client.batch_jobs.records import Records
from harvester.host import locks
from harvester.host.versioned_file import VersionedFile
from harvester.membership.member import MemberFolder

DRIVERS = {"dag": "harvester.client.batch_jobs.dag.detached"}
"""Maps each kind of driver to the module that has its function `drive(member, argument)`."""


class _Driver(Struct, frozen=True):
    kind: str
    argument: str
    folder: bytes
    variables: list[tuple[bytes, bytes]]
    """These and the folder are bytes, since they need not be UTF-8."""


def start(member: MemberFolder, name: str, kind: str, argument: str) -> None:
    """Has a driver run until its function returns or raises. `name` must be fit for a file's name."""
    member.make("batch-jobs")
    variables = [(os.fsencode(variable), os.fsencode(value)) for variable, value in os.environ.items()]
    _file_of(member, name).write(_Driver(kind, argument, os.getcwdb(), variables))
    Records(member).mark(f"{name}.driver")
    background.start_detached(member, name)
    background.ensure_running(member)


def is_unfinished(member: MemberFolder, name: str) -> bool:
    return (member.following / f"{name}.driver").exists()


def restart_stopped(member: MemberFolder) -> None:
    for entry in Records(member).entries():
        if (name := entry.removesuffix(".driver")) != entry:
            with locks.if_free(_file_of(member, name).path.with_suffix(".lock")) as is_stopped:
                pass
            if is_stopped:
                background.start_detached(member, name)


def run(member: MemberFolder, name: str) -> None:
    """Runs a driver in this process, unless it runs elsewhere. The user's next command tells of a failure."""
    file = _file_of(member, name)
    records = Records(member)
    with locks.if_free(file.path.with_suffix(".lock")) as is_ours:
        if not is_ours or not is_unfinished(member, name):
            return
        try:
            if driver := file.read():
                os.chdir(driver.folder)
                os.environ.clear()
                for variable, value in driver.variables:
                    os.environ[os.fsdecode(variable)] = os.fsdecode(value)
                import_module(DRIVERS[driver.kind]).drive(member, driver.argument)
        except Exception as error:
            records.leave_notice(f"{name} has stopped: {error}")
            raise
        finally:
            records.unmark(f"{name}.driver")
            file.path.unlink(missing_ok=True)


def _file_of(member: MemberFolder, name: str) -> VersionedFile[_Driver]:
    return VersionedFile(member.path / "batch-jobs" / f"{name}.driver", _Driver)
