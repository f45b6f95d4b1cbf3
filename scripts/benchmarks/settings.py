"""How long a central setting takes to reach many agents."""

import time

from benchmarks.crowds import scripted_agents
from harness.lab import Lab
from harness.waiting import until
from harvester.protocol import messages

AGENTS = 1000


def reach_s(lab: Lab, agents: int = AGENTS) -> float:
    """Times `config set`, from the command's start until the coordinator has every agent's answer."""

    def has_reached_all() -> bool:
        views = lab.admin.ask(messages.ListSettings(), messages.Settings).settings
        return [each.status for view in views for each in view.machines] == ["applied"] * agents

    lab.coordinator()
    with scripted_agents(lab, agents):
        began = time.perf_counter()
        lab.admin.do("config", "set", "idle-after", "5m")
        until(has_reached_all, "every agent to apply the setting")
        return time.perf_counter() - began
