"""Reads, submits, awaits and cancels the jobs of a DAG's nodes."""

import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harvester.batch_files.dagman.graph import InlineDescription, Node, SubmitFile
from harvester.batch_files.dagman.macros import submit_macros
from harvester.batch_files.dagman.progress import JOB_REMOVED, DagProgress
from harvester.batch_files.htcondor.reader import read_submit_file
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.plan import JobPlan
from harvester.client import numbers
from harvester.client.batch_jobs.htcondor_jobs import submitter_in
from harvester.client.batch_jobs.records import Outcome, Records
from harvester.client.batch_jobs.submitting import submit_plan
from harvester.client.batch_jobs.waiting import Waiter
from harvester.client.private_pool import PrivatePool
from harvester.errors import HarvesterError, RequestError
from harvester.membership.member import MemberFolder
from harvester.model import State
from harvester.protocol.messages import Cancel, Done
from harvester.protocol.rpc import RpcClient

_QUEUE = re.compile(r"^[ \t]*queue\b(?![ \t]*=)", re.IGNORECASE | re.MULTILINE)
_LOOK_FOR_TROUBLE_S = 2.0


def read_plans(
    node: Node,
    progress: DagProgress,
    dag_number: int,
    submitter: Submitter,
    next_number: Callable[[], int],
) -> list[JobPlan]:
    """Reads a node's submit description as it is now. Each plan gets a number of its own."""
    macros, appended = submit_macros(node, progress, dag_number)
    text = None
    if isinstance(node.work, InlineDescription):
        path = Path(node.work.line.file)
        text = "\n" * node.work.line.number + node.work.text  # So a refusal names the line of the DAG's file.
        text += "" if _QUEUE.search(node.work.text) else "\nqueue"
    else:
        assert isinstance(node.work, SubmitFile)
        path = Path(node.work.name)
    return read_submit_file(
        path,
        submitter,
        next_number(),
        macros=list(macros.items()),
        appended=list(appended.items()),
        text=text,
        next_number=next_number,
    )


def return_value(outcomes: Sequence[Outcome]) -> int:
    """Returns DAGMan's `$RETURN` for a node's jobs, which is that of the first to have failed."""
    for outcome in outcomes:
        if outcome.state is State.CANCELLED or (outcome.state is not State.DONE and not outcome.exit_code):
            return JOB_REMOVED
        if outcome.exit_code:
            return outcome.exit_code
    return 0


class NodeJobs:
    """The member's pool or a private one, as a DAG and its sub-DAGs use it."""

    def __init__(
        self, channel: RpcClient, member: MemberFolder, waiter: Waiter, private: PrivatePool | None = None
    ) -> None:
        pool = private.folder if private else member
        self.pool_key = pool.membership().coordinator_key.hex()
        self._private = private
        self._channel = channel
        self._member = member
        self._pool = pool
        self._waiter = waiter
        self._records = Records(pool)
        self._looked_at = time.monotonic()

    def submitter(self, node: Node, variables: Mapping[str, str]) -> Submitter:
        return submitter_in(node.folder, variables, self._channel)

    def reserve(self) -> int:
        return numbers.reserve(self._channel)

    def known_among(self, candidates: Collection[int]) -> set[int]:
        """Returns those of these numbers whose jobs the coordinator has accepted.

        A submission that was cut short may still be on its way, until the follower has given it up.
        """
        while True:
            followed = set(filter(self._records.is_followed, candidates))
            deliveries = ((number, self._records.delivery(number)) for number in candidates)
            known = {number for number, each in deliveries if each and each.outcome and each.outcome.job}
            known |= set(map(int, numbers.find(self._channel, list(map(str, candidates)))))
            if not (in_doubt := followed - known):
                return known
            self._waiter.wait_for_any(in_doubt, _LOOK_FOR_TROUBLE_S)

    def submit(self, plan: JobPlan, name: str) -> str:
        """Returns what keeps the job from ever running, if anything does."""
        plan = replace(plan, request=plan.request.replace(name=name))
        obstacle = submit_plan(self._channel, plan, self._member, pool=self._pool).submitted.obstacle
        if obstacle and self._private:
            raise HarvesterError(f"this machine cannot run the job: {obstacle}")
        return obstacle

    def cancel(self, jobs: Collection[int]) -> None:
        for number in jobs:
            with suppress(RequestError):  # It has ended, or was never submitted.
                self._channel.call(Cancel(str(number)), Done)

    def wait_for_any(self, jobs: Collection[int], timeout_s: float) -> dict[int, Outcome]:
        return self._waiter.wait_for_any(jobs, timeout_s)

    def notices_of(self, number: int) -> list[str]:
        delivery = self._records.delivery(number)
        return delivery.notices if delivery else []

    def troubles(self, jobs: Collection[int]) -> Iterator[tuple[int, str]]:
        """Every few seconds, yields the jobs that wait for their user, each with the reason."""
        if time.monotonic() < self._looked_at + _LOOK_FOR_TROUBLE_S:
            return
        for name, view in numbers.find(self._channel, list(map(str, jobs))).items():
            number = int(name)
            if self._private:
                self._private.check(view.id, awaits_machine=False)
            if view.state is State.HELD and self._private:
                self.cancel([number])  # No command can reach a private pool to release it.
                yield number, f"job {number} was held: {view.reason}"
            elif view.state is State.HELD:
                yield number, f"job {number} is held: {view.reason}; release or cancel it"
            elif view.state.is_final and (delivery := self._records.delivery(number)) and delivery.trouble:
                yield number, delivery.trouble
        self._looked_at = time.monotonic()
