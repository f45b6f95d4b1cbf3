"""Keeps many small chunks in one file, which is called a *pack*, since a file costs more than their data.

Which chunks share a pack follows from the chunks themselves, and a pack is named after them. So the cache
needs no index, and a project in which one file has changed has the same packs but for one or two.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store.blobs import StoreError, digest_of
from harvester_checkpoint.store.chunks import ChunkStore

_SMALL_BYTES = 16 << 10
_WORTH_PACKING_CHUNKS = 64
_USUAL_PACK_BYTES = 64 << 10
_OVERHEAD_BYTES = 1 << 10
"""Each chunk counts as this much larger, so that tiny ones too fill a pack."""
_CHUNKS_PER_PACK_MAX = 256
_NAME_BYTES = 16
"""A pack's name is shorter than a digest, so a store never lists a pack among its chunks."""
_CHECKSUM_BYTES = 32

Packs = Mapping[bytes, Mapping[bytes, int]]
"""This gives each pack's name, with the lengths of its chunks by digest."""


def group(chunks: Mapping[bytes, int]) -> Packs:
    """Divides the small chunks among packs, in their order, unless they are only a few."""
    small = [(digest, size) for digest, size in chunks.items() if size <= _SMALL_BYTES]
    if len(small) < _WORTH_PACKING_CHUNKS:
        return {}
    groups: list[dict[bytes, int]] = [{}]
    for digest, size in small:
        groups[-1][digest] = size
        ends_its_pack = int.from_bytes(digest[-4:]) % _USUAL_PACK_BYTES < size + _OVERHEAD_BYTES
        if ends_its_pack or len(groups[-1]) == _CHUNKS_PER_PACK_MAX:
            groups.append({})
    return {digest_of(b"".join(members))[:_NAME_BYTES]: members for members in groups if members}


def names_by_digest(packs: Mapping[bytes, Iterable[bytes]]) -> dict[bytes, bytes]:
    return {digest: name for name, members in packs.items() for digest in members}


def fetch(packs: Packs, transfer: Transfer) -> Iterator[tuple[bytes, bytes]]:
    """Yields each pack's name and content, as soon as all of its chunks have arrived."""
    names = names_by_digest(packs)
    arrived: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
    for digest, data in transfer.fetch({digest: packs[name][digest] for digest, name in names.items()}):
        name = names[digest]
        arrived[name][digest] = data
        if len(arrived[name]) == len(packs[name]):
            body = msgspec.msgpack.encode(arrived.pop(name))
            yield name, digest_of(body) + body


class PackedChunkStore(ChunkStore):
    """A store that also serves the chunks in its packs. A pack is added as a chunk is, under its name.

    Packs stay for as long as the store does, and listing the store leaves out their chunks. A damaged pack is
    dropped whole, and its chunks are then missing.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._pack_names: dict[bytes, bytes] = {}
        self._last_read: tuple[bytes, dict[bytes, bytes]] = (b"", {})
        """Chunks are mostly read in the order in which they were packed."""
        for name in (bytes.fromhex(each) for each in os.listdir(folder) if _is_a_pack(each)):
            with contextlib.suppress(StoreError):
                self.note_packs({name: self._read_pack(name)})

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._pack_names or super().__contains__(digest)

    def note_packs(self, packs: Mapping[bytes, Iterable[bytes]]) -> None:
        """Notes which chunks are in these packs, which must have been added."""
        self._pack_names |= names_by_digest(packs)

    def get_unverified(self, digest: bytes, *, is_last_use: bool = False) -> bytes:
        if name := self._pack_names.get(digest):
            return self._read_pack(name).get(digest, b"")
        return super().get_unverified(digest, is_last_use=is_last_use)

    def remove(self, digest: bytes) -> None:
        self._pack_names.pop(digest, None)
        super().remove(digest)

    def _read_pack(self, name: bytes) -> dict[bytes, bytes]:
        last_name, chunks = self._last_read
        if name == last_name:
            return chunks
        try:
            content = super().get_unverified(name)
            body = content[_CHECKSUM_BYTES:]
            if digest_of(body) != content[:_CHECKSUM_BYTES]:
                raise StoreError(f"pack {name.hex()[:12]} is damaged")
        except StoreError:
            for digest, its_pack in self._pack_names.copy().items():
                if its_pack == name:
                    self._pack_names.pop(digest, None)
            self.remove(name)
            raise
        chunks = msgspec.msgpack.decode(body, type=dict[bytes, bytes])
        self._last_read = name, chunks
        return chunks


def _is_a_pack(file_name: str) -> bool:
    return len(file_name) == 2 * _NAME_BYTES and not file_name.startswith(".")
