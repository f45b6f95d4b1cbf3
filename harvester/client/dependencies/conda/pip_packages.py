"""Pins the Python packages that pip adds to a conda environment."""

from pathlib import Path

from harvester.client.dependencies.conda.contents import Contents
from harvester.client.dependencies.usage import Submission
from harvester.model import Environment


def find(submission: Submission, contents: Contents, source: Path) -> Environment:
    return Environment(contents.python)
