"""Follows links inside an image's folder as they would be followed if that folder were the root."""

import errno
import os

_LINKS_MAX = 40


def resolve(root: str, path: str) -> str:
    """Returns the real place of an image's path. It lies within `root` and has no link in it."""
    pending = path.split("/")[::-1]
    resolved: list[str] = []
    links = 0
    while pending:
        name = pending.pop()
        if name == "..":
            del resolved[-1:]
        elif name not in ("", "."):
            place = os.path.join(root, *resolved, name)
            if not os.path.islink(place):
                resolved.append(name)
                continue
            links += 1
            if links > _LINKS_MAX:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            target = os.readlink(place)
            if target.startswith("/"):
                resolved.clear()
            pending += target.split("/")[::-1]
    return os.path.join(root, *resolved)
