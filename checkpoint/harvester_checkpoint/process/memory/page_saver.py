"""Stores a process's private pages, so that each checkpoint adds only those that have changed.

A window's pages lie in *layers*, each of which is one part of the image. The first holds them all, and each
later one holds those that had changed by a later checkpoint. Once the layers hold much that is outdated, the
window is folded: it is stored afresh as one layer.

A page is unchanged if the kernel says that it has not been written, or else if its hash is the same.
"""

import contextlib
import hashlib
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
from harvester_checkpoint.process.memory.page_buffer import PageBuffer, Unreadable
from harvester_checkpoint.process.memory.windows import WINDOW_PAGES
from harvester_checkpoint.process.memory.write_tracking import TRACKED_FLAG, WriteTracker
from harvester_checkpoint.process.tasks.remote import Remote

_LAYERS_MAX = 16
_OUTDATED_SHARE_MAX = 1 / 3
_NEARLY_ALL = 7 / 8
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
        self.exclusive = 0
        self.perhaps_zero = 0
        """These anonymous pages may be the kernel's one page of zeros, which takes no memory."""


class _Copy(NamedTuple):
    """Some pages of one window, as they were read."""

    address: int
    among: int
    """These are the pages that were considered."""
    pages: int
    data: memoryview


class PageSaver:
    """Saves one process's pages, in three steps: `survey`, `copy` and `finish`.

    The process is halted for the first two.
    """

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
        self._copies: list[_Copy] = []
        self.changed_again = 0
        """This many pages had been stored before, and had changed by the last halt."""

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

    def copy(self, writer: ImageWriter, buffer: PageBuffer, *, runs_on: bool) -> None:
        """Copies the pages that may have changed. Those that the buffer cannot keep are stored at once."""
        self._copies = []
        self.changed_again = 0
        for address, survey in self._surveys.items():
            if wanted := self._wanted(address, survey.private):
                data = buffer.read(self._pid, address, wanted, are_exclusive=not wanted & ~survey.exclusive)
                copy = _Copy(address, survey.private, wanted, data)
                if runs_on and buffer.keep(data):
                    self._copies.append(copy)
                else:
                    self._store(copy, writer, runs_on)

    def store_in_advance(self, writer: ImageWriter, buffer: PageBuffer) -> None:
        """Stores the tracked pages while the process runs. One that it writes meanwhile is read again."""
        for address, survey in self._surveys.items():
            with contextlib.suppress(Unreadable):  # The process has unmapped some of it, or has ended.
                if wanted := self._wanted(address, survey.tracked):
                    data = buffer.read(self._pid, address, wanted)
                    self._store(_Copy(address, survey.tracked, wanted, data), writer, runs_on=True)

    def finish(self, writer: ImageWriter) -> tuple[Pages, ...]:
        """Stores the pages that were kept, and returns the records of all."""
        while self._copies:
            self._store(self._copies.pop(), writer, runs_on=True)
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
            survey.exclusive |= states.exclusive
            survey.tracked |= states.private if is_tracked else 0
            survey.perhaps_zero |= 0 if region.inode else states.private & ~states.exclusive
            if TRACKED_FLAG in region.flags:  # Pages that `mremap` has brought may have a stale protection.
                survey.unwritten |= states.private & states.write_protected

    def _wanted(self, address: int, among: int) -> int:
        window = self._windows[address]
        wanted = among & (window.suspect | ~window.stored)
        return among if _is_nearly_all(wanted, among) else wanted

    def _store(self, copy: _Copy, writer: ImageWriter, runs_on: bool) -> None:
        window = self._windows[copy.address]
        window.suspect &= ~copy.pages
        candidates = windows.each_page(
            copy.pages, copy.pages & self._surveys[copy.address].perhaps_zero, copy.data
        )
        zeros = sum(1 << page for page, content in candidates if _ZERO_PAGE.startswith(content))
        window.stored &= ~zeros
        wanted = copy.pages & ~zeros
        changed = _update_hashes(window, copy, wanted) if runs_on or window.hashes else wanted
        self.changed_again += (changed & window.stored).bit_count()
        if _is_nearly_all(changed, copy.among):
            changed = wanted  # This makes the older layers needless.
        if changed:
            runs = windows.offsets_among(copy.pages, changed)
            pieces = (copy.data[offset : offset + size] for offset, _, size in runs)
            window.layers.append(_Layer(writer.write(changed.bit_count() * PAGE_BYTES, pieces), changed))
            window.stored |= changed
        window.layers = [layer for layer, _ in window.current_layers()][::-1]


def _is_nearly_all(some: int, pages: int) -> bool:
    return some.bit_count() > _NEARLY_ALL * pages.bit_count()


def _update_hashes(window: _Window, copy: _Copy, pages: int) -> int:
    """Hashes these pages, and returns those that are not stored as they now are."""
    if not window.hashes:
        window.hashes = bytearray(WINDOW_PAGES * _HASH_BYTES)
    changed = pages & ~window.stored
    view = copy.data
    for offset, in_window, size in windows.offsets_among(copy.pages, pages):
        first = in_window // PAGE_BYTES
        offsets = range(offset, offset + size, PAGE_BYTES)
        new = [hashlib.sha1(view[at : at + PAGE_BYTES], usedforsecurity=False).digest() for at in offsets]
        place = slice(first * _HASH_BYTES, (first + len(new)) * _HASH_BYTES)
        old = window.hashes[place]
        window.hashes[place] = b"".join(new)
        if window.stored and window.hashes[place] != old:
            for index, digest in enumerate(new):
                if not old.startswith(digest, index * _HASH_BYTES):
                    changed |= 1 << first + index
    return changed
