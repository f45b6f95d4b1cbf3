"""Makes the secret that every request to `harvester web` must carry."""

import os
import re
import secrets
import sys
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.formatting.text import decode_typed

_LENGTH_MIN = 20
_TOKEN = re.compile(rf"[A-Za-z0-9._~-]{{{_LENGTH_MIN},512}}")


def new() -> str:
    return secrets.token_hex(24)


def kept_in(path: Path) -> str:
    """Returns the token in a file. If there is no such file, it is made with a new token."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return _read(path)
    with open(descriptor, "w") as file:
        file.write(token := new())
    return token


def _read(path: Path) -> str:
    if sys.platform != "win32" and path.stat().st_mode & 0o007:
        raise HarvesterError(f"every account on this machine can reach {path}; run `chmod o= {path}`")
    try:
        token = decode_typed(path.read_bytes()).strip()
    except HarvesterError as error:
        raise HarvesterError(f"{path}: {error}") from None
    if not _TOKEN.fullmatch(token):
        raise HarvesterError(
            f"{path} must hold one token of at least {_LENGTH_MIN} letters and digits; "
            "remove the file to get a new one"
        )
    return token
