"""Reads the text of a submit file or a DAG, or of a file that one of them names."""

from pathlib import Path

from harvester.batch_files.htcondor.submitter import Files
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, decode_typed

_BYTES_MAX = 32 << 20


def read_typed(files: Files, path: Path, name: str) -> str:
    """An error calls the file by `name`, which is how the user wrote its path."""
    shown = repr(clip(name, 200))
    try:
        data = files.read(path, _BYTES_MAX + 1)
    except OSError as error:
        raise HarvesterError(f"cannot read {shown}: {error.strerror}; check the path") from None
    if len(data) > _BYTES_MAX:
        raise HarvesterError(f"{shown} is over {_BYTES_MAX >> 20} MiB; split it")
    try:
        return decode_typed(data)
    except HarvesterError as error:
        raise HarvesterError(f"in {shown}, {error}") from None
