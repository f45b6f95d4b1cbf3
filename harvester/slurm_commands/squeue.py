"""Lists the jobs that have not ended."""

import os
import time
from collections.abc import Iterable, Sequence

from harvester.slurm_commands import job_fields, layout, values
from harvester.slurm_commands.arguments import Arguments, Flag, UnknownJob
from harvester.slurm_commands.job_fields import NULL
from harvester.slurm_commands.layout import Field
from harvester.slurm_commands.queries import ENDED_JOBS_STAY_S, Pool
from harvester.slurm_commands.records import JobState, Record, read_states, with_ranges
from harvester.slurm_commands.selection import Selection, read_ids

_FLAGS = (
    Flag("account", "A", "ACCOUNTS", "only jobs of these accounts", ("accounts",)),
    Flag("all", "a", help="all partitions, as without it"),
    Flag("array", "r", help="one row for each task of an array"),
    Flag("format", "o", "FORMAT", "such as '%.10i %j'"),
    Flag("Format", "O", "FIELDS", "such as JobID:12,Name"),
    Flag("jobs", "j", "IDS", "only these jobs"),
    Flag("long", "l", help="with the state's full name, and the time limit"),
    Flag("me", help="only your jobs"),
    Flag("name", "n", "NAMES", "only jobs with these names"),
    Flag("nodelist", "w", "NODES", "only jobs on these machines", ("nodes",)),
    Flag("noheader", "h"),
    Flag("partition", "p", "NAMES", "only jobs in these partitions", ("partitions",)),
    Flag("sort", "S", "LETTERS", "such as P,-i"),
    Flag("start", help="only jobs that wait"),
    Flag("states", "t", "STATES", "only jobs in these states, or `all`"),
    Flag("user", "u", "USERS", "only jobs of these users", ("users",)),
)
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_UNFINISHED = frozenset(state for state in JobState if not state.is_final)


def _time_left(record: Record) -> str:
    if record.time_limit_s is None:
        return "UNLIMITED"
    return values.short_duration(max(0.0, record.time_limit_s - record.run_s))


def _nodes_or_reason(record: Record) -> str:
    gives_reason = record.state in (JobState.PENDING, JobState.FAILED, JobState.TIMEOUT)
    return f"({record.reason})" if gives_reason else record.node_list


def _gpus(record: Record) -> str:
    return f"gres:gpu:{record.gpus}" if record.gpus else "N/A"


FIELDS: Sequence[Field[Record]] = (
    Field("a", "account", "ACCOUNT", lambda job: job.detail("account", NULL)),
    Field("b", "tres-per-node", "TRES_PER_NODE", _gpus),
    Field("c", "mincpus", "MIN_CPUS", lambda job: job.cpus),
    Field("e", "endtime", "END_TIME", lambda job: values.instant(job_fields.expected_end(job), "N/A")),
    Field("f", "feature", "FEATURES", lambda job: job.detail("constraint", NULL)),
    Field("i", "jobarrayid", "JOBID", lambda job: job.id),
    Field("j", "name", "NAME", lambda job: job.name),
    Field("k", "comment", "COMMENT", lambda job: job.detail("comment", NULL)),
    Field("l", "timelimit", "TIME_LIMIT", lambda job: job_fields.time_limit(job, is_short=True)),
    Field("m", "minmemory", "MIN_MEMORY", lambda job: values.size(job.memory_bytes)),
    Field("o", "command", "COMMAND", lambda job: job.detail("command", NULL)),
    Field("p", "priority", "PRIORITY", lambda job: "0.00000000000000"),
    Field("q", "qos", "QOS", lambda job: job.detail("qos", NULL)),
    Field("r", "reason", "REASON", lambda job: job.reason),
    Field("t", "statecompact", "ST", lambda job: job.state.value),
    Field("u", "username", "USER", lambda job: job.user),
    Field("v", "reservation", "RESERVATION", lambda job: NULL),
    Field("w", "wckey", "WCKEY", lambda job: job.detail("wckey", NULL)),
    Field("A", "jobid", "JOBID", lambda job: job.raw_id),
    Field("B", "batchhost", "EXEC_HOST", lambda job: next(iter(job.machines), "n/a")),
    Field("C", "numcpus", "CPUS", job_fields.total_cpus),
    Field("D", "numnodes", "NODES", lambda job: job.nodes),
    Field("E", "dependency", "DEPENDENCY", lambda job: job.detail("dependency", NULL)),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda job: job.number),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda job: job.task_text),
    Field("L", "timeleft", "TIME_LEFT", _time_left),
    Field("M", "timeused", "TIME", lambda job: values.short_duration(job.run_s)),
    Field("N", "nodelist", "NODELIST", lambda job: job.node_list),
    Field("P", "partition", "PARTITION", lambda job: job.partition),
    Field("Q", "prioritylong", "PRIORITY", lambda job: 0),
    Field("R", "reasonlist", "NODELIST(REASON)", _nodes_or_reason),
    Field("S", "starttime", "START_TIME", lambda job: values.instant(job.started_at, "N/A")),
    Field("T", "state", "STATE", lambda job: job.state.name),
    Field("V", "submittime", "SUBMIT_TIME", lambda job: values.instant(job.submitted_at, "N/A")),
    Field("Y", "schednodes", "SCHEDNODES", lambda job: NULL),
    Field("Z", "workdir", "WORK_DIR", lambda job: job.folder),
    Field("", "exit_code", "EXIT_CODE", lambda job: job.exit_code << 8),  # This is the status of wait(2).
    Field("", "numtasks", "TASKS", lambda job: job.detail("ntasks", "1")),
    Field("", "stderr", "STDERR", lambda job: job.stderr),
    Field("", "stdout", "STDOUT", lambda job: job.stdout),
    Field("", "tres", "TRES_ALLOC", job_fields.resource_list),
    Field("", "tres-alloc", "TRES_ALLOC", job_fields.resource_list),
)


def run(words: Sequence[str]) -> int:
    arguments = read_arguments(words)
    with Pool() as pool:
        selection = _selection(arguments, pool)
        wants_ended = any(state.is_final for state in selection.states or ())
        records = pool.records(
            selection.ids, ended_since=time.time() - ENDED_JOBS_STAY_S if wants_ended else None
        )
    if len(selection.ids) == 1 and not records:
        raise UnknownJob
    layout.print_lines(listing(filter(selection.admits, records), arguments))
    return 0


def read_arguments(words: Sequence[str]) -> Arguments:
    arguments = Arguments("squeue [OPTIONS]", _FLAGS, words)
    arguments.refuse_words()
    return arguments


def _selection(arguments: Arguments, pool: Pool) -> Selection:
    usual_states = frozenset({JobState.PENDING}) if arguments.has("start") else _UNFINISHED
    return Selection(
        ids=read_ids(arguments.values("jobs")),
        users=pool.users(arguments),
        names=arguments.items("name"),
        partitions=arguments.items("partition"),
        accounts=arguments.items("account"),
        machines=arguments.items("nodelist"),
        states=read_states(arguments.items("states")) if arguments.has("states") else usual_states,
    )


def listing(records: Iterable[Record], arguments: Arguments) -> list[str]:
    rows = list(records) if arguments.has("array") else with_ranges(records)
    if order := arguments.value("sort"):
        rows = layout.in_order(rows, order, FIELDS)
    else:
        places = {state: place for place, state in enumerate(JobState)}
        rows.sort(key=lambda row: (row.partition, places[row.state], row.number))
    with_header = not arguments.has("noheader")
    date = [time.ctime()] if with_header and arguments.has("long") else []
    return [*date, *_layout(arguments).lines(rows, with_header=with_header)]


def _layout(arguments: Arguments) -> layout.Layout[Record]:
    if chosen := layout.chosen(arguments, FIELDS):
        return chosen
    if arguments.has("start") or arguments.has("long"):
        return layout.by_letters(_START if arguments.has("start") else _LONG, FIELDS)
    if not os.environ.get("SQUEUE_FORMAT") and (names := os.environ.get("SQUEUE_FORMAT2")):
        return layout.by_names(names, FIELDS)
    return layout.by_letters(os.environ.get("SQUEUE_FORMAT") or _DEFAULT, FIELDS)
