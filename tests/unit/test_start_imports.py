"""A plain `remote-run` loads no more than it needs, since imports take most of a short job's time."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from harvester.cli import job_options
from harvester.cli.remote_run_options import remote_run
from harvester.jobs.request import InvalidRequest, JobRequest
from harvester.protocol import messages

LIST_MODULES = """
import sys
before = set(sys.modules)
from harvester.cli.quick_imports import quick_imports
with quick_imports():
    for name in sys.argv[1:]:
        __import__(name)
print(*set(sys.modules) - before)
"""
NEVER_NEEDED = (
    *("click", "rich", "nacl", "psutil", "dataclasses", "inspect", "typing_extensions", "subprocess"),
    *("logging", "harvester.batch_files", "harvester.config", "harvester.client.batch_jobs"),
    *("harvester.protocol.messages.agents", "harvester.protocol.messages.members"),
)
NEEDED_TO_FOLLOW = ("harvester.client.watch", "harvester.client.logs", "harvester.model.views")


def loaded_by(*modules):
    return set(subprocess.check_output([sys.executable, "-c", LIST_MODULES, *modules], text=True).split())


def test_following_a_job_loads_nothing_needless():
    loaded = loaded_by("harvester.cli.run_job", "harvester.cli.follow_job")
    assert loaded.issuperset(NEEDED_TO_FOLLOW)
    assert not loaded.intersection(NEVER_NEEDED)


def test_a_job_is_submitted_before_the_code_that_follows_it_is_loaded():
    assert not loaded_by("harvester.cli.remote_run", "harvester.cli.run_job").intersection(NEEDED_TO_FOLLOW)


def test_a_command_without_options_means_the_same_to_the_parser():
    words = ("job.py", "--", "--cpus", "2", "-d")
    flags = remote_run.make_context("remote-run", list(words)).params
    assert flags.pop("command") == words
    assert not any(flags.pop(name) for name in ("detach", "stdin", "each", "grid"))
    assert job_options.request_from(flags) == JobRequest()


def test_a_changed_request_is_checked_again():
    with pytest.raises(InvalidRequest, match="--time must be more than 0"):
        JobRequest().replace(time_s=0)


def test_each_message_is_found_under_its_own_name():
    for topic in pkgutil.iter_modules(messages.__path__, f"{messages.__name__}."):
        for name, value in vars(importlib.import_module(topic.name)).items():
            if getattr(value, "__module__", None) == topic.name and not name.startswith("_"):
                assert getattr(messages, name) is value
