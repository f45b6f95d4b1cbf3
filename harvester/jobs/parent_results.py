"""Reads the results of a job's parents, and gives their files the paths that they have in its folder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from harvester.jobs import changes
from harvester.jobs.appended_files import Contents, Growth, growths_in
from harvester.jobs.changes import Tree, by_path, has_same_content
from harvester.model.parents import Delivery, DependencyOutput
from harvester_checkpoint.store.blobs import Blob, StoreError
from harvester_checkpoint.store.manifest import Entry, File, Folder, Manifest, Obsolete, Redirections


class ParentResult(NamedTuple):
    job: str
    given: Tree
    made: Tree
    obsolete: tuple[Obsolete, ...]
    delivery: Delivery
    growths: dict[bytes, Growth]
    redirections: Redirections | None
    unjoined: tuple[bytes, ...]

    def overruled_by(self, inputs: Tree) -> Iterator[Obsolete]:
        """Yields the versions of this result that its user has changed, as a later job's inputs show."""
        if self.delivery is Delivery.NOT_YET:
            return
        for path in changes.changed_paths(self.made, self.given):
            present = inputs.get(path)
            is_edited = present is not None and not has_same_content(present, self.given.get(path))
            is_overruled = is_edited or self.delivery is Delivery.INTO_THE_INPUTS
            if is_overruled and not has_same_content(self.made[path], present):
                yield changes.as_obsolete(self.made[path])


class _Relocation:
    """Turns paths from one root into paths from another, if both roots are known."""

    def __init__(self, old: bytes, new: bytes) -> None:
        self.is_needed = bool(old and new) and old != new
        self._old = old.rstrip(b"/") + b"/"
        self._new = new.rstrip(b"/") + b"/"

    def of(self, path: bytes) -> bytes | None:
        """Returns None for a path that is not below the new root."""
        if not self.is_needed:
            return path
        whole = self._old + path
        return whole.removeprefix(self._new) if whole.startswith(self._new) else None

    def tree(self, entries: Iterable[Entry]) -> Tree:
        if not self.is_needed:
            return by_path(entries)
        top = (self.of(b"") or b"").rstrip(b"/")
        if top and (b"\0" in top or not {b"", b".", b".."}.isdisjoint(top.split(b"/"))):
            raise StoreError(f"the list of files has an unsafe root: {self._old[:200]!r}")
        moved: list[Entry] = [Folder(path) for path in sorted(changes.with_folders([top])) if path]
        for entry in entries:
            if path := self.of(entry.path):
                moved.append(self._at(path, entry))
        return by_path(moved)

    def obsolete(self, versions: Iterable[Obsolete], trees: Sequence[Tree]) -> Iterator[Obsolete]:
        """A fingerprint covers the path, so each version is looked for among these relocated trees."""
        for old in versions:
            path = self.of(old.path)
            for entry in (tree[path] for tree in trees if path and path in tree):
                if changes.fingerprint(replace(entry, path=old.path)) == old.fingerprint:
                    yield replace(old, path=entry.path, fingerprint=changes.fingerprint(entry))
                    break

    def _at(self, path: bytes, entry: Entry) -> Entry:
        if isinstance(entry, File) and entry.link_group:
            return replace(entry, path=path, link_group=self.of(entry.link_group))
        return replace(entry, path=path)


def maker_of(job: str, files: Blob) -> str:
    """Names the task that has left a result, in the same way for every job that gets its additions."""
    return f"{job}-{b''.join(files.chunks)[:8].hex()}"


def as_seen_from(
    root: bytes,
    inputs: Tree,
    parents: Sequence[DependencyOutput],
    load: Callable[[Blob], Manifest],
    contents: Contents,
) -> list[ParentResult]:
    """Leaves out the files that lie outside the job's root. `inputs` are its own."""
    relocations = []
    results = []
    for parent in parents:
        files = load(parent.files)
        parents_inputs = load(parent.inputs)
        relocations.append(relocation := _Relocation(parents_inputs.root, root))
        given = relocation.tree(parents_inputs.entries)
        made = relocation.tree(files.entries)
        # Only what has changed is kept, since there may be a thousand parents with large folders.
        replaced = filter(None, (relocation.of(old.path) for old in files.obsolete))
        paths = changes.with_folders((*changes.changed_paths(made, given), *replaced))
        redirections = parents_inputs.redirections
        maker = maker_of(parent.job, parent.files)
        growths = growths_in(files, by_path(parents_inputs.entries), redirections, maker, contents)
        results.append(
            ParentResult(
                parent.job,
                _only(paths, given),
                _only(paths, made),
                files.obsolete,
                parent.delivery,
                {
                    place: each
                    for path, each in growths.items()
                    if (place := relocation.of(path)) and place in paths
                },
                redirections,
                tuple(filter(None, map(relocation.of, files.unjoined))),
            )
        )
    trees = [inputs, *(tree for result in results for tree in (result.given, result.made))]
    return [
        result._replace(obsolete=tuple(relocation.obsolete(result.obsolete, trees)))
        if relocation.is_needed
        else result
        for result, relocation in zip(results, relocations, strict=True)
    ]


def _only(paths: set[bytes], tree: Tree) -> Tree:
    return {path: entry for path, entry in tree.items() if path in paths}
