"""Converts a database from the format of an earlier release. Tables that it lacks are created afterwards."""

import json
import re
import sqlite3
from collections.abc import Callable

from harvester.errors import HarvesterError
from harvester.model.migrations import Document, rename, upgrade_checkpoint, upgrade_result, upgrade_spec

FORMAT = 4
"""This is the database's version. It also covers the chunks and the output."""

_USER_HOLD = re.compile(r"(?P<by>.+?) has put it on hold; ")


def check_format(database: str, version: int, *, oldest: int) -> None:
    if version < oldest:
        raise HarvesterError(f"{database} has format {version}, which no release of Harvester has used")
    if version > FORMAT:
        raise HarvesterError(f"{database} is from a newer Harvester (format {version}); upgrade this one")


def _from_format_3(connection: sqlite3.Connection) -> None:
    """Turns what format 3 implied by flags and sentences into tagged fields."""
    tables = {
        table: {key: json.loads(body) for key, body in connection.execute(f"SELECT id, body FROM {table}")}
        for table in ("jobs", "tasks", "tallies", "machines")
    }
    jobs = tables["jobs"]
    for job in jobs.values():
        upgrade_spec(job["spec"])
        rename(job, came_at="queued_at", inherited="parent_outputs")
        _upgrade_parents(job, jobs)
    for task in tables["tasks"].values():
        _upgrade_task(task, jobs[task["job"]])
    for ledger in tables["tallies"].values():
        _upgrade_hold_and_history(ledger, jobs[ledger["id"]])
        rename(ledger, harvest="merged_output", may_share="may_be_batched", proofs_due="quick_items_needed")
        rename(ledger["waiting"], runs="ranges")
    for machine in tables["machines"].values():
        machine["info"]["capabilities"] = [["Python", machine["info"]["python"]]]
    for table, documents in tables.items():
        rows = ((json.dumps(document), key) for key, document in documents.items())
        connection.executemany(f"UPDATE {table} SET body = ? WHERE id = ?", rows)


def _upgrade_parents(job: Document, jobs: dict[str, Document]) -> None:
    failures = job.pop("blames", {})
    job["unmet_conditions"] = [
        {
            "condition": {"job": parent},
            "failure": failures.get(parent, ""),
            "is_inherited": parent in failures and parent in jobs and jobs[parent].get("finished_at") is None,
        }
        for parent in job.pop("awaits", [])
    ]


def _upgrade_task(task: Document, job: Document) -> None:
    for checkpoint in filter(None, (*task["checkpoints"], *(each["base"] for each in task["attempts"]))):
        rename(checkpoint, parcel="snapshot")
        upgrade_checkpoint(checkpoint["snapshot"], job["spec"])
    if result := task["result"]:
        rename(result, parcel="snapshot")
        upgrade_result(result["snapshot"])
    for attempt in task["attempts"]:
        rename(attempt, passage="migration_stats", at_work_since="restored_at", clocked_at="charged_at")
    rename(task, periodic="saves_periodically", suspicion="post_resume_failure")
    _upgrade_hold_and_history(task, job)

    rank = {"verdict": task.pop("verdict")}
    item = {"number": task.pop("item"), "must_be_alone": task.pop("must_be_alone"), "vote": task.pop("vote")}
    worker = {
        "batch": task.pop("hand"),
        "sequence": task.pop("turn"),
        "is_dismissed": task.pop("is_dismissed"),
    }
    match job["spec"].get("kind", {}).get("type"):
        case "gang":
            task["role"] = {"type": "rank", **rank}
        case "array" | "calls" if item["number"] is None:
            task["role"] = {"type": "batch_worker", **worker}
        case "array":
            task["role"] = {"type": "item", **item}


def _upgrade_hold_and_history(record: Document, job: Document) -> None:
    record["history"] = [
        {"number": number, "at": None, "event": {"type": "Note", "text": text}}
        for number, text in record["history"]
    ]
    if not (held := record.pop("held")):
        return
    if found := _USER_HOLD.match(held):
        is_admins = found["by"] != job["user_name"]  # Nobody else may hold another user's job.
        record["hold"] = {"type": "user", "by": found["by"], "is_admins": is_admins}
        if is_admins:
            job["stopped_by"] = found["by"]
    elif ", and starting again would lose " in held:
        trouble = held.rpartition(", and starting again would lose ")[0]
        lost_s = record["checkpoints"][-1]["snapshot"]["ran_s"] if record["checkpoints"] else 0.0
        record["hold"] = {"type": "checkpoint", "trouble": trouble, "lost_s": lost_s}
    else:
        record["hold"] = {"type": "parent", "failure": held.partition(", and this comes after it")[0]}


STEPS: dict[int, Callable[[sqlite3.Connection], None]] = {3: _from_format_3}
"""This maps each released format to the function that converts it to the next."""
