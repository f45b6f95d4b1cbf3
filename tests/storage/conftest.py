import contextlib

import pytest

from harness.databases import PostgresSite, SqliteSite


@pytest.fixture(params=["sqlite", "postgres"])
def site(request):
    """A database with only a site's own record, on each back end in turn."""
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
def sqlite_site(tmp_path):
    with contextlib.closing(SqliteSite(tmp_path / "pool.db")) as made:
        yield made


@pytest.fixture
def postgres_site(postgres):
    with contextlib.closing(PostgresSite(postgres)) as made:
        yield made
