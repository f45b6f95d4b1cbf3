"""Describes a job for the lasting records, without the secrets that its user gave it."""

import shlex
from contextlib import suppress

from harvester.formatting.redaction import is_secret_name, redact, redact_command
from harvester.formatting.text import clip
from harvester.model import LONG_TEXT_MAX
from harvester_coordinator.core.state.records import Job

_NAME_LENGTH_MAX = 200


def command_of(job: Job) -> list[str]:
    return redact_command(job.spec.command_as_submitted, secrets_of(job))


def name_of(job: Job) -> str:
    """A job that was given no name is called by its command, cut short if that is long."""
    name = job.spec.name
    if len(name) >= LONG_TEXT_MAX:
        return clip(shlex.join(command_of(job)), _NAME_LENGTH_MAX)
    with suppress(ValueError):
        if shlex.join(words := shlex.split(name)) == name:
            return clip(shlex.join(redact_command(words, secrets_of(job))), _NAME_LENGTH_MAX)
    return clip(redact(name), _NAME_LENGTH_MAX)


def secrets_of(job: Job) -> list[str]:
    return [*job.notify, *(value for name, value in job.spec.env.items() if is_secret_name(name))]
