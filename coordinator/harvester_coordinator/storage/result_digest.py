"""Hashes what replicas must agree on: their stdout and their files. Dates and moves make no difference."""

from collections.abc import Iterable

import msgspec
from blake3 import blake3

from harvester.jobs.changes import content_of, link_group_of, mode_of
from harvester.model import AttemptKey
from harvester_checkpoint.store.blobs import CHUNK_BYTES
from harvester_checkpoint.store.manifest import Manifest
from harvester_coordinator.storage.output import OutputFiles


def digest_result(output: OutputFiles, stdout: Iterable[tuple[AttemptKey, int]], files: Manifest) -> str:
    entries = sorted(files.entries, key=lambda entry: entry.path)
    listed = [(entry.path, content_of(entry), mode_of(entry), link_group_of(entry)) for entry in entries]
    deleted = sorted((old.path, old.fingerprint) for old in files.obsolete)
    digest = blake3(msgspec.msgpack.encode((listed, deleted)))
    for key, length in stdout:
        for offset in range(0, length, CHUNK_BYTES):
            digest.update(output.read(key, "stdout", offset, min(CHUNK_BYTES, length - offset)).data)
    return digest.hexdigest()
