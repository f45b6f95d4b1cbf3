"""Tells the user what a delivery has done."""

import os
from collections.abc import Collection

from harvester.client.delivery.plan import Plan
from harvester.client.delivery.trash import KEPT_DAYS
from harvester.formatting import units
from harvester.formatting.text import some_of
from harvester.host.terminal import notice
from harvester.jobs import changes
from harvester_checkpoint.store.manifest import Folder

_COPIES_TOLD = 20


def report_written(plan: Plan) -> None:
    written = [os.fsdecode(entry.path) for entry in plan.placed if not isinstance(entry, Folder)]
    if written:
        notice(f"brought back {units.count(len(written), 'file')}: {some_of(written)}")


def report_surprises(plan: Plan, job: str) -> None:
    """Tells of all that was deleted, kept, or put in another place than the job put it."""
    if plan.trash:
        placed = {entry.path for entry in plan.placed}
        verb = "replaced" if placed.issuperset(plan.deleted) else "deleted"
        notice(f"{verb} by the job: {_listed(plan.deleted)}; kept for {KEPT_DAYS} days in {plan.trash}")
    if plan.kept:
        notice(
            f"deleted by the job, and kept for the files in it that the job never had: {_listed(plan.kept)}"
        )
    if plan.differing:
        notice(f"left as they are here, though the job ran with other versions: {_listed(plan.differing)}")
    for path, beside in plan.copies[:_COPIES_TOLD]:
        notice(
            f"{os.fsdecode(path)} here is not what the job was given, so it is kept; "
            f"the job's copy is {os.fsdecode(beside)}"
        )
    if len(plan.copies) > _COPIES_TOLD:
        notice(f"so it is with {units.count(len(plan.copies) - _COPIES_TOLD, 'more file')}")
    if plan.conflicts:
        where = f"; all that it wrote is in {os.fsdecode(plan.side_folder)}" if plan.side_folder else ""
        deleted = f"; it deleted {_listed(plan.not_deleted)}" if plan.not_deleted else ""
        notice(
            f"none of job {job}'s changes were applied here, since they conflict with "
            f"local changes to {_listed(plan.conflicts)}{where}{deleted}"
        )
    home = changes.home_folder_of(job)
    if any(entry.path == home for entry in plan.placed):
        notice(f"what the job wrote under $HOME is in {os.fsdecode(home)}")


def report_clashes(makers: str, clashes: Collection[tuple[str, str]], count: int) -> None:
    paths = list(dict.fromkeys(path for path, _ in clashes))
    _, example = next(iter(clashes))
    notice(
        f"several {makers} wrote {some_of(paths)}, and each one's is kept under a name of its own, such as "
        f"{example}; the plain name has the first one's, and {count:,} more lie beside it"
    )


def _listed(paths: list[bytes]) -> str:
    return some_of([os.fsdecode(path) for path in changes.outermost(paths)])
