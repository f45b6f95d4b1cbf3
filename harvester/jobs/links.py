"""Follows the links on a path in a job's folder, as long as they stay inside that folder."""

import errno
import os
from collections.abc import Callable
from pathlib import PurePosixPath

_LINKS_MAX = 40


class LeadsOutside(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EXDEV, "it leads out of the job's folder")


def resolve(path: str, target_of: Callable[[str], str | None], folder: str) -> str:
    """Returns the path from the top of the job's folder, with no link and no `..` left in it.

    `target_of` returns the target of a link, returns None for anything else, and raises for a missing path.
    `folder` is the full path at which the job sees its folder. A link may spell that out.
    """
    reached: list[str] = []
    ahead = _names(path, folder)
    links = 0
    while ahead:
        name = ahead.pop(0)
        if name == "..":
            if not reached:
                raise LeadsOutside
            reached.pop()
        elif (target := target_of("/".join((*reached, name)))) is None:
            reached.append(name)
        else:
            links += 1
            if links > _LINKS_MAX:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            if target.startswith("/"):
                reached.clear()
            ahead = _names(target, folder) + ahead
    return "/".join(reached)


def _names(path: str, folder: str) -> list[str]:
    parsed = PurePosixPath(path)
    if not parsed.is_absolute():
        return list(parsed.parts)
    if not parsed.is_relative_to(folder):
        raise LeadsOutside
    return list(parsed.relative_to(folder).parts)
