"""Numbers that users reserve as second ids of their jobs."""

import pytest

from cores.stored_coordinator import StoredCoordinator
from harvester.client import numbers
from harvester.errors import RequestError
from harvester.protocol import messages
from harvester_coordinator.core import events
from harvester_coordinator.core.state import job_numbers


def test_any_number_of_a_block_finds_its_job_with_its_tags(ada):
    first, second = numbers.reserve(ada, 3), numbers.reserve(ada)
    assert (first, second) == (1, 4)
    later = ada.submit(number=second)
    earlier = ada.submit(number=first, tags={"log": "out-1.txt"})
    found = numbers.find(ada, ["1", "3", "4", "5", "01", later])
    assert {name: view.id for name, view in found.items()} == {
        "1": earlier,
        "3": earlier,
        "4": later,
        later: later,
    }
    assert (found["3"].number, found["3"].tags) == (1, {"log": "out-1.txt"})
    ada.ask(messages.Cancel("2"))
    assert ada.state_of(earlier) == "cancelled"
    ada.ask(messages.Forget("1"))
    with pytest.raises(RequestError, match=f"job {earlier} .* was deleted"):
        ada.state_of("1")
    assert numbers.find(ada, ["1"]) == {}


def test_more_jobs_are_found_than_one_reply_holds(ada):
    names = [str(number) for number in range(1, 451)]
    first = numbers.reserve(ada, 449)
    job = ada.submit(number=first)
    assert {name: view.id for name, view in numbers.find(ada, names).items()} == dict.fromkeys(
        names[:-1], job
    )


def test_a_number_serves_one_job_of_the_user_who_reserved_it(site, ada, eve):
    number = numbers.reserve(ada, 2)
    for member, wanted in ((eve, number), (ada, number + 1), (ada, 99)):
        with pytest.raises(RequestError, match="not reserved"):
            member.submit(number=wanted)
    job = ada.submit(number=number)
    with pytest.raises(RequestError, match="not reserved"):
        ada.submit(number=number)
    with pytest.raises(RequestError, match="you have no job"):
        eve.state_of(str(number))
    assert numbers.find(eve, [str(number), job]) == {}
    assert numbers.find(site.admin, [str(number)])[str(number)].id == job


def test_numbers_outlive_a_restart_and_are_never_given_twice(monkeypatch):
    monkeypatch.setattr(job_numbers, "UNUSED_BLOCKS_MAX", 1)
    monkeypatch.setattr("harvester_coordinator.core.state.retention.DELETIONS_MAX", 0)
    home = StoredCoordinator()
    home.handle(events.NumbersReserved("ada", 5))
    home.handle(events.NumbersReserved("ada", 5))
    home.restart()
    with pytest.raises(RequestError, match="not reserved"):
        home.submit(number=1)
    job = home.submit(number=6)
    home.restart()
    assert home.core.views.job_by_number(10).id == job
    home.handle(events.Forgotten(home.run(job)))
    home.restart()
    assert home.core.views.job_by_number(10) is None
    assert home.core.views.next_free_number == 11
