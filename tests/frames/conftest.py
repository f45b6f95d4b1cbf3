import pytest

from harness.verifying import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
