"""Stores a process's private pages, so that each checkpoint adds only those that have changed.

A window's pages lie in *layers*, each of which is one part of the image. The first holds them all, and each
later one holds those that had changed by a later checkpoint. Once the layers hold much that is outdated, the
window is folded: it is stored afresh as one layer.

A page is unchanged if the kernel says that it has not been written, or else if its hash is the same.
"""

import contextlib
import hashlib
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.image.parts import ImageWriter, StoredPart
from harvester_checkpoint.process.image.records import Extents, Pages
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES
from harvester_checkpoint.process.kernel.procfs import Region
from harvester_checkpoint.process.memory import huge_pages, windows
from harvester_checkpoint.process.memory.windows import WINDOW_BYTES, WINDOW_PAGES
from harvester_checkpoint.process.memory.write_tracking import TRACKED_FLAG, WriteTracker
from harvester_checkpoint.process.tasks.remote import Remote

_LAYERS_MAX = 16
_OUTDATED_SHARE_MAX = 1 / 3
_HASH_BYTES = 20
_ZERO_PAGE = bytes(PAGE_BYTES)


class Tracking(Enum):
    """Says for how long writes are to be tracked after a survey."""

    NONE = auto()
    BRIEF = auto()
    """The next survey comes within moments."""
    LASTING = auto()
    """The next survey comes at the next periodic checkpoint."""


class _Layer(NamedTuple):
    part: StoredPart
    pages: int


class _Window:
    """What is known of one window from one checkpoint to the next."""

    def __init__(self) -> None:
        self.layers: list[_Layer] = []
        self.stored = 0
        """The layers hold each of these pages as it was when it was last read."""
        self.suspect = 0
        """These pages may have been written since they were last read."""
        self.hashes = bytearray()
        """If there are any, these are the hashes of the stored pages, by their numbers."""

    def current_layers(self) -> Iterator[tuple[_Layer, int]]:
        """Yields each layer that is still needed, newest first, with the pages that it is needed for."""
        wanted = self.stored
        for layer in reversed(self.layers):
            if current := layer.pages & wanted:
                wanted &= ~current
                yield layer, current

    @property
    def needs_folding(self) -> bool:
        outdated = sum(layer.pages.bit_count() for layer in self.layers) - self.stored.bit_count()
        return len(self.layers) >= _LAYERS_MAX or outdated > _OUTDATED_SHARE_MAX * self.stored.bit_count()


class _Survey:
    """The state of one window's pages while its process is halted."""

    def __init__(self) -> None:
        self.private = 0
        self.tracked = 0
        self.unwritten = 0
        self.perhaps_zero = 0
        """These anonymous pages may be the kernel's one page of zeros, which takes no memory."""


class PageBuffer:
    """Holds the pages of one window while they are hashed and sent."""

    def __init__(self) -> None:
        self.view = memoryview(mmap.mmap(-1, WINDOW_BYTES, mmap.MAP_PRIVATE))

    def read(self, pid: int, window: int, pages: int) -> None:
        # `process_vm_readv` would give the process its own copy of each page that it shares with a fork.
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for offset, size in windows.byte_runs(0, pages):
                if os.preadv(memory.fileno(), [self.view[offset : offset + size]], window + offset) != size:
                    raise OSError(f"its memory at {window + offset:#x} cannot be read")


class PageSaver:
    """Saves one process's pages, in two steps: `survey` finds those to be read, and `store` reads them."""

    def __init__(self) -> None:
        self.guards: Extents = ()
        self.split_huge_pages: list[tuple[int, int]] = []
        """Tracking may have split the huge pages in these ranges, and has now ended there."""
        self._pid = 0
        """This is the thread that stood for the process at the last survey."""
        self._tracker = WriteTracker()
        self._with_huge_pages: list[Region] = []
        self._windows: dict[int, _Window] = {}
        self._surveys: dict[int, _Survey] = {}

    def forget(self) -> None:
        self._windows = {}

    def fold(self) -> None:
        """Forgets the windows that are due to be stored afresh."""
        self._windows = {address: each for address, each in self._windows.items() if not each.needs_folding}

    def close(self) -> None:
        self._tracker.close()

    def survey(self, remote: Remote, regions: Sequence[Region], tracking: Tracking) -> None:
        """Finds the pages of the halted process that may have changed, and watches for later writes."""
        self._pid = remote.pid
        self._with_huge_pages = huge_pages.regions_with_them(regions, self._with_huge_pages)
        left_alone = self._with_huge_pages if tracking is Tracking.LASTING else []
        trackable = [region for region in regions if region not in left_alone]
        tracked = set() if tracking is Tracking.NONE else self._tracker.track(remote, regions, trackable)
        self._surveys = {}
        guards: list[tuple[int, int]] = []
        with open(f"/proc/{self._pid}/pagemap", "rb", buffering=0) as pagemap:
            for region in regions:
                if region.private_bytes and not region.is_shared:
                    guards += self._survey_region(pagemap.fileno(), region, region in tracked)
        self.guards = tuple(guards)
        self._windows = {address: self._windows.get(address) or _Window() for address in self._surveys}
        for address, survey in self._surveys.items():
            self._windows[address].stored &= survey.private
            self._windows[address].suspect |= survey.private & ~survey.unwritten
            if survey.tracked & ~survey.unwritten:
                for run in windows.byte_runs(address, survey.tracked):
                    self._tracker.protect(*run)
        self.split_huge_pages = []
        for region in left_alone:
            if TRACKED_FLAG in region.flags:
                self._tracker.forget(region)
                in_use = {address: survey.private for address, survey in self._surveys.items()}
                self.split_huge_pages += huge_pages.full_blocks(region, in_use)

    def store(self, writer: ImageWriter, buffer: PageBuffer, *, runs_on: bool) -> int:
        """Stores the changed pages while the process is halted, and returns how many have changed again."""
        return sum(
            self._store_window(address, survey, survey.private, writer, buffer, runs_on)
            for address, survey in self._surveys.items()
        )

    def store_in_advance(self, writer: ImageWriter, buffer: PageBuffer) -> None:
        """Stores the tracked pages while the process runs. One that it writes meanwhile is read again."""
        for address, survey in self._surveys.items():
            with contextlib.suppress(_Unreadable):  # The process has unmapped some of it, or has ended.
                self._store_window(address, survey, survey.tracked, writer, buffer, runs_on=True)

    def records(self, writer: ImageWriter) -> tuple[Pages, ...]:
        return tuple(
            Pages(address, writer.include(layer.part), layer.part.serial, layer.pages, current)
            for address, window in self._windows.items()
            for layer, current in window.current_layers()
        )

    def _survey_region(self, pagemap: int, region: Region, is_tracked: bool) -> Iterator[tuple[int, int]]:
        """Adds a region to the surveys of its windows, and yields its guard pages."""
        for address, start, end in windows.spans(region.start, region.end):
            states = windows.read_states(pagemap, address, start, end)
            yield from windows.byte_runs(address, states.guards)
            if not states.private:
                continue
            survey = self._surveys.setdefault(address, _Survey())
            survey.private |= states.private
            survey.tracked |= states.private if is_tracked else 0
            survey.perhaps_zero |= 0 if region.inode else states.private & ~states.exclusive
            if TRACKED_FLAG in region.flags:  # Pages that `mremap` has brought may have a stale protection.
                survey.unwritten |= states.private & states.write_protected

    def _store_window(
        self,
        address: int,
        survey: _Survey,
        among: int,
        writer: ImageWriter,
        buffer: PageBuffer,
        runs_on: bool,
    ) -> int:
        """Returns the number of pages that were stored before, and have changed."""
        window = self._windows[address]
        wanted = among & (window.suspect | ~window.stored)
        if _is_most(wanted, among):
            wanted = among
        if not wanted:
            return 0
        try:
            buffer.read(self._pid, address, wanted)
        except OSError as error:
            raise _Unreadable(str(error)) from error
        window.suspect &= ~wanted
        zeros = _zero_pages(buffer.view, wanted & survey.perhaps_zero)
        wanted &= ~zeros
        window.stored &= ~zeros
        changed = _update_hashes(window, buffer.view, wanted) if runs_on or window.hashes else wanted
        changed_again = (changed & window.stored).bit_count()
        if _is_most(changed, among):
            changed = wanted  # This makes the older layers needless.
        if changed:
            pieces = (buffer.view[offset : offset + size] for offset, size in windows.byte_runs(0, changed))
            window.layers.append(_Layer(writer.write(changed.bit_count() * PAGE_BYTES, pieces), changed))
            window.stored |= changed
        window.layers = [layer for layer, _ in window.current_layers()][::-1]
        return changed_again


class _Unreadable(OSError):
    """A process's memory could not be read, as opposed to sent."""


def _is_most(some: int, pages: int) -> bool:
    return 2 * some.bit_count() > pages.bit_count()


def _zero_pages(view: memoryview, pages: int) -> int:
    zeros = 0
    for first, last in windows.runs(pages):
        for page in range(first, last):
            if _ZERO_PAGE.startswith(view[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]):
                zeros |= 1 << page
    return zeros


def _update_hashes(window: _Window, view: memoryview, pages: int) -> int:
    """Hashes these pages, and returns those that are not stored as they now are."""
    if not window.hashes:
        window.hashes = bytearray(WINDOW_PAGES * _HASH_BYTES)
    changed = pages & ~window.stored
    for first, last in windows.runs(pages):
        offsets = range(first * PAGE_BYTES, last * PAGE_BYTES, PAGE_BYTES)
        new = [hashlib.sha1(view[at : at + PAGE_BYTES], usedforsecurity=False).digest() for at in offsets]
        place = slice(first * _HASH_BYTES, last * _HASH_BYTES)
        old = window.hashes[place]
        window.hashes[place] = b"".join(new)
        if window.stored and window.hashes[place] != old:
            for index, digest in enumerate(new):
                if not old.startswith(digest, index * _HASH_BYTES):
                    changed |= 1 << first + index
    return changed
