"""Says where each of a job's files belongs: in its root, or in one of the far folders that it was given."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from harvester.client.batch_jobs.records import FollowedJob
from harvester.jobs.changes import Tree
from harvester_checkpoint.store.manifest import Entry, File

_Value = TypeVar("_Value")


class Destination(NamedTuple):
    """A local folder, and the part of a job's files that goes to it."""

    folder: Path
    prefix: bytes = b""
    """The places of those files in the job start with this."""
    left_out: tuple[bytes, ...] = ()
    """These folders at the top of the job hold what goes elsewhere."""

    def path_of(self, place: bytes) -> bytes | None:
        """Returns the path from this folder of one of the job's files, if it belongs here."""
        if not place.startswith(self.prefix) or place.partition(b"/")[0] in self.left_out:
            return None
        return place.removeprefix(self.prefix)

    def place_of(self, local: str) -> bytes | None:
        """Returns the place in the job of a local file, if it lies in this folder."""
        top = str(self.folder).removesuffix(os.sep) + os.sep
        if not local.startswith(top):
            return None
        return self.prefix + os.fsencode(local.removeprefix(top).replace(os.sep, "/"))

    def part_of(self, by_place: Mapping[bytes, _Value]) -> dict[bytes, _Value]:
        return {path: value for place, value in by_place.items() if (path := self.path_of(place))}

    def tree_of(self, tree: Tree) -> Tree:
        if not (self.prefix or self.left_out):
            return tree
        return {path: self._moved(entry, path) for path, entry in self.part_of(tree).items()}

    def _moved(self, entry: Entry, path: bytes) -> Entry:
        if isinstance(entry, File) and entry.link_group:
            return replace(entry, path=path, link_group=self.path_of(entry.link_group))
        return replace(entry, path=path)


def destinations_of(job: FollowedJob) -> list[Destination]:
    """Only the submitter's own record decides these, so no job can choose where it writes."""
    far = [Destination(Path(folder), os.fsencode(f"{place}/")) for folder, place in job.far_folders.items()]
    return [Destination(Path(job.root), left_out=tuple(each.prefix.partition(b"/")[0] for each in far)), *far]
