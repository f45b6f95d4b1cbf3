"""Delivers the files of a job, and tells its coordinator that they have arrived."""

from collections.abc import Collection
from pathlib import Path

from harvester.client.delivery.receipts import Receipts
from harvester.client.watch import of_other_ranks
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder
from harvester.model import MergedOutput, State
from harvester.protocol.messages import Done, Merged, MergeOutputs, Progress, Received
from harvester.protocol.rpc import RpcClient
from harvester_checkpoint.store.blobs import Blob


def bring_back(
    channel: RpcClient,
    progress: Progress,
    root: Path,
    member: MemberFolder,
    *,
    unchanged_too: bool = False,
    only_adds: bool = False,
    left_out: Collection[bytes] = (),
) -> bool:
    """Delivers a job's files as they are now, and tells the user what that has changed.

    It returns False if a conflict has kept the job's changes from being applied.
    """
    job = progress.job
    if progress.kind == "calls":
        return True
    manifests, merged_output = _result_manifests(channel, progress)
    receipts = Receipts(root, member.path / "fetched" / job.id)
    is_unchanged = set(manifests) <= {progress.inputs} and not receipts.paths
    is_applied = True
    if manifests and (unchanged_too or not is_unchanged):
        # Importing these takes a noticeable part of a short job's time.
        from harvester.client.delivery import notices, steps

        result = steps.read_result(channel, progress, manifests).without(left_out)
        result = result._replace(
            fetched_paths=receipts.paths, unchanged_too=unchanged_too, only_adds=only_adds
        )
        plan = steps.deliver(channel, result, root, member, receipts.fingerprints)
        is_applied = not plan.conflicts
        if job.state is not State.DONE:
            receipts.add(plan, result.made)
        notices.report_written(plan)
        notices.report_surprises(plan, job.id)
        if not is_applied:
            notice(f"to apply them, move your versions away and run `harvester wait {job.id}` here")
        if merged_output and merged_output.clash_count:
            notices.report_clashes("tasks", merged_output.clashes, merged_output.clash_count)
    if job.state is State.DONE and is_applied:
        receipts.discard()
    if job.state.is_final:
        is_in_place = is_applied and not only_adds and str(root) == job.folder
        channel.call(Received(job.id, progress.retry_key, is_in_place), Done)
    return is_applied


def _result_manifests(channel: RpcClient, progress: Progress) -> tuple[list[Blob], MergedOutput | None]:
    """Returns the manifests that make up a job's files, and the merged output if it is an array."""
    if progress.kind == "plain":
        return [each.files for each in (progress, *of_other_ranks(channel, progress)) if each.files], None
    merged_output = (
        progress.merged_output or channel.call(MergeOutputs(progress.job.id), Merged).merged_output
    )
    return list(merged_output.manifests), merged_output
