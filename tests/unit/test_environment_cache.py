"""The cache of built environments, with builds that only write files."""

import os
from pathlib import Path

import pytest

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester_agent.environments.cache import EnvironmentCache

SETTINGS = AgentSettings(**settings.resolve("agent", {}, None))


def carry_on() -> None:
    pass


def build(folder: Path) -> None:
    folder.mkdir()
    (folder / "built-at").write_text(str(folder))


def test_an_environment_is_built_once_and_at_its_final_path(tmp_path):
    cache = EnvironmentCache(tmp_path, SETTINGS)
    with cache.pin("one", build, carry_on) as first:
        assert (first / "built-at").read_text() == str(first)
    with cache.pin("one", pytest.fail, carry_on) as again, cache.pin("two", build, carry_on) as other:
        assert again == first != other


def test_a_build_that_a_crash_cut_short_is_made_again(tmp_path):
    def crash(folder: Path) -> None:
        folder.mkdir()
        (folder / "half").touch()
        os._exit(0)

    cache = EnvironmentCache(tmp_path, SETTINGS)
    if not (child := os.fork()):
        with cache.pin("one", crash, carry_on):
            pass
    os.waitpid(child, 0)
    assert list(tmp_path.glob("environments/*/half"))
    with cache.pin("one", build, carry_on) as folder:
        assert os.listdir(folder) == ["built-at"]
