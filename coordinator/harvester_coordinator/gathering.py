"""Lays the files of all of a job's items into one folder. Nothing is copied: only a list is made."""

import os
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from harvester.arrays import Labels
from harvester.estate import Estate, by_path, with_bequests, with_folders
from harvester.messages import Bequest
from harvester.model import Harvest, JobSpec, Outcome
from harvester.text import clip
from harvester_checkpoint.blobs import StoreError
from harvester_checkpoint.manifest import Entry, File, Manifest
from harvester_coordinator.vault import Vault

_PIECE_BYTES = 16 << 20
_CLASHES_TOLD = 5


def gather(
    vault: Vault, user: str, spec: JobSpec, bequests: Iterable[Bequest], outcomes: Iterable[Outcome]
) -> tuple[Harvest, str]:
    """With what was found damaged, if anything. The caller must see to `vault.note_recorded`."""
    load, labels, damage = partial(vault.read_manifest, user), Labels(spec.array), ""
    try:
        given = by_path(with_bequests(load(spec.inputs).entries, bequests, load))
    except StoreError as error:
        return Harvest(), f"its files are damaged at the coordinator ({error}); submit it again"
    estate = Estate(given.values())
    for outcome in outcomes:
        label = labels.of(outcome.item)
        try:
            made = load(outcome.files).entries if outcome.files else ()
            estate.inherit(f"task-{label}", given, map(_as_voted, made) if spec.replicas > 1 else made)
        except StoreError as error:
            damage = f"the files of task {label} are damaged at the coordinator ({error}); submit it again"
    manifests = tuple(vault.add_manifest(user, Manifest(piece)) for piece in _pieces(estate.entries))
    clashes = ((_shown(path), _shown(beside)) for path, beside in estate.clashes[:_CLASHES_TOLD])
    return Harvest(manifests, tuple(clashes), len(estate.clashes)), damage


def _as_voted(entry: Entry) -> Entry:
    """Of a file's mode, replicas agree only on whether it can be run."""
    return replace(entry, mode=0o755 if entry.mode & 0o100 else 0o644) if isinstance(entry, File) else entry


def _pieces(entries: tuple[Entry, ...]) -> Iterable[tuple[Entry, ...]]:
    """A manifest has a limit, and an array has none on its files."""
    known, start, size = by_path(entries), 0, 0
    for stop, entry in enumerate(entries, 1):
        size += len(entry.path) + (64 + 34 * len(entry.blob.chunks) if isinstance(entry, File) else 256)
        if size >= _PIECE_BYTES or stop == len(entries):
            yield tuple(
                known[path] for path in sorted(with_folders(each.path for each in entries[start:stop]))
            )
            start, size = stop, 0


def _shown(path: bytes) -> str:
    return clip(os.fsdecode(path), 300)
