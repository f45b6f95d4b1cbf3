import contextlib

import pytest
from hypothesis import settings

from harness import cgroups
from harness.lab import Lab

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_share_of_the_cpu():
    """Guests get only what is left in their agent's cgroup, so other workers' tests must not run in it."""
    with cgroups.in_a_cpu_group_of_its_own():
        yield


@pytest.fixture
def bare_lab(tmp_path):
    """With nothing running yet."""
    with contextlib.closing(Lab(tmp_path)) as lab:
        yield lab
        print(transcript := lab.transcript())
    assert "harvester_agent/" not in transcript and "harvester_coordinator/" not in transcript, (
        "a daemon's traceback"
    )


@pytest.fixture(scope="session")
def postgres():
    """A server that the tests share. One that stops or pauses it must leave it running."""
    from harness.postgres import Postgres

    with contextlib.closing(Postgres()) as server:
        yield server


@pytest.fixture
def lab(bare_lab):
    bare_lab.coordinator()
    return bare_lab


@pytest.fixture
def pool(lab):
    """With one agent, called `a`."""
    lab.server("a")
    return lab
