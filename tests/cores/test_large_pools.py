"""An event costs no more in a large pool than in a small one, and a site need not list all its machines."""

import sys

import pytest
from msgspec.structs import replace

from cores.large_site import SITUATIONS, LargeSite
from cores.test_loans import Campus
from harvester_coordinator.core.agents.orders import orders_for
from harvester_coordinator.core.federation import advertising, lending


def lines_run(step):
    """Counts each line of Python, and each turn of a loop, however busy the computer is."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("situation", SITUATIONS)
def test_the_work_of_an_event_does_not_grow_with_the_pool(situation):
    costs = []
    for machines, sites in ((300, 4), (1200, 32)):
        step = situation(LargeSite(machines, sites))
        step()
        costs.append(lines_run(step))
    small, large = costs
    assert large < small + (1200 - 300)  # One look at each machine would take at least a line.


@pytest.mark.parametrize(
    ("machines", "lost_after_s", "expected_s"), [(4, 120, 0.01), (400, 120, 1), (400, 4, 0.5)]
)
def test_agents_spread_their_calls_by_the_sites_size_and_well_within_the_lease(
    machines, lost_after_s, expected_s
):
    site = LargeSite(machines, sites=0)
    site.core.state.config = site.core.state.config._replace(lost_after_s=lost_after_s)
    assert orders_for(site.core.state, site.names[0]).reconnect_s == expected_s


@pytest.fixture
def few_ads(monkeypatch):
    monkeypatch.setattr(advertising, "LISTED_IN_POOL_MAX", 2)
    monkeypatch.setattr(advertising, "_LISTED_MIN", 2)


@pytest.mark.usefixtures("few_ads")
@pytest.mark.parametrize("initiative", ["sender", "receiver", "symmetric"])
@pytest.mark.parametrize("information", ["on-change", "on-demand"])
def test_machines_that_are_not_listed_are_lent_too(initiative, information):
    campus = Campus([], [1] * 8, initiative=initiative, information=information)
    assert len(campus.sites[0].core.state.remote_sites.machines) == 2
    jobs = [campus.submit() for _ in range(8)]
    campus.run(60)
    assert sorted(campus.route(name) for name in jobs) == [[desk.name] for desk in campus.desks]


@pytest.mark.usefixtures("few_ads")
def test_a_new_kind_of_machine_is_listed_beyond_the_sites_share():
    campus = Campus([], [1] * 8)
    listed = {remote.ad.info.name for remote in campus.sites[0].core.state.remote_sites.machines.values()}
    desk = next(desk for desk in campus.desks if desk.name not in listed)
    name = campus.submit(cpus=2)
    campus.run(15)
    assert not campus.route(name)
    desk.info = replace(desk.info, cpus=2)
    desk.reboot()
    campus.run(30)
    assert campus.route(name) == [desk.name]


@pytest.mark.parametrize("policy", [{"information": "on-demand"}, {"initiative": "receiver"}], ids=str)
@pytest.mark.parametrize("position", [0, 3])
def test_the_only_machine_that_suits_a_job_is_offered_among_many(monkeypatch, policy, position):
    monkeypatch.setattr(lending, "_OFFERED_MAX", 2)
    campus = Campus([], [2 if number == position else 1 for number in range(8)], **policy)
    name = campus.submit(cpus=2)
    campus.run(120)
    assert campus.route(name) == [campus.desks[position].name]


@pytest.mark.usefixtures("few_ads")
@pytest.mark.parametrize(
    ("difference", "needs"),
    [
        ({"python": "3.99"}, {"require": "python == '3.99'"}),
        ({"memory_bytes": (100 << 30) + (600 << 20)}, {"memory_bytes": (100 << 30) + (500 << 20)}),
    ],
    ids=["python", "memory"],
)
def test_a_machine_is_listed_if_it_alone_could_run_some_job(difference, needs):
    campus = Campus([], [1] * 8)
    for desk in campus.desks:
        desk.info = replace(desk.info, memory_bytes=100 << 30)
        desk.reboot()
    campus.run(30)
    known = campus.sites[0].core.state.remote_sites.machines
    listed = {remote.ad.info.name for remote in known.values()}
    desk = next(desk for desk in campus.desks if desk.name not in listed)
    desk.info = replace(desk.info, **difference)
    desk.reboot()
    name = campus.submit(**needs)
    campus.run(60)
    assert campus.route(name) == [desk.name]
