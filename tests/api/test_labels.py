"""Labels, and the names, labels and patterns by which commands find machines."""

import pytest
from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.membership import selectors
from harvester.model import Role
from harvester.protocol import messages


@pytest.fixture
def agents(site):
    agents = {name: site.enrol(name, Role.AGENT) for name in ("a1", "a2", "b1", "a[1]")}
    for agent in agents.values():
        agent.report()
    return agents


def selected(site, *wanted):
    machines = site.admin.ask(messages.ListMachines()).machines
    return [machine.name for machine in selectors.select(wanted, machines)]


def test_a_selector_is_a_name_then_a_label_then_a_pattern(site, agents):
    site.admin.ask(messages.Label(("a2", "b1"), "gpu"))
    assert selected(site, "a[1]") == ["a[1]"]
    assert selected(site, "gpu") == ["a2", "b1"]
    assert selected(site, "?1") == ["a1", "b1"]
    assert selected(site, "gpu", "a[12]") == ["a2", "b1", "a1"]
    site.admin.ask(messages.Label(("a2",), "gpu", remove=True))
    assert selected(site, "gpu") == ["b1"]
    with pytest.raises(HarvesterError, match="did you mean gpu"):
        selected(site, "a1", "gpus")
    with pytest.raises(HarvesterError, match="no machine matches 'c"):
        selected(site, "c*")


@pytest.mark.parametrize(
    ("request_", "complaint"),
    [
        (messages.Label(("a1",), "room 12"), "cannot be a label"),
        (messages.Label(("a1",), "a*"), "cannot be a label"),
        (messages.Label(("a1",), "b1"), "a machine is called b1"),
        (messages.Label(("a1", "c1"), "gpu"), "has no machine 'c1'"),
    ],
)
def test_a_bad_label_changes_no_machine(site, agents, request_, complaint):
    with pytest.raises(HarvesterError, match=complaint):
        site.admin.ask(request_)
    assert not any(machine.info.labels for machine in site.views.own_machines())


def test_a_job_can_require_a_label_which_no_agent_can_give_itself(site, agents, ada):
    ada.submit(require="'gpu' in labels")
    info = replace(site.views.machines[agents["a1"].key.hex()].info, labels=("gpu",))
    agents["a1"].ask(messages.Report("b007b007", 2, info, agents["a1"].availability, "idle", 1, 1 << 30))
    assert not any(orders.start for orders in site.orders.values())

    site.admin.ask(messages.Label(("b1",), "gpu"))
    orders = agents["b1"].report()
    assert (len(orders.start), orders.labels) == (1, ("gpu",))
