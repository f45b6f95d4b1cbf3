"""Tells which wheels this machine can install."""

from functools import cache

from packaging import tags


@cache
def ranks_for(python: str) -> dict[tags.Tag, int]:
    """Numbers the tags that a minor version of Python accepts here, from the one that it likes best."""
    version = tuple(map(int, python.split(".")))
    interpreter = "cp" + python.replace(".", "")
    accepted = [*tags.cpython_tags(version), *tags.compatible_tags(version, interpreter)]
    return {tag: rank for rank, tag in enumerate(accepted)}
