"""Keeps a set of positions as sorted half-open ranges, which stay few even for a large array."""

from collections.abc import Iterable

Ranges = list[tuple[int, int]]


def with_ranges(ranges: Ranges, more: Iterable[tuple[int, int]]) -> Ranges:
    joined: Ranges = []
    for start, stop in sorted((*ranges, *more)):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def without(ranges: Ranges, positions: Iterable[int]) -> Ranges:
    unwanted = sorted(positions, reverse=True)
    left: Ranges = []
    for first, stop in ranges:
        start = first
        while unwanted and unwanted[-1] < stop:
            if (position := unwanted.pop()) >= start:
                left.append((start, position))
                start = position + 1
        left.append((start, stop))
    return [(start, stop) for start, stop in left if start < stop]
