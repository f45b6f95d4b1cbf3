"""Names an index or a set of installed packages by a short digest, which submitters and agents compare."""

import os
import re
from collections.abc import Iterable

from harvester_checkpoint.store.blobs import digest_of

_DIGEST_BYTES = 6


def index_digest(address: str) -> str:
    """Returns the digest of an index's address. It leaves out the login, so it reveals no password."""
    without_login = re.sub(r"(?<=://)[^/]*@", "", address).rstrip("/")
    return digest_of(without_login.encode())[:_DIGEST_BYTES].hex()


def installed_digest(python: str, path: Iterable[str]) -> str:
    """Returns the digest of a Python's minor version, and the names and versions of what is on its `path`."""
    folders = (folder for folder in path if folder.endswith("-packages") and os.path.isdir(folder))
    names = {name for folder in folders for name in os.listdir(folder) if name.endswith("-info")}
    return digest_of(" ".join([python, *sorted(names)]).encode())[:_DIGEST_BYTES].hex()
