"""Lists jobs, ended ones included, with what they have used."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from harvester.batch_files.slurm.variables import CLUSTER_NAME
from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester.slurm_commands import job_fields, layout, values
from harvester.slurm_commands.arguments import Answered, Arguments, Flag
from harvester.slurm_commands.queries import Pool
from harvester.slurm_commands.records import JobState, Record, read_states, with_ranges
from harvester.slurm_commands.selection import Selection, read_ids

_FLAGS = (
    Flag("accounts", "A", "ACCOUNTS", "only jobs of these accounts"),
    Flag("allocations", "X", help="leave out the rows of steps"),
    Flag("allusers", "a", help="for the pool's admin, everyone's jobs"),
    Flag("array", help="one row for each waiting task of an array"),
    Flag("brief", "b", help="only the id, the state and the exit code"),
    Flag("clusters", "M", "NAMES", f"`all` or `{CLUSTER_NAME}`, which are the same"),
    Flag("delimiter", value="TEXT", help="in place of | with -p and -P"),
    Flag("duplicates", "D", help="as without it, since no number is used twice"),
    Flag("endtime", "E", "TIME", "only jobs that were submitted before this"),
    Flag("format", "o", "FIELDS", "such as JobID,JobName%30,State", ("fields",)),
    Flag("helpformat", "e", help="list the fields"),
    Flag("jobs", "j", "IDS", "only these jobs, however old"),
    Flag("long", "l", help="many fields"),
    Flag("name", value="NAMES", help="only jobs with these names"),
    Flag("nodelist", "N", "NODES", "only jobs on these machines"),
    Flag("noheader", "n"),
    Flag("parsable", "p", help="a | after each field"),
    Flag("parsable2", "P", help="a | between fields"),
    Flag("partition", "r", "NAMES", "only jobs in these partitions"),
    Flag("starttime", "S", "TIME", "only jobs that had not ended by then; default: midnight"),
    Flag("state", "s", "STATES", "only jobs in these states"),
    Flag("units", value="K|M|G|T|P", help="the unit of all sizes"),
    Flag("user", "u", "USERS", "only jobs of these users", ("uid",)),
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LONG = (
    "JobID,JobIDRaw,JobName,Partition,MaxRSS,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,AllocTRES"
)
_BATCH = "batch"


class _Row(NamedTuple):
    job: Record
    is_step: bool
    unit: str | None


class _Field(NamedTuple):
    title: str
    width: int
    """A negative width aligns the field to the left."""
    of_job: Callable[[_Row], object] | None
    of_step: Callable[[_Row], object] | None

    def read(self, row: _Row) -> str:
        read = self.of_step if row.is_step else self.of_job
        return str(read(row)) if read else ""


def _both(title: str, width: int, read: Callable[[_Row], object]) -> _Field:
    return _Field(title, width, read, read)


def _state(row: _Row) -> str:
    if row.is_step and row.job.state is JobState.TIMEOUT:
        return JobState.CANCELLED.name
    return row.job.state.name


def _peak_memory(row: _Row) -> str:
    peak = row.job.peak_memory_bytes
    return "" if peak is None else values.size(peak, row.unit, smallest="K")


def _requested_memory(row: _Row) -> str:
    return values.size(row.job.memory_bytes * row.job.nodes, row.unit)


def _resources(row: _Row) -> str:
    amounts = job_fields.resources(row.job, row.unit)
    return ",".join(f"{name}={amounts[name]}" for name in sorted(amounts))


def _allocated_cpus(row: _Row) -> int:
    return job_fields.total_cpus(row.job)


def _cpu_time_s(row: _Row) -> int:
    return int(row.job.run_s) * _allocated_cpus(row)


def _limit_in_minutes(row: _Row) -> object:
    return "UNLIMITED" if row.job.time_limit_s is None else int(row.job.time_limit_s // 60)


def _detail(title: str, width: int) -> _Field:
    return _Field(title, width, lambda row: row.job.detail(title.lower()), None)


def _not_measured(title: str, width: int) -> _Field:
    return _Field(title, width, None, None)


_FIELDS = (
    _both("Account", 10, lambda row: row.job.detail("account")),
    _both("AllocCPUS", 10, _allocated_cpus),
    _both("AllocNodes", 10, lambda row: row.job.nodes if row.job.has_started else 0),
    _both("AllocTRES", 10, lambda row: _resources(row) if row.job.has_started else ""),
    _Field("AveCPU", 10, None, lambda row: values.duration(row.job.cpu_s)),
    _not_measured("AveDiskRead", 14),
    _not_measured("AveDiskWrite", 14),
    _Field("AveRSS", 10, None, _peak_memory),
    _not_measured("AveVMSize", 10),
    _both("Cluster", 10, lambda row: CLUSTER_NAME),
    _detail("Comment", 14),
    _both("CPUTime", 10, lambda row: values.duration(_cpu_time_s(row))),
    _both("CPUTimeRAW", 10, _cpu_time_s),
    _Field("DerivedExitCode", 15, lambda row: job_fields.exit_code(row.job), None),
    _both("Elapsed", 10, lambda row: values.duration(row.job.run_s)),
    _both("ElapsedRaw", 10, lambda row: int(row.job.run_s)),
    _both("Eligible", 19, lambda row: values.instant(row.job.submitted_at, "Unknown")),
    _both("End", 19, lambda row: values.instant(row.job.ended_at, "Unknown")),
    _both("ExitCode", 8, lambda row: job_fields.exit_code(row.job, of_step=row.is_step)),
    _not_measured("Group", 9),
    _Field("JobID", -12, lambda row: row.job.id, lambda row: f"{row.job.id}.{_BATCH}"),
    _Field("JobIDRaw", -12, lambda row: row.job.raw_id, lambda row: f"{row.job.raw_id}.{_BATCH}"),
    _Field("JobName", 10, lambda row: row.job.name, lambda row: _BATCH),
    _not_measured("MaxDiskRead", 12),
    _not_measured("MaxDiskWrite", 12),
    _Field("MaxRSS", 10, None, _peak_memory),
    _Field("MaxRSSNode", 10, None, lambda row: next(iter(row.job.machines), "")),
    _not_measured("MaxVMSize", 10),
    _both("NCPUS", 10, _allocated_cpus),
    _both("NNodes", 8, lambda row: row.job.nodes),
    _both("NodeList", 15, lambda row: row.job.node_list or "None assigned"),
    _Field("NTasks", 8, None, lambda row: 1),
    _Field("Partition", 10, lambda row: row.job.partition, None),
    _not_measured("Priority", 10),
    _detail("QOS", 10),
    _Field("Reason", 22, lambda row: row.job.reason, None),
    _both("ReqCPUS", 8, _allocated_cpus),
    _Field("ReqMem", 10, _requested_memory, None),
    _both("ReqNodes", 8, lambda row: row.job.nodes),
    _Field("ReqTRES", 10, _resources, None),
    _both("Start", 19, lambda row: values.instant(row.job.started_at, "Unknown")),
    _both("State", 10, _state),
    _both("Submit", 19, lambda row: values.instant(row.job.submitted_at, "Unknown")),
    _not_measured("SystemCPU", 10),
    _Field("Timelimit", 10, lambda row: job_fields.time_limit(row.job), None),
    _Field("TimelimitRaw", 12, _limit_in_minutes, None),
    _both("TotalCPU", 10, lambda row: values.cpu_time(row.job.cpu_s)),
    _Field("User", 9, lambda row: row.job.user, None),
    _not_measured("UserCPU", 10),
    _detail("WCKey", 10),
    _Field("WorkDir", 20, lambda row: row.job.folder, None),
)


def run(words: Sequence[str]) -> int:
    arguments = read_arguments(words)
    ids = read_ids(arguments.values("jobs"))
    now = time.time()
    start = arguments.value("starttime") or (None if ids else "midnight")
    start_at = values.read_instant(start, now) if start else 0.0
    end_at = values.read_instant(end, now) if (end := arguments.value("endtime")) else float("inf")
    with Pool() as pool:
        selection = Selection(
            ids=ids,
            users=pool.users(arguments) or (() if ids or arguments.has("allusers") else (pool.login,)),
            names=arguments.items("name"),
            partitions=arguments.items("partition"),
            accounts=arguments.items("accounts"),
            machines=arguments.items("nodelist"),
            states=read_states(arguments.items("state")) if arguments.has("state") else None,
        )
        records = [
            record
            for record in map(_as_accounted, pool.records(ids, ended_since=start_at))
            if selection.admits(record)
            and record.submitted_at <= end_at
            and (record.ended_at or now) >= start_at
        ]
    layout.print_lines(listing(records, arguments))
    return 0


def read_arguments(words: Sequence[str]) -> Arguments:
    arguments = Arguments("sacct [OPTIONS]", _FLAGS, words)
    arguments.refuse_words()
    for name in set(arguments.items("clusters")) - {"all", CLUSTER_NAME}:
        raise HarvesterError(f"there is no cluster {name}; leave --clusters out")
    if arguments.has("helpformat"):
        raise Answered("\n".join(field.title for field in _FIELDS))
    return arguments


def _as_accounted(record: Record) -> Record:
    """Slurm's accounts have no COMPLETING, so tools that read them may take that for a failure."""
    return replace(record, state=JobState.RUNNING) if record.state is JobState.COMPLETING else record


def listing(records: Iterable[Record], arguments: Arguments) -> list[str]:
    texts = [text for text in _format(arguments).split(",") if text.strip()]
    fields = [
        field for text in texts for field in (_FIELDS if text.lower() == "all" else [_read_field(text)])
    ]
    header = [] if arguments.has("noheader") else [[field.title for field in fields]]
    rows = list(_rows(records, arguments))
    if arguments.has("parsable") or arguments.has("parsable2"):
        separator = arguments.value("delimiter") or "|"
        end = "" if arguments.has("parsable2") else separator
        cells = [[values.as_cell(field.read(row), separator) for field in fields] for row in rows]
        return [separator.join(line) + end for line in (*header, *cells)]
    if header:
        header = [
            [field.title[: abs(field.width)] for field in fields],
            ["-" * abs(field.width) for field in fields],
        ]
    cells = [[values.as_cell(field.read(row)) for field in fields] for row in rows]
    return ["".join(map(_fit, line, fields)) for line in (*header, *cells)]


def _format(arguments: Arguments) -> str:
    """Slurm adds the fields of --format to those of -b and -l."""
    presets = [fields for name, fields in (("brief", _BRIEF), ("long", _LONG)) if arguments.has(name)]
    return ",".join((*presets, *arguments.values("format"))) or os.environ.get("SACCT_FORMAT") or _DEFAULT


def _read_field(text: str) -> _Field:
    """Reads a name, or the start of one, with any `%WIDTH`."""
    found = re.fullmatch(r"([^%]+)(?:%(-?[0-9]{1,4})?)?", text.strip())
    name = found[1].lower() if found else text
    known = {field.title.lower(): field for field in _FIELDS}
    field = known.get(name) or next((known[title] for title in known if title.startswith(name)), None)
    if not (found and field):
        raise HarvesterError(f'Invalid field requested: "{text}"; {suggestion(name, known)}')
    return field._replace(width=int(found[2] or 0) or field.width)


def _rows(records: Iterable[Record], arguments: Arguments) -> Iterator[_Row]:
    unit = (arguments.value("units") or "").upper() or None
    if unit and unit not in tuple(values.UNITS):
        raise HarvesterError(f"Invalid unit type '{unit}'. Possible options are '{values.UNITS}'")
    steps = {each.step for each in read_ids(arguments.values("jobs"))} or {""}
    for record in records if arguments.has("array") else with_ranges(records):
        if "" in steps or arguments.has("allocations"):
            yield _Row(record, False, unit)
        if record.has_started and steps & {"", _BATCH} and not arguments.has("allocations"):
            yield _Row(record, True, unit)


def _fit(text: str, field: _Field) -> str:
    width = abs(field.width)
    text = text if len(text) <= width else f"{text[: width - 1]}+"
    return (text.ljust(width) if field.width < 0 else text.rjust(width)) + " "
