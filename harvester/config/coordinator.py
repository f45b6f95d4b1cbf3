"""Defines the coordinator's settings."""

from pathlib import Path

from msgspec import Struct

from harvester.config.database_url import DatabaseUrl
from harvester.config.definition import Setting
from harvester.config.parsers import (
    full_path,
    names_in,
    one_of,
    percentage,
    period,
    period_or_never,
    positive_number,
    switch,
    threshold,
    whole_number,
    words,
)
from harvester.config.presets import PRESET
from harvester.formatting.text import check_name
from harvester.formatting.units import parse_duration, parse_size
from harvester.model import MigrationMode
from harvester.protocol.address import DEFAULT_PORT, Address, Addresses


class CoordinatorSettings(Struct, frozen=True):
    preset: str
    listen: Address | None
    advertise: Addresses | None
    name: str | None
    lost_after: float
    keep_for: float
    keep_audit_for: float
    watts_per_cpu: float
    restart_limit: float
    quota: int
    database: DatabaseUrl | None
    data: Path | None
    backup_every: float | None
    backup_keep: int
    backup_folder: Path | None
    notify_allow: tuple[str, ...] | None
    mail_server: str | None
    alert: tuple[str, ...] | None
    wake: tuple[str, ...] | None
    transfer: str
    selection: str
    information: str
    location: str
    initiative: str
    send_above: float | None
    receive_below: float | None
    inform_every: float
    migrate: MigrationMode
    checkpoint_every: float | None
    lend: float
    lend_to: tuple[str, ...] | None
    gossip_every: float
    scheduler: str
    fair_share: str
    half_life: float
    preempt_after: float
    no_preemption: bool


def _way(text: str) -> MigrationMode:
    return MigrationMode(one_of("way", [way.value for way in MigrationMode])(text))


def _policy(text: str) -> str:
    return check_name(text.strip())


def _selectors(text: str) -> tuple[str, ...]:
    return ("*",) if "*" in map(str.strip, text.split(",")) else names_in(text)


SHARING = (
    Setting("transfer", _policy, "queue", "POLICY", "When work leaves: queue, load or relative."),
    Setting("selection", _policy, "waiting", "POLICY", "Which task goes: waiting or cheapest."),
    Setting(
        "information",
        _policy,
        "on-change",
        "POLICY",
        "How sites learn loads: on-change, periodic, poll or on-demand.",
    ),
    Setting(
        "location",
        _policy,
        "forecast",
        "POLICY",
        "Where a task goes: forecast, first, random, least-loaded or best-fit.",
    ),
    Setting(
        "initiative",
        one_of("initiative", ("symmetric", "sender", "receiver", "none")),
        "symmetric",
        "WHO",
        "Who starts a transfer: symmetric, sender, receiver or none.",
    ),
    Setting("send-above", threshold, None, "N", "The transfer policy's high threshold."),
    Setting("receive-below", threshold, None, "N", "The transfer policy's low threshold."),
    Setting("inform-every", period, "10s", "DURATION", "The time between pushes, polls, or repeated offers."),
    Setting("migrate", _way, "auto", "WAY", "How a job moves unless it says: auto, disk or precopy."),
    Setting("checkpoint-every", parse_duration, None, "DURATION", "How often a job is saved unless it says."),
    Setting("lend", percentage, "100%", "SHARE", "Most of this site's cpus that other sites may have."),
    Setting("lend-to", names_in, None, "LIST", "The coordinators that may borrow. Default: all."),
    Setting("gossip-every", period, "1s", "DURATION", "The length of a round of gossip."),
)

SCHEDULERS = ("default", "fcfs", "easy", "lookahead")

SCHEDULING = (
    Setting(
        "scheduler",
        one_of("scheduler", SCHEDULERS),
        "default",
        "NAME",
        "The order of starting jobs: default, fcfs, easy or lookahead.",
    ),
    Setting(
        "fair-share",
        one_of("way", ("drf", "max-min", "fifo")),
        "drf",
        "WAY",
        "How users share: drf, max-min or fifo.",
    ),
    Setting("half-life", period, "1d", "DURATION", "How fast past usage stops counting against a user."),
    Setting(
        "preempt-after",
        parse_duration,
        "2h",
        "DURATION",
        "How long a job that cannot be saved runs before it may be preempted.",
    ),
    Setting("no-preemption", switch, "false", None, "Stop no job for another user's share."),
)

NOTICES = (
    Setting(
        "notify-allow",
        words,
        None,
        "LIST",
        "Where --notify may send: https://hooks.lab.org,mailto:*@lab.org. Default: nowhere.",
    ),
    Setting("mail-server", str.strip, None, "URL", "Mail goes by this: mailtos://HOST?from=ADDRESS."),
    Setting("alert", words, None, "LIST", "Where to tell of lost or failing machines, and of low disks."),
)

STORAGE = (
    Setting(
        "database",
        DatabaseUrl.parse,
        None,
        "URL",
        "Keep the records in PostgreSQL: postgresql://USER@HOST/DATABASE. Default: as last time, or SQLite.",
    ),
    Setting(
        "data",
        full_path,
        None,
        "DIR",
        "Where jobs' files and output are kept. Default: as last time, or inside this member's folder.",
    ),
    Setting(
        "backup-every",
        period_or_never,
        None,
        "DURATION",
        "The time between backups, or never. Default: 1d with SQLite, and never with PostgreSQL.",
    ),
    Setting("backup-keep", whole_number, "7", "N", "How many backups are kept."),
    Setting(
        "backup-folder",
        full_path,
        None,
        "DIR",
        "Where backups go, best on another disk. Default: inside this member's folder.",
    ),
)

WAKE = Setting(
    "wake", _selectors, None, "LIST", "Machines that waiting jobs may wake: names, patterns, labels, or '*'."
)

TABLES = ("groups", "users", "queues", "resources", "modules")
"""The coordinator reads these tables of `config.toml` itself."""

COORDINATOR_SETTINGS = (
    PRESET,
    Setting(
        "listen",
        Address.parse,
        None,
        "HOST:PORT",
        f"Where to listen. Default: as last time, or 0.0.0.0:{DEFAULT_PORT}.",
    ),
    Setting("advertise", Addresses.parse, None, "HOST:PORT,...", "The addresses that members call."),
    Setting(
        "name",
        check_name,
        None,
        "NAME",
        "This site's name. Default: as it joined, or admin for the founder.",
    ),
    Setting("lost-after", period, "2m", "DURATION", "Silence after which a machine loses its jobs."),
    Setting("keep-for", period, "7d", "DURATION", "How long a job is kept after its result was fetched."),
    Setting("keep-audit-for", period, "730d", "DURATION", "How long `audit` and `history` reach back."),
    Setting(
        "watts-per-cpu",
        positive_number,
        "10",
        "WATTS",
        "What `report` assumes that a busy cpu draws, where energy is not measured.",
    ),
    Setting(
        "restart-limit",
        parse_duration,
        "30m",
        "DURATION",
        "The most work to redo after a bad checkpoint, without asking the job's user.",
    ),
    Setting("quota", parse_size, "100G", "SIZE", "How much each user may store."),
    *STORAGE,
    WAKE,
    *NOTICES,
    *SHARING,
    *SCHEDULING,
)
