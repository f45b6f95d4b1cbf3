"""What an agent tells its pool about its sources of packages."""

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.model import CONDA_CHANNELS, PYTHON_INDEX
from harvester_agent.environments import source_monitor
from harvester_agent.environments.cache import EnvironmentCache


def test_malformed_settings_of_pip_put_the_index_out_of_reach(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("index-url = with no section")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "missing.toml"))
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delitem(source_monitor._CHECKS, CONDA_CHANNELS)
    cache = EnvironmentCache(tmp_path / "cache", AgentSettings(**settings.resolve("agent", {}, None)))
    told = []

    troubles = source_monitor.SourceMonitor(cache, told.append).check()

    assert "pip.conf are malformed" in troubles[PYTHON_INDEX]
    assert told[-1].unreachable == (PYTHON_INDEX,)
