"""Takes a snapshot at a safe point.

The first part of its image holds a line with the format, and what a process must do before it can load
objects. It seldom changes. The clocks and the objects follow.
"""

import _thread
import gc
import marshal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING

from harvester_checkpoint.frames import adapters, clocks, hazards, memory, scratch
from harvester_checkpoint.frames.heap import archive, extents
from harvester_checkpoint.frames.heap.recipe import Labelled
from harvester_checkpoint.frames.heap.recipe_chooser import RecipeChooser
from harvester_checkpoint.frames.heap.writer import Writer
from harvester_checkpoint.frames.libraries import changes, unfamiliar
from harvester_checkpoint.frames.refusal import SAVE_THE_PROCESS, Lasting, Unsavable
from harvester_checkpoint.frames.resume import HEADER, versions
from harvester_checkpoint.frames.stack import calls, folds
from harvester_checkpoint.runtime import files
from harvester_checkpoint.runtime.agent_channel import CalledOff
from harvester_checkpoint.runtime.image_writer import ImageWriter

if TYPE_CHECKING:
    from harvester_checkpoint.frames.job import Job

_REPEATABLE = 2
"""This is the last version of `marshal` that always writes equal values in the same way."""
_TRIAL = "harvester_checkpoint.frames.trial"
"""This module is imported only for a forced save, since every resume repeats the imports of a save."""


def take(
    job: "Job",
    frame: FrameType,
    circumstances: object,
    *,
    force: bool,
    is_doubtful: bool,
    time_left: Callable[[], float],
) -> tuple[str, str]:
    """Writes a snapshot, and returns the message for the agent and a list of what was dropped.

    After a refusal the snapshot `is_doubtful`. The job's own objects are then checked first, which is quick.
    `time_left` returns the seconds for which the agent will still wait.
    """
    memory.check_interpreter()
    if force:
        # Its imports must be over before the libraries are compared with their baseline.
        import_module(_TRIAL)
    snapshot = _Snapshot(job, calls.read(frame, job.bottom), circumstances, [] if force else None, time_left)
    job.begin_saving()
    if is_doubtful and not force and not snapshot.stack.folds:
        snapshot.prepare()
    snapshot.find_changes()
    if snapshot.stack.folds:
        write = partial(snapshot.write, may_fork=False)
        return folds.finish_in_a_copy(snapshot.stack.folds, snapshot.stack.live_frames, write)
    return snapshot.write(may_fork=job.may_fork)


class _Snapshot:
    def __init__(
        self,
        job: "Job",
        stack: calls.Stack,
        circumstances: object,
        dropped: list[str] | None,
        time_left: Callable[[], float],
    ) -> None:
        self.stack = stack
        self._job = job
        self._circumstances = circumstances
        self._dropped = dropped
        self._time_left = time_left
        self._known = adapters.ActiveAdapters()
        self._calls: list[Labelled] = []
        self._saved_whole: set[int] = set()
        self._descriptors: list[Unsavable] = []
        self._check(_hazards(job, self._known))

    def find_changes(self) -> None:
        gc.collect()  # Garbage may hold a descriptor, or be the target of a weak reference.
        files.flush_all()
        self._descriptors = [*hazards.open_descriptors(self._job.imports.descriptors, self._job.folders)]
        all_of = unfamiliar.nodes_of(self._job.imports.baseline, self._known.is_steady)
        self._saved_whole = {id(node.value) for node, is_whole in all_of.items() if is_whole}
        found = changes.find(self._job.imports.baseline, self._known.is_transient, all_of)
        self._calls = [*found, *self._known.settings(self._job)]

    def prepare(self) -> Writer:
        chooser = RecipeChooser(
            self._job.imports.baseline,
            self._known.recipes,
            self.stack.generators,
            self._saved_whole,
            self._job.owns,
        )
        root = self.stack.outermost, self._calls
        try:
            with _quietly():
                return archive.prepare(
                    root, chooser, self._known.numbers, self._dropped, self._check_save_may_go_on
                )
        except CalledOff as reason:
            why = str(reason)
        raise Lasting(why, f"keep its data in arrays, and not in many small objects; {SAVE_THE_PROCESS}")

    def _check_save_may_go_on(self) -> None:
        self._job.channel.check_save_is_wanted()
        if self._time_left() <= 0:
            limit_s = self._job.channel.config.save_limit_s
            raise CalledOff(f"saving its objects takes longer than the agent's save-limit of {limit_s:g} s")

    def write(self, *, may_fork: bool) -> tuple[str, str]:
        job = self._job
        prepared = self.prepare()
        # This comes late, since an object that holds a descriptor gives a better message.
        self._check(self._descriptors)
        extents.check(prepared.extents)
        preamble = {
            "arguments": (list(map(str, sys.argv)), list(sys.orig_argv)),
            "circumstances": self._circumstances,
            "imports": job.imports.log,
            "temporary": job.temporary,
            "home": job.imports.first_variables.get("HOME"),
            "versions": versions(),
        }

        def write_image(image_writer: ImageWriter, *, is_a_trial: bool) -> str:
            image_writer.begin()
            image_writer.write(HEADER + marshal.dumps(preamble, _REPEATABLE) + scratch.NONE)
            image_writer.defer(marshal.dumps(clocks.read()))
            archive.write(prepared, image_writer, image_writer.reserve())
            return image_writer.finish(may_fork=may_fork and not is_a_trial)

        if self._dropped:
            import_module(_TRIAL).check_that_it_loads(job, partial(write_image, is_a_trial=True))
        try:
            with ImageWriter(job.channel.image_pipe) as image_writer:
                word = write_image(image_writer, is_a_trial=False)
                return word, ", ".join(dict.fromkeys(self._dropped or ()))
        except Exception as error:  # The agent takes one image for each time that it asks.
            raise Lasting(f"saving failed with {error!r}") from None

    def _check(self, found: Iterable[Unsavable]) -> None:
        for hazard in found:
            if self._dropped is None:
                raise hazard
            self._dropped.append(hazard.what)


def _hazards(job: "Job", known: adapters.ActiveAdapters) -> Iterator[Unsavable]:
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
    yield from hazards.c_libraries(job.imports.c_libraries, known.is_steady)
    yield from known.hazards()


@contextmanager
def _quietly() -> Iterator[None]:
    """Turns off warnings and the collector. `catch_warnings` would make Python forget which it has shown."""
    warnings = sys.modules.get("warnings")
    collecting = gc.isenabled()
    showing = warnings and warnings._showwarnmsg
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
