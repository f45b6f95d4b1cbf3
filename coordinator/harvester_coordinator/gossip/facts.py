"""Holds a coordinator's facts, in buckets whose checksums show where two coordinators differ."""

import hashlib
import struct
import zlib
from collections.abc import Container, Iterable, Iterator

from harvester_coordinator.gossip.packets import BUCKETS, NO_AUTHOR, Fact

FACTS_MAX = 80_000
"""This bounds the facts that have an author. The others are signed, and are never refused."""
Subject = tuple[str, str]
_SUMS = struct.Struct(f">{BUCKETS}I")
_MODULUS = 1 << 32


def size_of(fact: Fact) -> int:
    """Returns an upper bound on the fact's size on the wire."""
    return len(fact.author) + len(fact.topic) + len(fact.body) + 18


def _fingerprint(fact: Fact) -> int:
    text = f"{fact.author} {fact.topic} {fact.version} ".encode() + fact.body
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())


class Facts:
    def __init__(self) -> None:
        self.held: dict[Subject, Fact] = {}
        self.checksum = 0
        self._authored = 0
        self._buckets: list[dict[Subject, int]] = [{} for _ in range(BUCKETS)]
        self._sums = [0] * BUCKETS

    def is_news(self, fact: Fact) -> bool:
        if (old := self.held.get((fact.author, fact.topic))) is None:
            return self._authored < FACTS_MAX or fact.author == NO_AUTHOR
        return fact.beats(old)

    def put(self, fact: Fact) -> None:
        subject = fact.author, fact.topic
        index = zlib.crc32(f"{fact.author} {fact.topic}".encode()) % BUCKETS
        bucket = self._buckets[index]
        fingerprint = _fingerprint(fact)
        change = fingerprint - bucket.get(subject, 0)
        if subject not in self.held and fact.author != NO_AUTHOR:
            self._authored += 1
        self.held[subject] = fact
        bucket[subject] = fingerprint
        self._sums[index] = (self._sums[index] + change) % _MODULUS
        self.checksum = (self.checksum + change) % _MODULUS

    def sums(self) -> bytes:
        return _SUMS.pack(*self._sums)

    def differing(self, sums: bytes) -> list[int]:
        return [index for index, theirs in enumerate(_SUMS.unpack(sums)) if theirs != self._sums[index]]

    def fingerprints(self, buckets: Iterable[int]) -> list[int]:
        return [fingerprint for index in buckets for fingerprint in self._buckets[index].values()]

    def other_than(self, buckets: Iterable[int], fingerprints: Container[int]) -> Iterator[Fact]:
        for index in buckets:
            for subject, fingerprint in self._buckets[index].items():
                if fingerprint not in fingerprints:
                    yield self.held[subject]
