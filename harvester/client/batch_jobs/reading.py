"""Opens the file that `harvester submit` was given, and has the right reader turn it into plans."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from harvester.batch_files import kinds
from harvester.batch_files.kinds import Kind
from harvester.batch_files.plan import JobPlan, Line, Refused
from harvester.client import numbers
from harvester.errors import Unreachable
from harvester.formatting.text import clip
from harvester.host.terminal import notice
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.protocol.messages import ListMachines, Machines
from harvester.protocol.rpc import RpcClient

if TYPE_CHECKING:
    from harvester.batch_files.slurm.reader import BatchJob

_FILE_BYTES_MAX = 64 << 20
"""Each reader has a lower limit of its own, and refuses a file that is cut here."""


class BatchFile:
    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self.name = name
        self._arguments = arguments
        if not os.path.isfile(name):
            problem = "it is not a plain file" if os.path.exists(name) else "there is no such file"
            raise Refused(Line(name), f"{problem}; name a Slurm script, an HTCondor submit file or a DAG")
        with open(name, "rb") as file:
            self._content = file.read(_FILE_BYTES_MAX)
        self.kind = kinds.kind_of(self._content, name)
        if self.kind is Kind.DAG and arguments:
            raise Refused(Line(name), "a DAG takes no arguments; put options before the file's name")

    def plans(self, channel: RpcClient | None = None, member_name: str = "") -> list[JobPlan]:
        """Reads a script or a submit file. With no pool to ask, its jobs are numbered from 1."""
        if self.kind is Kind.SLURM:
            return [self._of_slurm(channel, member_name)]
        return self._of_htcondor(channel)

    def check_fits(self, channel: RpcClient) -> None:
        """Refuses a Slurm script that no machine is large enough for, so that nobody waits for it."""
        if self.kind is Kind.SLURM:
            from harvester.batch_files.slurm.resources import check_fits

            job = self._slurm_job()
            check_fits(job.settings, job.resources, channel.call(ListMachines(), Machines).machines)

    def preview(self, member: MemberFolder) -> list[JobPlan]:
        """Reads the file as if for submission, but takes no number from the pool."""
        if self.kind is Kind.SLURM and member.has_joined:
            membership = member.membership()
            try:
                with connect(membership.endpoint) as channel:
                    return [self._of_slurm(channel, membership.name, number=1)]
            except Unreachable as error:
                notice(f"{error}; this shows the job in a pool with no queues, modules or mail")
        return self.plans()

    def _of_slurm(self, channel: RpcClient | None, member_name: str, number: int | None = None) -> JobPlan:
        from harvester.batch_files.slurm.context import Pool
        from harvester.client.batch_jobs.slurm_jobs import pool_for

        job = self._slurm_job()
        if "test-only" in job.settings:
            raise job.settings.refusal("test-only", "leave it out; `harvester submit --dry-run` runs nothing")
        if channel is None:
            return job.plan(1, Pool())
        number = number or numbers.reserve(channel, job.numbers_needed)
        return job.plan(number, pool_for(job, channel, member_name))

    def _slurm_job(self) -> "BatchJob":
        from harvester.batch_files.slurm.reader import read_job
        from harvester.client.batch_jobs.slurm_jobs import this_submitter

        return read_job(self._content, self.name, self._arguments, (), this_submitter())

    def _of_htcondor(self, channel: RpcClient | None) -> list[JobPlan]:
        from harvester.batch_files.htcondor.reader import read_submit_file
        from harvester.client.batch_jobs.htcondor_jobs import submitter_in

        next_number = partial(numbers.reserve, channel) if channel else count(1).__next__
        return read_submit_file(
            Path(self.name),
            submitter_in(Path.cwd(), dict(os.environ), channel),
            next_number(),
            macros=list(map(self._macro, self._arguments)),
            next_number=next_number,
        )

    def _macro(self, argument: str) -> tuple[str, str]:
        name, is_set, value = argument.partition("=")
        if not (is_set and name.strip()) or name.startswith("-"):
            cure = "write NAME=VALUE, and put options before the file's name"
            raise Refused(Line(self.name), f"{clip(argument, 40)!r} sets no macro; {cure}")
        return name.strip(), value.strip()
