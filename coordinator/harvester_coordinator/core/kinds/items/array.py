"""Runs an array, or one command with replicas, and merges the items' files at the end."""

from harvester.errors import RequestError
from harvester.jobs.arrays import ITEMS_MAX, LABEL_MAX
from harvester.model import CheckpointMode, JobSpec, State
from harvester_coordinator.core import events
from harvester_coordinator.core.kinds.base import still_being_stopped
from harvester_coordinator.core.kinds.items.base import ItemJob
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Task, Verdict


class ArrayJob(ItemJob):
    @classmethod
    def complete_spec(cls, spec: JobSpec) -> JobSpec:
        sweep = spec.sweep
        if sweep and sweep.size > ITEMS_MAX:
            raise RequestError(f"an array has at most {ITEMS_MAX:,} tasks")
        if sweep and any(first + (count - 1) * step > LABEL_MAX for first, count, step in sweep.spans):
            raise RequestError(f"an array's numbers go up to {LABEL_MAX:,}")
        if spec.replicas > 1 and spec.on:
            raise RequestError(
                "replicas run on different machines, so --replicas takes --require in place of --on"
            )
        return spec

    def submit(self, submitted: JobSpec) -> None:
        # A user who says how the job is to be saved gets every item saved so, which rules out batches.
        has_own_saving = submitted.saving not in (CheckpointMode.AUTO, CheckpointMode.OFF)
        is_plain = not (has_own_saving or submitted.checkpoint_every_s or submitted.stay)
        needs_a_sandbox = (
            submitted.time_warning is not None or submitted.restart_code is not None or submitted.replicas > 1
        )
        ledger = ItemLedger(self.job.id, may_be_batched=is_plain and not needs_a_sandbox)
        ledger.grow(submitted.sweep.size if submitted.sweep else 1)
        self.state.add_job(self.job, [], ledger)

    def retry(self, failed_items: list[int]) -> None:
        """Queues the items that have failed or were cancelled again, even while others still run."""
        self._require_a_failure(has_failed_items=bool(failed_items))
        if self.ledger.halted and self.job.id not in self.state.finished:
            raise still_being_stopped(self.job)
        ledger = self.state.edit(self.ledger)
        ledger.waiting.put_back(failed_items)
        ledger.ended = {outcome: count for outcome, count in ledger.ended.items() if outcome is State.DONE}
        ledger.halted = None
        ledger.first_failure = None
        ledger.merged_output = None
        ledger.round += 1
        self.state.unmerged.pop(self.job.id, None)
        self.state.mark_job_dirty(self.job.id)

    def tick(self) -> None:
        if self.state.dispatches[self.job.id].has_open_votes:  # A vote depends on which machines there are.
            self.state.mark_job_dirty(self.job.id)

    def record_merged_output(self, event: events.OutputsMerged) -> None:
        del self.state.unmerged[self.job.id]
        self.state.edit(self.ledger).merged_output = event.merged_output
        if event.damage and not self.ledger.halted:
            self.state.halt_items(self.ledger, Verdict(State.FAILED, event.damage))
        self.state.mark_job_dirty(self.job.id)

    def _leaves_soon(self, worker: Task) -> bool:
        return True

    def _finish(self) -> None:
        if self.ledger.merged_output is None:
            self.state.unmerged[self.job.id] = self.ledger.round
        else:
            self.state.finish_job(self.job)
