"""Opens the file that `harvester submit` was given, and has the right reader turn it into plans."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from harvester.batch_files import kinds
from harvester.batch_files.kinds import Kind
from harvester.batch_files.plan import JobPlan, Line, Refused
from harvester.formatting.text import clip


class BatchFile:
    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self.name = name
        self.arguments = arguments
        if not os.path.isfile(name):
            problem = "it is not a plain file" if os.path.exists(name) else "there is no such file"
            raise Refused(Line(name), f"{problem}; name a Slurm script, an HTCondor submit file or a DAG")
        with open(name, "rb") as file:
            self.kind = kinds.kind_of(file.read(kinds.HEAD_BYTES), name)
        if self.kind is Kind.DAG and arguments:
            raise Refused(Line(name), "a DAG takes no arguments; put options before the file's name")

    def plans(self, reserve: Callable[[int], int]) -> list[JobPlan]:
        """Reads a script or a submit file. `reserve` returns the first of so many new job numbers."""
        return self._of_slurm(reserve) if self.kind is Kind.SLURM else self._of_htcondor(reserve)

    def _of_slurm(self, reserve: Callable[[int], int]) -> list[JobPlan]:
        raise Refused(Line(self.name), "Slurm scripts cannot be read yet")

    def _of_htcondor(self, reserve: Callable[[int], int]) -> list[JobPlan]:
        from harvester.batch_files.htcondor.reader import read_submit_file
        from harvester.batch_files.htcondor.submitter import Submitter

        plans = read_submit_file(
            Path(self.name),
            Submitter(Path.cwd(), dict(os.environ)),
            reserve(1),
            macros=list(map(self._macro, self.arguments)),
            next_number=lambda: reserve(1),
        )
        if not plans:
            raise Refused(Line(self.name), "it queues no job; give its queue statement at least one")
        return plans

    def _macro(self, argument: str) -> tuple[str, str]:
        name, is_set, value = argument.partition("=")
        if not (is_set and name.strip()) or name.startswith("-"):
            raise Refused(
                Line(self.name),
                f"{clip(argument, 40)!r} sets no macro; write NAME=VALUE, and put options before the file's name",
            )
        return name.strip(), value.strip()
