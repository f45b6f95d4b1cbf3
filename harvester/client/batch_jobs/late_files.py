"""Adds to a job the files that its submitter could only name once the job had a number.

On a cluster, a job reads the shared disk when it starts. So tools write files such as `123_submitted.pkl`
just after they have submitted job 123. Such a job is submitted with its inputs left open, which keeps it from
starting, and `close_inputs` ends that.
"""

import os
import re
from contextlib import suppress

from msgspec.structs import replace

from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs.layout import Layout
from harvester.client.batch_jobs.plan_files import PlanSelection
from harvester.client.upload import Upload
from harvester.client.watch import current
from harvester.membership.member import MemberFolder
from harvester.protocol.messages import CloseInputs, Done
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer, lengths
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import Blob


def close_inputs(channel: RpcClient, plan: JobPlan, job: str, member: MemberFolder) -> None:
    """Sends the new files that have the job's number in their paths, and lets the job start."""
    number = re.compile(rf"(?<![0-9]){plan.request.number}(?![0-9])")
    inputs = _send_new_files(channel, plan, job, member, number) if _may_have_any(plan, number) else None
    channel.call(CloseInputs(job, inputs), Done)


def _may_have_any(plan: JobPlan, number: re.Pattern[str]) -> bool:
    """Looks only where the job works and logs, so that most jobs' folders are not scanned a second time."""
    folders = {folder for task in plan.tasks for folder in (task.folder, os.path.dirname(task.stdout))}
    for folder in filter(None, (*folders, *map(str, plan.side_folders))):
        with suppress(OSError):
            if any(map(number.search, (os.path.basename(folder), *os.listdir(folder)))):
                return True
    return False


def _send_new_files(
    channel: RpcClient, plan: JobPlan, job: str, member: MemberFolder, number: re.Pattern[str]
) -> Blob | None:
    """Returns the job's inputs with the new files added, or None if there is none."""
    sent = Transfer(channel, job=job).read_manifest(current(channel, job).inputs)
    selection = PlanSelection(Layout(plan), member, plan.request.image, has_parents=True)
    selection.move_to_root()
    known = {os.fsdecode(entry.path) for entry in sent.entries}
    new = [place for place in selection.found if place not in known and number.search(place)]
    if not new:
        return None
    wanted = {each for place in new for each in _with_parents(place)} - known
    upload = Upload(selection)
    added = tuple(upload.add(selection.found[place]) for place in sorted(wanted))
    inputs = manifest.dump(replace(sent, entries=(*sent.entries, *added)), upload.keep)
    Transfer(channel).upload(lengths(inputs) | manifest.Manifest(added).chunks(), upload.read)
    return inputs


def _with_parents(place: str) -> list[str]:
    parts = place.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
