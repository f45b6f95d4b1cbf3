"""Defines a row of the table, and what the groups of rows share."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import (
    images,
    ours,
)
from harness.lab import Lab

GIB = 1 << 30
options = argparse.Namespace()
"""The command line fills this in before any row is measured."""


class Row(NamedTuple):
    what: str
    unit: str
    aim: float | None
    measured: float
    peers: dict[str, float]

    def __str__(self) -> str:
        aim = (
            "" if self.aim is None else f"{self.aim:.4g}, {'met' if self.measured <= self.aim else 'MISSED'}"
        )
        peers = (f"{name} {value:.3g} ({value / self.measured:.1f}x)" for name, value in self.peers.items())
        return f"| {self.what} | {self.measured:.3g} {self.unit} | {aim} | {'; '.join(peers)} |"


def in_lab(measure: Callable[..., Any], *arguments: object) -> Any:
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Lab(Path(root))) as lab:
        if measure.__module__ in (ours.__name__, images.__name__):
            lab.coordinator()
        try:
            return measure(lab, *arguments)
        except AssertionError:
            print(lab.transcript(), file=sys.stderr)
            raise


def htcondor(measure: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    return {"HTCondor": in_lab(measure, *arguments)} if options.htcondor else {}
