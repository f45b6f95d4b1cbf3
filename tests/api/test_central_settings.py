"""The coordinator's side of `harvester config`, and of `harvester doctor` for another machine."""

import pytest
from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.model import MachineInfo, Role
from harvester.model.central_settings import SettingAnswer, SettingStatus
from harvester.model.views import Finding
from harvester.protocol import messages


def report(agent, **fields):
    info = MachineInfo(agent.name, 1, 1 << 30, "linux", "x86_64", "3.11")
    agent.ask(replace(messages.Report("b007b007", 1, info, agent.availability, "", 1, 1 << 30), **fields))
    return agent.site.orders[agent.key.hex()]


def test_a_label_goes_before_the_pool_and_the_later_of_two_labels_before_the_earlier(site, agent):
    def change(value, label=None):
        site.admin.ask(messages.ChangeSetting("grace", value, label))
        return dict(site.orders[agent.key.hex()].settings).get("grace")

    agent.report()
    for label in ("a", "b"):
        site.admin.ask(messages.Label(("desk",), label))
    assert change("9m", "other") is None
    assert [change("1m"), change("2m", "b"), change("3m", "a"), change("4m")] == ["1m", "2m", "3m", "3m"]
    assert [change("5m", "b"), change(None, "b"), change(None, "a"), change(None)] == ["5m", "3m", "4m", None]
    site.admin.ask(messages.Label(("desk",), "other"))
    assert site.orders[agent.key.hex()].settings == (("grace", "9m"),)


def test_a_value_is_pending_until_the_machine_has_answered_that_very_value(site, agent):
    def status():
        ((machine,),) = [view.machines for view in site.admin.ask(messages.ListSettings()).settings]
        return machine.status

    site.admin.ask(messages.ChangeSetting("grace", "1m"))
    assert agent.report().settings == (("grace", "1m"),)
    assert status() == "pending"
    report(agent, settings=(SettingAnswer("grace", "1m", SettingStatus.APPLIED),))
    assert status() == "applied"
    site.admin.ask(messages.ChangeSetting("grace", "2m"))
    assert status() == "pending"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (messages.ChangeSetting("isolation", "none"), "only at the machine"),
        (messages.ChangeSetting("grace", "soon"), "not a duration"),
        (messages.ChangeSetting("grace", "1m", "a b"), "cannot be a label"),
        (messages.ChangeSetting("grace", "1m", "desk"), "desk is a machine"),
    ],
)
def test_the_coordinator_checks_a_setting_too(site, agent, change, complaint):
    agent.report()
    with pytest.raises(HarvesterError, match=complaint):
        site.admin.ask(change)
    assert agent.report().settings == ()


def test_each_checkup_gets_its_own_answer_from_the_machine_that_was_asked(site, agent):
    other = site.enrol("other", Role.AGENT)
    first, second = (messages.Examine(digit * 8, ("desk",)) for digit in "12")
    found = (Finding("disk", False, "full"),)
    agent.report()
    assert site.admin.ask(first).findings == site.admin.ask(second).findings == {}
    report(other, checkup=messages.Checkup(first.id, found))
    assert agent.report().checkup == first.id
    assert report(agent, checkup=messages.Checkup(first.id, found)).checkup == second.id
    assert (site.admin.ask(first).findings, site.admin.ask(second).findings) == ({"desk": found}, {})
