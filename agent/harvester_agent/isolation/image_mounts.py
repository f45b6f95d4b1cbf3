"""Plans the mounts that show an image as a guest's root, with a real folder or file at each mount point.

The image is read-only and shared between guests, and its links may lead anywhere. So where it lacks a mount
point, or has a link on the way to one, the last real folder on that way is rebuilt in memory: each of its
other entries is mounted there again. No mount then passes through a link of the image's.
"""

import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from harvester.model import EndReason
from harvester_agent.errors import AttemptAborted

_ROOT = Path("/")
_MOUNTS_MAX = 1500
"""bwrap takes 9,000 arguments at most."""


class ImageMounts(NamedTuple):
    words: list[str]
    """These are bwrap's arguments, which come before those for the mount points."""
    in_memory: list[Path]
    """These folders must be made read-only once everything is mounted. They are paths outside the image."""


def plan(image: Path, seen_at: Path, folders: Collection[Path], files: Collection[Path]) -> ImageMounts:
    """Shows `image` at `seen_at`. `folders` and `files` are the mount points, as the guest will see them."""
    replaced: dict[Path, set[str]] = {}
    for point in (*folders, *files):
        is_in_another = any(parent in folders for parent in point.parents)
        if not is_in_another and (obstacle := _first_obstacle(image, point, is_a_file=point in files)):
            replaced.setdefault(obstacle.parent, set()).add(obstacle.name)
    mounts: list[tuple[str, ...]] = [] if _ROOT in replaced else [("--ro-bind", str(image), str(seen_at))]
    for folder in sorted(replaced):
        mounts += _rebuild(inside(image, folder), inside(seen_at, folder), replaced[folder])
        if len(mounts) > _MOUNTS_MAX:
            raise AttemptAborted(
                EndReason.ENVIRONMENT,
                f"its image has too many entries in {folder} for {min(replaced[folder])} to be added there",
            )
    words = [word for mount in mounts for word in mount]
    return ImageMounts(words, [inside(seen_at, folder) for folder in replaced])


def inside(root: Path, path: Path) -> Path:
    return root / path.relative_to(_ROOT)


def has_a_link_on_the_way(image: Path, folder: Path) -> bool:
    obstacle = _first_obstacle(image, folder, is_a_file=False)
    return obstacle is not None and os.path.lexists(inside(image, obstacle))


def _first_obstacle(image: Path, point: Path, *, is_a_file: bool) -> Path | None:
    """Returns the first path on the way to a mount point that is missing or of the wrong kind."""
    for step in reversed((point, *point.parents[:-1])):
        is_right = stat.S_ISREG if is_a_file and step == point else stat.S_ISDIR
        try:
            if not is_right(os.lstat(inside(image, step)).st_mode):
                return step
        except OSError:
            return step
    return None


def _rebuild(source: Path, target: Path, left_out: Collection[str]) -> Iterator[tuple[str, ...]]:
    yield "--tmpfs", str(target)
    for entry in list(os.scandir(source)):
        if entry.name in left_out:
            continue
        if entry.is_symlink():
            yield "--symlink", os.readlink(entry), str(target / entry.name)
        else:
            yield "--ro-bind", entry.path, str(target / entry.name)
