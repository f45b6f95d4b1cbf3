"""Pins the packages of a `requirements.txt` that has come with a request.

`remote-run` trusts that file: it may name local files and other hosts, and have packages built. Whoever has
the token may do none of that on this machine. So only names and versions are accepted, and they are resolved
against the wheels of this machine's package index, which runs no package's code.
"""

import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from harvester.client.dependencies import lock_files
from harvester.client.dependencies.local_uv import LocalUv
from harvester.client.dependencies.pinning import with_marker
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, decode_typed, split_lines
from harvester.host import uv
from harvester.host.packages import HARVESTER, canonical
from harvester.model import Environment

FILE_NAME = "requirements.txt"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_COMMENT = re.compile(r"(^|\s)#.*")
_LOCAL_FILE = re.compile(r"\.(whl|zip|tar|t[gblx]z|gz|bz2|xz|lz|lzma|zst)$", re.IGNORECASE)
"""uv takes a name with such an ending for the path of a package's file."""


def pin(content: bytes, scratch: Path) -> Environment | None:
    """Returns the exact packages that the file asks for, or None if it lists none."""
    try:
        lines = list(_checked_lines(decode_typed(content)))
    except HarvesterError as error:
        raise HarvesterError(f"{FILE_NAME}: {error}") from None
    if not lines:
        return None
    # uv reads settings from the folders above its own, so no other account may be able to write to those.
    with tempfile.TemporaryDirectory(dir=scratch) as private:
        folder = Path(private)
        (folder / FILE_NAME).write_text("\n".join(lines), encoding="utf-8")
        lock = folder / "pylock.toml"
        local_uv = LocalUv(
            f"the packages in {FILE_NAME}", folder, uv.variables(folder), sys.executable, _PYTHON
        )
        flags = ("--quiet", "--only-binary", ":all:", *local_uv.python_flags, "--output-file", lock.name)
        local_uv.run("pip", "compile", *flags, FILE_NAME)
        entries = lock_files.selected_entries(tomllib.loads(lock.read_text(encoding="utf-8")), ())
        releases = [lock_files.release_of(entry, lock, _PYTHON, None) for entry in entries]
    hashes = {release.pin: tuple(release.hashes) for release in releases}
    return Environment(_PYTHON, tuple(sorted(hashes)), hashes=hashes)


def _checked_lines(text: str) -> Iterator[str]:
    """Yields each requirement, put together again from the parts that were checked."""
    for number, written in enumerate(split_lines(text), 1):
        if not (line := _COMMENT.sub("", written).strip()):
            continue
        try:
            wanted = Requirement(line)
        except (InvalidRequirement, RecursionError):
            wanted = None
        if wanted is None or wanted.url or _LOCAL_FILE.search(wanted.name) or "$" in line:
            raise HarvesterError(
                f"line {number}, {clip(line, 80)!r}, is not a name with versions, such as numpy>=2; "
                "for pip's options, URLs and paths, submit the job with `remote-run`"
            )
        if (name := canonical(wanted.name)) != HARVESTER:  # Every job can import it.
            extras = f"[{','.join(wanted.extras)}]" if wanted.extras else ""
            yield with_marker(f"{name}{extras}{wanted.specifier}", str(wanted.marker or ""))
