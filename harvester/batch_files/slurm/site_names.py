"""Matches what a script names of its own cluster with what the pool has. The rest is passed over."""

import re

from harvester.batch_files.slurm import values
from harvester.batch_files.slurm.command_line import shown
from harvester.batch_files.slurm.context import Pool
from harvester.batch_files.slurm.settings import Settings
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.model import LONG_TEXT_MAX

DEFAULT_QUEUE = "default"
_NETWORK_FEATURE = "network"
_MAIL_AT_THE_END = {"END", "FAIL", "ALL", "TIME_LIMIT", "INVALID_DEPEND"}
_OTHER_MAIL = {
    *("NONE", "BEGIN", "REQUEUE", "STAGE_OUT", "ARRAY_TASKS"),
    *("TIME_LIMIT_50", "TIME_LIMIT_80", "TIME_LIMIT_90"),
}


def queue_for(settings: Settings, pool: Pool) -> str:
    """Returns the first of the job's partitions that is a queue."""
    if not (partitions := settings.text("partition")):
        return DEFAULT_QUEUE
    for partition in partitions.split(","):
        if partition in pool.queues:
            return partition
    settings.pass_over("partition", "the pool has no queue of that name, so the job goes to the default one")
    return DEFAULT_QUEUE


def resources_for(settings: Settings, pool: Pool) -> tuple[tuple[str, int], ...]:
    """Returns the job's licences that the pool counts."""
    wanted = settings.read("licenses", _licences) or {}
    if unknown := [shown(name) for name in wanted if name not in pool.resources]:
        settings.note("licenses", f"is not counted for {some_of(unknown)}: the pool has no such resource")
    return tuple((name, count) for name, count in wanted.items() if name in pool.resources)


def _licences(text: str) -> dict[str, int]:
    if "|" in text:
        raise HarvesterError("the pool cannot choose among licences; name one of them")
    counts: dict[str, int] = {}
    for item in filter(None, re.split("[,;]", text)):
        name, *amount = re.split("[:*]", item, maxsplit=1)
        name = name.partition("@")[0]
        counts[name] = counts.get(name, 0) + (values.count(amount[0]) if amount else 1)
    return counts


def requirement_for(settings: Settings, pool: Pool) -> str | None:
    """Keeps the job to the machines of `--nodelist`, and off those of `--exclude`."""
    clauses = []
    for option, comparison, joint in (("nodelist", "==", " or "), ("exclude", "!=", " and ")):
        names = settings.read(option, values.host_names)
        if known := sorted(set(names or ()).intersection(pool.machines)):
            clauses.append("(" + joint.join(f"name {comparison} {name!r}" for name in known) + ")")
            if len(" and ".join(clauses)) > LONG_TEXT_MAX:
                raise settings.refusal(option, "this names too many of the pool's machines; use a queue")
        elif names:
            settings.pass_over(option, "the pool has no machine of such a name")
    return " and ".join(clauses) or None


def wants_network(settings: Settings) -> bool:
    """Reads `--constraint`. The one feature that a machine here can have is that it lets jobs out."""
    features = set(re.split("[&,]", settings.text("constraint"))) - {""}
    if features - {_NETWORK_FEATURE}:
        partly = "partly " if _NETWORK_FEATURE in features else ""
        settings.note("constraint", f"is {partly}passed over: the pool's machines have no such features")
    return _NETWORK_FEATURE in features


def mail_url(settings: Settings) -> str | None:
    """Returns the URL for notices, if the job asks for mail at its end and gives a whole address."""
    address = settings.text("mail-user")
    is_whole = re.fullmatch(r"[\w.+'-]{1,64}@[\w.-]{1,255}", address, re.ASCII)
    return f"mailto:{address}" if is_whole and _mail_types(settings) & _MAIL_AT_THE_END else None


def notify_for(settings: Settings, pool: Pool) -> tuple[str, ...]:
    types = _mail_types(settings) - {"NONE"}
    url = mail_url(settings)
    if not types:
        return ()
    if not types & _MAIL_AT_THE_END:
        settings.pass_over("mail-type", "the pool sends mail only when a job ends or is held")
    elif not url:
        settings.pass_over("mail-type", "mail needs one whole address, as in --mail-user=ada@lab.org")
    elif not pool.allows_mail:
        settings.pass_over(
            "mail-user", "no mail is sent, since the pool's admin has not allowed this address"
        )
    else:
        if "END" not in types or types & _OTHER_MAIL:
            settings.note("mail-type", "gives one mail, when the job ends in any way or is held")
        return (url,)
    return ()


def _mail_types(settings: Settings) -> set[str]:
    types = set(settings.text("mail-type").upper().split(",")) - {""}
    if types and not types & (_MAIL_AT_THE_END | _OTHER_MAIL):
        raise settings.refusal("mail-type", "there is no such mail; write END, FAIL, ALL or NONE")
    return types
