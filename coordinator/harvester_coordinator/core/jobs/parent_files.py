"""Decides which of its parents' results a job starts with. `harvester.jobs.merge_trees` then applies them."""

from harvester.model import ItemResult
from harvester.model.parents import Delivery, DependencyOutput
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.core.state.site_state import SiteState

_ANCESTORS_MAX = 100


def pass_on(state: SiteState, parent: Job, child: Job, item: int | None, result: ItemResult | None) -> None:
    """Gives a child the files of a parent, or of one of its items, that has met a condition."""
    if item is None:
        manifests = _results_of(state, parent)
    else:
        manifests = [result.files] if result and result.files else []
    outputs = _as_outputs(parent, child, manifests)
    if item is not None or not manifests:  # Only a whole result also holds what the parent was given.
        outputs += parent.parent_outputs
    _add(state, child, outputs)


def note_delivered_ancestors(state: SiteState, child: Job) -> None:
    """Tells a new job of the earlier results that its user has had, and that its parents still carry.

    Otherwise a parent would undo what the user has since done to its own parents' files.
    """
    seen = set(child.awaited_parents)
    carriers = [state.jobs[name] for name in child.awaited_parents]
    for _ in range(_ANCESTORS_MAX):
        if not carriers:
            return
        carrier = carriers.pop()
        if carrier.received_at is not None:
            continue
        for name in dict.fromkeys(output.job for output in carrier.parent_outputs):
            if name in seen or not (ancestor := state.jobs.get(name)):
                continue
            seen.add(name)
            if ancestor.received_at is None:
                carriers.append(ancestor)
            else:
                manifests = _results_of(state, ancestor)
                _add(state, child, _as_outputs(ancestor, child, manifests))


def _results_of(state: SiteState, job: Job) -> list[Blob]:
    if job.id not in state.finished:
        return []
    manifests = [task.result.snapshot.manifest for task in state.tasks_of(job.id) if task.result]
    if (ledger := state.ledgers.get(job.id)) and ledger.merged_output:
        manifests += ledger.merged_output.manifests
    return manifests


def _as_outputs(parent: Job, child: Job, manifests: list[Blob]) -> list[DependencyOutput]:
    delivery = _delivery_of(parent, child)
    return [DependencyOutput(parent.id, parent.spec.inputs, files, delivery) for files in manifests]


def _delivery_of(parent: Job, child: Job) -> Delivery:
    """A numbered job's files are read after its number is reserved. Of other jobs that time is not known."""
    if parent.received_at is None:
        return Delivery.NOT_YET
    was_in_time = parent.delivered_before is not None and (child.spec.number or 0) >= parent.delivered_before
    return Delivery.INTO_THE_INPUTS if was_in_time else Delivery.SOMEWHERE


def _add(state: SiteState, child: Job, outputs: list[DependencyOutput]) -> None:
    known = {(output.job, output.files) for output in child.parent_outputs}
    if fresh := [output for output in outputs if (output.job, output.files) not in known]:
        state.edit(child).parent_outputs += fresh
