"""An option that is given twice never loses a value in silence."""

import sys

import click
import pytest

from harvester.cli import command_line, repeated_options
from harvester.cli.commands import harvester
from harvester.cli.remote_run_options import remote_run
from harvester.jobs.request import JobRequest
from harvester_agent.cli import agent


@pytest.mark.parametrize(
    ("command", "words", "told"),
    [
        (remote_run, "--array 1-3 --array=7 true", "--array is given twice, with different values; join"),
        (remote_run, "--require gpus>0 -d --require dedicated true", "--require is given twice"),
        (remote_run, "--on a --on b true", "--on is given twice"),
        (remote_run, "--env A=1 --env A=2 true", "--env sets A twice"),
        (harvester, "logs last --task 1 --task 2", "--task is given twice"),
    ],
)
def test_different_values_are_refused(command, words, told, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["program", *words.split()])
    assert command_line.run(command, "program", failure_code=1, usage_code=2) == 2
    assert told in capfd.readouterr().err


@pytest.mark.parametrize(
    "words", ["--cpus 2 --cpus 2 true", "--input a --input b true", "--cpus 1 job.py --cpus 2 --cpus 3"]
)
def test_repeats_that_lose_nothing_pass(words, capfd):
    repeated_options.report(remote_run, words.split())
    assert not capfd.readouterr().err


def test_a_keyword_takes_one_value_too():
    with pytest.raises(ValueError, match="require takes one value, and was given 2"):
        JobRequest.from_keywords({"require": ["gpus > 0", "dedicated"]}, {"require"})


def test_a_daemon_says_which_value_counts(capfd):
    words = ["--cpus", "1", "--cpus", "2"]
    assert harvester.resolve_command(click.Context(harvester), ["agent", *words]) == ("agent", agent, words)
    assert "--cpus is given twice; only the last one counts" in capfd.readouterr().err
