"""Takes a snapshot at a safe point.

Its file holds a line with the format, what a process must do before it can load objects, the temporary files,
and the objects.
"""

import _thread
import gc
import marshal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from harvester_checkpoint.frames import adapters, clocks, hazards, memory, scratch
from harvester_checkpoint.frames.heap import archive
from harvester_checkpoint.frames.heap.cookbook import Cookbook
from harvester_checkpoint.frames.heap.recipe import Labelled
from harvester_checkpoint.frames.heap.writer import Writer
from harvester_checkpoint.frames.libraries import changes, unfamiliar
from harvester_checkpoint.frames.refusal import Lasting, Unsavable
from harvester_checkpoint.frames.resume import HEADER, versions
from harvester_checkpoint.frames.stack import calls, folds
from harvester_checkpoint.runtime import files

if TYPE_CHECKING:
    from harvester_checkpoint.frames.job import Job


def take(job: "Job", frame: FrameType, circumstances: object, *, force: bool, is_doubtful: bool) -> str:
    """Returns what was dropped. If it `is_doubtful`, the job's own objects get a quick look first."""
    memory.check_interpreter()
    snapshot = _Snapshot(job, calls.read(frame, job.bottom), circumstances, [] if force else None)
    if is_doubtful and not force and not snapshot.stack.folds:
        snapshot.prepare()
    snapshot.look_around()
    if snapshot.stack.folds:
        return folds.finish_in_a_copy(snapshot.stack.folds, snapshot.stack.lives, snapshot.write)
    return snapshot.write()


class _Snapshot:
    def __init__(
        self, job: "Job", stack: calls.Stack, circumstances: object, dropped: list[str] | None
    ) -> None:
        self.stack = stack
        self._job, self._circumstances, self._dropped = job, circumstances, dropped
        self._known = adapters.Known()
        self._calls: list[Labelled] = []
        self._saved_whole: set[int] = set()
        self._descriptors: list[Unsavable] = []
        self._check(_hazards(job, self._known))

    def look_around(self) -> None:
        gc.collect()  # Garbage may hold a descriptor, or be the target of a weak reference.
        files.flush_all()
        self._descriptors = [*hazards.open_descriptors(self._job.imports.descriptors, self._job.folders)]
        all_of = unfamiliar.nodes_of(self._job.imports.baseline, self._known.is_steady)
        self._saved_whole = {id(node.value) for node, is_whole in all_of.items() if is_whole}
        found = changes.find(self._job.imports.baseline, self._known.is_transient, all_of)
        self._calls = [*found, *self._known.settings(self._job)]

    def prepare(self) -> Writer:
        cookbook = Cookbook(
            self._job.imports.baseline, self._known.recipes, self.stack.generators, self._saved_whole
        )
        with _quietly():
            return archive.prepare(
                (self.stack.outermost, self._calls), cookbook, self._known.numbers, self._dropped
            )

    def write(self) -> str:
        job, prepared = self._job, self.prepare()
        self._check(self._descriptors)  # Only now, since an object that holds one has a name to give.
        temporary = scratch.survey(job.temporary, job.line.brief.work)
        preamble = {
            "arguments": (list(map(str, sys.argv)), list(sys.orig_argv)),
            "circumstances": self._circumstances,
            "clocks": clocks.read(),
            "imports": job.imports.log,
            "temporary": job.temporary,
            "versions": versions(),
        }
        with open(job.line.memory, "wb") as file:
            file.write(HEADER)
            marshal.dump(preamble, file)
            scratch.write(job.temporary, temporary, file)
            archive.write(prepared, file)
        return ", ".join(dict.fromkeys(self._dropped or ()))

    def _check(self, found: Iterable[Unsavable]) -> None:
        for hazard in found:
            if self._dropped is None:
                raise hazard
            self._dropped.append(hazard.what)


def _hazards(job: "Job", known: adapters.Known) -> Iterator[Unsavable]:
    yield from hazards.threads({_thread.get_ident(), *job.own_threads, *known.harmless_threads})
    if job.imports.trouble:
        yield Lasting(job.imports.trouble)
    if (
        not job.imports.first_variables.get("PYTHONHASHSEED", "").isdigit()
        or "-R" in sys.orig_argv[: -len(sys.argv)]
    ):
        yield Lasting("its hashes are random", "leave PYTHONHASHSEED alone")
    yield from hazards.children()
    yield from hazards.timers()
    yield from hazards.redirections(job.first_descriptors)
    yield from hazards.compiled_code(known.understood, job.imports.importers)
    yield from known.hazards()


@contextmanager
def _quietly() -> Iterator[None]:
    """`catch_warnings` would make Python forget which of the job's warnings it has shown."""
    warnings = sys.modules.get("warnings")
    collecting, showing = gc.isenabled(), warnings and warnings._showwarnmsg
    gc.disable()
    if warnings:
        vars(warnings)["_showwarnmsg"] = lambda _: None
    try:
        yield
    finally:
        if warnings:
            vars(warnings)["_showwarnmsg"] = showing
        if collecting:
            gc.enable()
