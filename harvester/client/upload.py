"""Holds the chunks of an upload. Files are hashed, and read again only for what the coordinator lacks."""

from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.jobs.changes import with_relative_link
from harvester_checkpoint.store.blobs import Blob, KeepChunk, digest_of
from harvester_checkpoint.store.manifest import Entry, File
from harvester_checkpoint.store.trees import ScannedFile


class FileChanged(HarvesterError):
    """A file no longer holds what was hashed."""


class Upload:
    """Knows where each chunk of one upload can be read: in memory, or in a file."""

    def __init__(self, selection: InputSelection, hash_chunk: KeepChunk = digest_of) -> None:
        self._selection = selection
        self._hash_chunk = hash_chunk
        self._in_memory: dict[bytes, bytes] = {}
        self._on_disk: dict[bytes, tuple[str, int, int]] = {}

    def add(self, found: ScannedFile, known: Entry | None = None) -> Entry:
        """Returns the entry for something on disk, and remembers where its chunks are."""
        entry = known or self._selection.hashes.describe(found, self._hash_chunk)
        for digest, offset, length in entry.blob.spans() if isinstance(entry, File) else ():
            self._on_disk[digest] = found.source, offset, length
        return with_relative_link(entry, self._selection.root)

    def add_file(self, found: ScannedFile) -> Blob:
        entry = self.add(found)
        assert isinstance(entry, File)
        return entry.blob

    def keep(self, data: bytes) -> bytes:
        """Adds a chunk that is in no file, and returns its digest."""
        self._in_memory[digest := digest_of(data)] = data
        return digest

    def read(self, digest: bytes) -> bytes:
        if digest in self._in_memory:
            return self._in_memory[digest]
        source, offset, length = self._on_disk[digest]
        with open(source, "rb") as file:
            file.seek(offset)
            data = file.read(length)
        if digest_of(data) != digest:
            self._selection.hashes.forget()
            raise FileChanged(
                f"{source} changed while it was being sent; try again once nothing writes to it"
            )
        return data
