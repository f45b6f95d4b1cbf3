"""Takes a delivery through its steps, from the manifests of a result to the changed folder."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from harvester.client.delivery import notices, write_results
from harvester.client.delivery.existing_files import LocalTree
from harvester.client.delivery.plan import Plan, Result, make_plan
from harvester.client.delivery.trash import Trash
from harvester.host import locks
from harvester.host.terminal import progress_bar
from harvester.jobs import changes
from harvester.jobs.changes import Tree, by_path
from harvester.jobs.merge_trees import MergedTree
from harvester.membership.member import MemberFolder
from harvester.protocol.messages import Progress
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store.blobs import Blob
from harvester_checkpoint.store.manifest import Entry, Folder, Manifest, Obsolete


def read_result(channel: RpcClient, progress: Progress, manifests: Sequence[Blob]) -> Result:
    """Joins the pieces of an array's result, or the results of a job's ranks, into one."""
    job = progress.job.id
    transfer = Transfer(channel, job=job)
    given = by_path(transfer.read_manifest(progress.inputs).entries)
    parts = [transfer.read_manifest(each) for each in manifests]
    obsolete = tuple(dict.fromkeys(old for part in parts for old in part.obsolete))
    if progress.kind == "plain" and len(parts) > 1:
        made = _merge_tasks("copy" if progress.job.copies else "rank", parts, given, obsolete)
    else:
        made = by_path(entry for part in parts for entry in part.entries)
    return Result(job, given, without_settings(made, job), obsolete)


def deliver(
    channel: RpcClient,
    result: Result,
    root: Path,
    member: MemberFolder,
    fetched: Collection[bytes] = (),
    of_other_workers: Collection[bytes] = (),
    *,
    fetch: write_results.FetchChunks | None = None,
) -> Plan:
    """Applies a result to a folder, and returns the plan that was carried out.

    The plan is made again after each download, since the user or another job may change a file meanwhile.
    The chunks come from the coordinator, unless there is a `fetch`.
    """
    local = LocalTree(root)
    plan = make_plan(result, local, fetched, of_other_workers)
    if plan.is_empty:
        return plan
    with write_results.Staging(root, result.job) as area:
        while True:
            with progress_bar("receiving") as on_progress:
                area.download(
                    area.missing(plan), fetch or Transfer(channel, on_progress, job=result.job).fetch
                )
            with locks.once_free(member.make() / "delivery.lock"):
                local.forget()
                plan = make_plan(result, local, fetched, of_other_workers)
                if not area.missing(plan):
                    plan.trash = area.commit(plan, Trash(member, root))
                    return plan


def _merge_tasks(role: str, results: list[Manifest], given: Tree, obsolete: Sequence[Obsolete]) -> Tree:
    merged = MergedTree(given, obsolete)
    for index, result in enumerate(results):
        merged.add(f"{role}-{index}", given, result)
    if merged.clashes:
        clashes = [(os.fsdecode(path), os.fsdecode(beside)) for path, beside in merged.clashes]
        notices.report_clashes("copies" if role == "copy" else "ranks", clashes, len(clashes))
    return merged.entries


def without_settings(made: Tree, job: str) -> dict[bytes, Entry]:
    """Leaves out the caches and settings under `$HOME`, which a checkpoint holds and nobody wants back."""
    home = changes.home_folder_of(job)
    tree: dict[bytes, Entry] = {}
    for entry in made.values():
        is_unwanted = isinstance(entry, Folder) and changes.is_for_settings(entry.path, home)
        parent = changes.parent_of(entry.path)
        if not is_unwanted and (not parent or parent in tree):
            tree[entry.path] = entry
    if home in tree and home not in map(changes.parent_of, tree):
        del tree[home]
    return tree
