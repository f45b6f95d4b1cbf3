"""A job whose inputs are left open waits for its user to complete them, but not for ever."""

import time

import pytest

from harvester.errors import RequestError
from harvester.protocol import messages


def test_a_job_starts_with_the_inputs_that_close_it(ada, agent):
    job = ada.submit({"first": b"1"}, inputs_open_s=600)
    assert not agent.report().start
    inputs = ada.upload({"first": b"1", "late": b"2"})
    for _ in range(2):  # A request may be repeated.
        ada.ask(messages.CloseInputs(job, inputs))
    assert [assignment.spec.inputs for assignment in agent.report().start] == [inputs]


def test_a_job_whose_user_is_silent_starts_and_then_keeps_its_inputs(site, ada, agent):
    job = ada.submit({"first": b"1"}, inputs_open_s=5)
    site.tick(time.time() + 6)
    assert agent.report().start
    with pytest.raises(RequestError, match="can no longer be changed"):
        ada.ask(messages.CloseInputs(job, ada.upload({"late": b"2"})))


def test_closing_the_inputs_does_not_end_the_wait_for_a_date(ada, agent):
    job = ada.submit(inputs_open_s=5, not_before=time.time() + 600)
    ada.ask(messages.CloseInputs(job))
    assert not agent.report().start
