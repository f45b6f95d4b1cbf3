"""Recognises a file's compression by its first bytes, since the names and types of layers often lie."""

import bz2
import gzip
import lzma
import re
import zlib
from typing import IO, cast

import zstandard

ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstandard.ZstdError)
"""Reading damaged data raises one of these."""

_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")


def decompress(file: IO[bytes]) -> IO[bytes]:
    """Returns a stream of the file's content, which is the file itself if it is not compressed."""
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(file))
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if _BZIP2.match(start):
        return bz2.open(file)
    if _ZSTD.match(start):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False)
    return file
