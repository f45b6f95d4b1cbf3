"""The versions of Python for a test to run with. All but the tests' own are for `--full`."""

import sys

import pytest

from harness.systems import SYSTEMS
from harness.verifying import OWN

PYTHONS = [
    pytest.param(OWN, id="own"),
    *(
        pytest.param(SYSTEMS / f"python-{version}/bin/python", id=version, marks=pytest.mark.full)
        for version in ("3.11", "3.12", "3.13")
        if not sys.version.startswith(version)
    ),
]
