"""Reads `--dependency`."""

import re
from typing import NamedTuple

from harvester.batch_files.slurm.command_line import shown
from harvester.errors import HarvesterError
from harvester.model import PARENTS_MAX, Condition, Milestone

_MILESTONES = {
    "after": Milestone.STARTED,
    "afterany": Milestone.ENDED,
    "afterburstbuffer": Milestone.ENDED,
    "afterok": Milestone.SUCCEEDED,
    "afternotok": Milestone.FAILED,
    "aftercorr": Milestone.SAME_TASK_SUCCEEDED,
}
_PARENT = re.compile(r"(?P<job>[0-9]{1,18})(?:_(?P<task>[0-9]{1,10})|_\*)?(?:\+(?P<minutes>[0-9]{1,6}))?")


class Dependencies(NamedTuple):
    conditions: tuple[Condition, ...] = ()
    is_any_enough: bool = False
    is_singleton: bool = False
    """The job waits for its user's earlier jobs of the same name."""


def read_dependencies(text: str) -> Dependencies:
    if text in ("", "0"):
        return Dependencies()
    if "," in text and "?" in text:
        raise HarvesterError("use either commas, for all of the jobs, or question marks, for any of them")
    parts = re.split("[,?]", text)
    is_singleton = "singleton" in parts
    if is_singleton and "?" in text:
        raise HarvesterError("singleton cannot be one of several choices; join it to the rest with a comma")
    conditions = tuple(each for part in parts if part != "singleton" for each in _conditions_in(part))
    if len(conditions) > PARENTS_MAX:
        raise HarvesterError(f"a job waits for up to {PARENTS_MAX} others; submit those as one array")
    return Dependencies(conditions, "?" in text, is_singleton)


def _conditions_in(part: str) -> list[Condition]:
    kind, *parents = ("afterany", part) if part[:1].isdigit() else part.split(":")
    if kind.lower() not in _MILESTONES:
        raise HarvesterError(
            f"'{shown(kind)}' is no kind of dependency; use {', '.join(_MILESTONES)} or singleton"
        )
    conditions = []
    for parent in parents or [""]:
        if not (found := _PARENT.fullmatch(parent)):
            raise HarvesterError(f"'{shown(parent)}' is not a job's number; write it like afterok:123:124")
        task = int(found["task"]) if found["task"] else None
        delay_s = 60.0 * int(found["minutes"] or 0)
        conditions.append(Condition(str(int(found["job"])), _MILESTONES[kind.lower()], task, delay_s))
    return conditions
