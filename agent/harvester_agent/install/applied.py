"""Records what each daemon was last started with, so that installing again restarts it only for a change."""

import hashlib
import shutil
from pathlib import Path

from harvester.config.agent import AgentSettings
from harvester_agent.install import state, steps
from harvester_agent.install.service_manager import Daemon, ServiceManager
from harvester_agent.install.steps import Step
from harvester_agent.isolation.sandbox import SYSTEM_PATH

_TOOLS = ("bwrap", "slirp4netns", "nvidia-smi")
"""An agent looks for these programs only as it starts, so it must restart when one appears."""


def is_current(manager: ServiceManager, daemon: Daemon, agent: AgentSettings) -> bool:
    return steps.is_written(_record(manager, daemon), _digest(manager, daemon, agent))


def record(manager: ServiceManager, daemon: Daemon, agent: AgentSettings) -> Step:
    def do() -> None:
        steps.write_whole(_record(manager, daemon), _digest(manager, daemon, agent).encode())

    return Step(f"note the {daemon}'s settings in {_record(manager, daemon)}", do)


def _record(manager: ServiceManager, daemon: Daemon) -> Path:
    """Returns the record's path. It lies in the program's folder, so an upgrade discards it."""
    return manager.layout.program / f"applied-{daemon}"


def _digest(manager: ServiceManager, daemon: Daemon, agent: AgentSettings) -> str:
    config = manager.home(daemon) / state.CONFIG
    # The date counts too: the daemon may have restarted between an edit and its undoing.
    facts: list[object] = [config.read_bytes(), config.stat().st_mtime_ns] if config.exists() else []
    if daemon == "agent":
        facts += (shutil.which(tool, path=SYSTEM_PATH) for tool in _TOOLS)
        facts += (share.path.is_dir() for share in agent.share or ())
    return hashlib.sha256(repr(facts).encode()).hexdigest()
