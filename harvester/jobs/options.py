"""The options that describe a job. Every front end reads them with the parsers in this one table."""

import os
import re
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester.formatting.text import check_name, check_text
from harvester.formatting.units import parse_duration, parse_size
from harvester.jobs.arrays import parse_sweep
from harvester.model import (
    COPIES_MAX,
    LONG_TEXT_MAX,
    NODES_MAX,
    PORT_MAX,
    PROBE_PATH,
    REPLICAS_MAX,
    CheckpointMode,
    MigrationMode,
    Probe,
)

_SIGNAL = re.compile("SIG(HUP|INT|QUIT|ABRT|USR1|USR2|ALRM|TERM|TSTP|URG|XCPU|WINCH)")


class Option(NamedTuple):
    name: str
    """This is the flag without its dashes."""
    field: str
    """The value goes into this field of `JobRequest`."""
    parse: Callable[[str], object] | None
    """This raises `HarvesterError` for bad text. A switch has no parser."""
    metavar: str | None
    help: str
    repeats: bool = False


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", text) and least <= int(text) <= most):
            raise HarvesterError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _one_of(choices: type[StrEnum]) -> Callable[[str], StrEnum]:
    def parse(text: str) -> StrEnum:
        try:
            return choices(text.lower())
        except ValueError:
            raise HarvesterError(f"{text!r} is not one of {', '.join(choices)}") from None

    return parse


def _machine(text: str) -> str | None:
    return None if text == "*" else check_name(text)


def _requirement(text: str) -> str:
    from harvester.jobs import requirement  # It is slow to import, and most jobs have none.

    requirement.parse(check_text(text))
    return text


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise HarvesterError(f"{name!r} is not set here; set it, or write {name}=VALUE")
    return check_text(name), check_text(value if has_value else os.environ[name])


def _interpreter(text: str) -> str:
    path = os.path.abspath(text) if os.path.dirname(text) else text
    if not 0 < len(path) <= LONG_TEXT_MAX:
        raise HarvesterError(f"a path has 1 to {LONG_TEXT_MAX} characters")
    return check_text(path)


def _notice_url(text: str) -> str:
    """Leaves all other checks to the coordinator, and does not quote the URL, which may hold a secret."""
    if not (text.isascii() and 0 < len(text) <= LONG_TEXT_MAX):
        raise HarvesterError(f"a URL has 1 to {LONG_TEXT_MAX} ASCII characters, such as mailto:ada@lab.org")
    return text


def _resource(text: str) -> tuple[str, int]:
    name, has_count, count = (part.strip() for part in text.partition("="))
    return check_name(name), _whole_number(1, 999_999)(count) if has_count else 1


def _signal_name(text: str) -> str:
    name = "SIG" + text.strip().upper().removeprefix("SIG")
    if not _SIGNAL.fullmatch(name):
        raise HarvesterError(f"{text!r} is not a signal that a program can act on; write it like SIGUSR1")
    return name


def _probe(text: str) -> Probe:
    port, slash, rest = text.strip().partition("/")
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) <= PORT_MAX):
        raise HarvesterError(f"{text!r} does not start with a port; write it like 8000 or 8000/health")
    if not re.match(PROBE_PATH, slash + rest):
        raise HarvesterError(f"{text!r} has a path that HTTP does not allow; write a space as %20, and so on")
    return Probe(int(port), slash + rest)


OPTIONS = (
    Option("name", "name", check_text, "TEXT", "Call the job this in listings. Default: its command."),
    Option(
        "on", "on", _machine, "NAME", "Run on this machine. With auto, run here if this machine is quiet."
    ),
    Option("cpus", "cpus", _whole_number(1, 1_000_000), "N", "Give it this many cpus. Default: 1."),
    Option("gpus", "gpus", _whole_number(0, 1000), "N", "Give it this many GPUs."),
    Option(
        "memory", "memory_bytes", parse_size, "SIZE", "Set this much memory aside for it, and allow no more."
    ),
    Option("time", "time_s", parse_duration, "DURATION", "End it after this much running, over all moves."),
    Option(
        "require", "require", _requirement, "EXPR", 'Use only machines such as "memory >= 16G and dedicated".'
    ),
    Option("retries", "retries", _whole_number(0, 1000), "N", "Try again this often if it fails."),
    Option("input", "inputs", str, "PATH", "Send this too, even if it would be left out.", repeats=True),
    Option("env", "variables", _variable, "KEY[=VALUE]", "Pass a variable on, or set one.", repeats=True),
    Option("python", "python", _interpreter, "PATH", "Use this interpreter there, and install nothing."),
    Option("extra", "extras", check_text, "NAME", "Install this extra of pyproject.toml too.", repeats=True),
    Option(
        "image",
        "image",
        check_text,
        "REF|FILE",
        "Run it in this container image: a registry's, or an OCI or `docker save` archive.",
    ),
    Option(
        "checkpoint",
        "saving",
        _one_of(CheckpointMode),
        "auto|process|frames|folder|files|force|off",
        "Choose how it is saved: its processes, a Python script's frames, its folder as it is, "
        "or files that it writes on a signal. Default: auto, which needs nothing of the job.",
    ),
    Option(
        "checkpoint-every",
        "checkpoint_every_s",
        parse_duration,
        "DURATION",
        "Save it this often. With 0 it is saved only to move. Default: adapts to the job.",
    ),
    Option(
        "checkpoint-signal",
        "checkpoint_signal",
        _signal_name,
        "NAME",
        "With --checkpoint files, ask for a checkpoint with this signal. Default: SIGTERM.",
    ),
    Option("migrate", "migrate", _one_of(MigrationMode), "auto|disk|precopy", "Choose how it moves."),
    Option("network", "network", None, None, "Let it reach the network, on a machine that allows that."),
    Option("queue", "queue", check_name, "NAME", "Put it in this queue. Default: the queue called default."),
    Option(
        "priority", "priority", _whole_number(-1000, 1000), "N", "Among your own jobs, higher goes first."
    ),
    Option("after", "after", check_name, "ID", "Start once that job is done, with its files.", repeats=True),
    Option("array", "sweep", parse_sweep, "1-100", "Run a task for each number. Also 1,5,10-90:10."),
    Option("at-once", "at_once", _whole_number(1, 1_000_000), "N", "Run at most this many tasks together."),
    Option("replicas", "replicas", _whole_number(1, REPLICAS_MAX), "N", "Run it on N machines, and compare."),
    Option("nodes", "nodes", _whole_number(1, NODES_MAX), "N", "Run one rank on each of N machines."),
    Option(
        "service", "service", None, None, "Keep it up until it is cancelled: restart it whenever it ends."
    ),
    Option("copies", "copies", _whole_number(1, COPIES_MAX), "N", "Run a service on N machines. Default: 1."),
    Option(
        "probe",
        "probe",
        _probe,
        "PORT[/PATH]",
        "Restart a service whose port takes no connection, or that fails an HTTP GET of this path.",
    ),
    Option(
        "resource",
        "resources",
        _resource,
        "NAME[=N]",
        "Take a counted resource, such as a licence.",
        repeats=True,
    ),
    Option(
        "notify",
        "notify",
        _notice_url,
        "URL",
        "Report its end, failure or hold to mailto:ADDRESS, a webhook or a chat that the admin has allowed.",
        repeats=True,
    ),
    Option("stay", "stay", None, None, "If it cannot be saved, wait frozen for the owner to leave."),
)
