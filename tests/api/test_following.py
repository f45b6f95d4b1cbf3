"""One long poll tells a user which of their own jobs have changed."""

from harvester.model import Role
from harvester.protocol import messages


def test_only_the_callers_own_changes_are_told(site):
    ada, bob = site.enrol("ada"), site.enrol("bob")
    first = ada.ask(messages.WatchOwnJobs())
    assert first.numbers is None
    own, others = (each.ask(messages.ReserveNumbers()).first for each in (ada, bob))
    ada.submit(number=own)
    bob.submit(number=others)
    second = ada.ask(messages.WatchOwnJobs(first.revision))
    assert second.numbers == [own]
    assert ada.ask(messages.WatchOwnJobs(second.revision)).numbers == []
    assert ada.ask(messages.WatchOwnJobs(second.revision + 1)).numbers is None


def test_a_task_is_told_of_once_it_starts_and_has_a_result_once_it_ends(site):
    ada, agent = site.enrol("ada"), site.enrol("desk", Role.AGENT)
    ask = messages.AskNews(ada.submit(), [(0, 1)])
    assert ada.ask(ask).tasks == []
    attempt = agent.start()
    (running,) = ada.ask(ask).tasks
    assert (running.machine, running.result) == ("desk", None)
    agent.finish(attempt, {"made": b"text"}, exit_code=3)
    (ended,) = ada.ask(ask).tasks
    assert ended.result.exit_code == 3 and ended.result.files
    assert ada.ask(messages.AskNews(ask.job, [])).tasks == []
