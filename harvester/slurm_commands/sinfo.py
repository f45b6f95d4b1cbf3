"""Lists the pool's machines as nodes, and its queues as partitions."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harvester.batch_files.slurm.site_names import DEFAULT_QUEUE
from harvester.batch_files.slurm.variables import CLUSTER_NAME
from harvester.errors import HarvesterError
from harvester.model import Availability
from harvester.model.views import MachineView, QueueView
from harvester.protocol.messages import ListMachines, Machines
from harvester.slurm_commands import layout, values
from harvester.slurm_commands.arguments import Arguments, Flag
from harvester.slurm_commands.connection import Connection
from harvester.slurm_commands.job_fields import NULL
from harvester.slurm_commands.layout import Field

_FLAGS = (
    Flag("all", "a", help="all partitions, as without it"),
    Flag("exact", "e", help="as without it, since only nodes that are alike share a row"),
    Flag("format", "o", "FORMAT", "such as '%P %D %c'"),
    Flag("Format", "O", "FIELDS", "such as Partition,Nodes:6"),
    Flag("list-reasons", "R", help="why machines take no jobs"),
    Flag("long", "l", help="more fields"),
    Flag("Node", "N", help="one row for each machine"),
    Flag("nodes", "n", "NODES", "only these machines"),
    Flag("noheader", "h"),
    Flag("partition", "p", "NAMES", "only these partitions"),
    Flag("sort", "S", "LETTERS", "such as P,-c"),
    Flag("states", "t", "STATES", "only machines in these states"),
    Flag("summarize", "s", help="one row for each partition"),
)
_SHORT_STATES = {
    "idle": "idle",
    "mixed": "mix",
    "allocated": "alloc",
    "reserved": "resv",
    "draining": "drng",
    "drained": "drain",
    "down": "down",
}
_BUSY = ("mixed", "allocated", "draining")


class _Row(NamedTuple):
    partition: str
    time_limit_s: float | None
    nodes: list[MachineView]

    @property
    def node(self) -> MachineView:
        return self.nodes[0]


def state_of(machine: MachineView) -> str:
    """A desktop that its owner is using, or has paused, counts as reserved."""
    match machine.state:
        case Availability.LOST | Availability.ASLEEP:
            return "down"
        case Availability.DRAINING:
            return "draining" if machine.guests else "drained"
        case Availability.AVAILABLE if machine.busy_cpus >= machine.cpus:
            return "allocated"
        case Availability.AVAILABLE:
            return "mixed" if machine.busy_cpus else "idle"
    return "reserved"


def _node_counts(row: _Row) -> list[int]:
    """Counts the nodes that are allocated, idle and neither, and then all of them."""
    states = [state_of(node) for node in row.nodes]
    allocated = sum(state in _BUSY for state in states)
    idle = states.count("idle")
    return [allocated, idle, len(states) - allocated - idle, len(states)]


def _cpu_counts(row: _Row) -> list[int]:
    total = sum(node.cpus for node in row.nodes)
    allocated = sum(node.busy_cpus for node in row.nodes)
    idle = sum(node.cpus - node.busy_cpus for node in row.nodes if state_of(node) in ("idle", "mixed"))
    return [allocated, idle, total - allocated - idle, total]


def _with_slashes(numbers: Iterable[int]) -> str:
    return "/".join(map(str, numbers))


def _time_limit(row: _Row) -> str:
    return "infinite" if row.time_limit_s is None else values.short_duration(row.time_limit_s)


def _reason(row: _Row) -> str:
    return "none" if row.node.state is Availability.AVAILABLE else row.node.reason or row.node.state


def _marked_partition(row: _Row) -> str:
    return f"{row.partition}*" if row.partition == DEFAULT_QUEUE else row.partition


FIELDS: Sequence[Field[_Row]] = (
    Field("a", "available", "AVAIL", lambda row: "up"),
    Field("b", "features_act", "ACTIVE_FEATURES", lambda row: NULL),
    Field("c", "cpus", "CPUS", lambda row: row.node.cpus),
    Field("d", "disk", "TMP_DISK", lambda row: 0),
    Field("e", "freemem", "FREE_MEM", lambda row: "N/A"),
    Field("f", "features", "AVAIL_FEATURES", lambda row: NULL),
    Field("g", "groups", "GROUPS", lambda row: "all"),
    Field("h", "oversubscribe", "OVERSUBSCRIBE", lambda row: "NO"),
    Field("l", "time", "TIMELIMIT", _time_limit),
    Field("m", "memory", "MEMORY", lambda row: row.node.memory_bytes >> 20),
    Field("n", "nodehost", "HOSTNAMES", lambda row: row.node.name),
    Field("r", "root", "ROOT", lambda row: "no"),
    Field("s", "size", "JOB_SIZE", lambda row: "1-infinite"),
    Field("t", "statecompact", "STATE", lambda row: _SHORT_STATES[state_of(row.node)]),
    Field("u", "user", "USER", lambda row: "Unknown"),
    Field("w", "weight", "WEIGHT", lambda row: 1),
    Field("z", "socketcorethread", "S:C:T", lambda row: f"{row.node.cpus}:1:1"),
    Field("A", "nodeai", "NODES(A/I)", lambda row: _with_slashes(_node_counts(row)[:2]), is_summed=True),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", lambda row: _with_slashes(_cpu_counts(row)), is_summed=True),
    Field("D", "nodes", "NODES", lambda row: len(row.nodes), is_summed=True),
    Field("E", "reason", "REASON", _reason),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda row: _with_slashes(_node_counts(row)), is_summed=True),
    Field("G", "gres", "GRES", lambda row: f"gpu:{row.node.gpus}" if row.node.gpus else NULL),
    Field("H", "timestamp", "TIMESTAMP", lambda row: "Unknown"),
    Field("L", "defaulttime", "DEFAULTTIME", lambda row: "n/a"),
    Field("N", "nodelist", "NODELIST", lambda row: ",".join(node.name for node in row.nodes), is_summed=True),
    Field("O", "cpusload", "CPU_LOAD", lambda row: "N/A"),
    Field("P", "partition", "PARTITION", _marked_partition),
    Field("R", "partitionname", "PARTITION", lambda row: row.partition),
    Field("T", "statelong", "STATE", lambda row: state_of(row.node)),
    Field("V", "cluster", "CLUSTER", lambda row: CLUSTER_NAME),
    Field("X", "sockets", "SOCKETS", lambda row: row.node.cpus),
    Field("Y", "cores", "CORES", lambda row: 1),
    Field("Z", "threads", "THREADS", lambda row: 1),
)


def run(words: Sequence[str]) -> int:
    arguments = read_arguments(words)
    with Connection() as pool:
        reply = pool.channel.call(ListMachines(), Machines)
    layout.print_lines(listing(reply.machines, reply.queues, arguments))
    return 0


def read_arguments(words: Sequence[str]) -> Arguments:
    arguments = Arguments("sinfo [OPTIONS]", _FLAGS, words)
    arguments.refuse_words()
    return arguments


def listing(machines: Iterable[MachineView], queues: Sequence[QueueView], arguments: Arguments) -> list[str]:
    partitions = arguments.items("partition")
    owned = {name for queue in queues for name in queue.machines}
    nodes = sorted(_chosen_nodes(machines, arguments), key=lambda node: node.name)
    single = [
        _Row(queue.name, queue.max_time_s, [node])
        for queue in queues
        for node in nodes
        if (not partitions or queue.name in partitions)
        and (node.name in queue.machines if queue.machines else node.name not in owned)
    ]
    chosen = layout.chosen(arguments, FIELDS) or layout.by_letters(_usual_format(single, arguments), FIELDS)
    rows = sorted(single, key=lambda row: row.node.name) if arguments.has("Node") else _joined(single, chosen)
    if order := arguments.value("sort"):
        rows = layout.in_order(rows, order, FIELDS)
    with_header = not arguments.has("noheader")
    date = [time.ctime()] if with_header and arguments.has("long") else []
    return [*date, *chosen.lines(rows, with_header=with_header)]


def _chosen_nodes(machines: Iterable[MachineView], arguments: Arguments) -> list[MachineView]:
    states = set()
    for word in arguments.items("states"):
        named = {state for state, short in _SHORT_STATES.items() if word.lower() in (state, short, "all")}
        if not named:
            raise HarvesterError(f"invalid node state: {word}; choose from {','.join(_SHORT_STATES)}")
        states |= named
    names = arguments.items("nodes")
    return [
        machine
        for machine in machines
        if (not names or machine.name in names)
        and (not states or state_of(machine) in states)
        and not (arguments.has("list-reasons") and machine.state is Availability.AVAILABLE)
    ]


def _usual_format(rows: Sequence[_Row], arguments: Arguments) -> str:
    partition = max([len("PARTITION"), *(len(_marked_partition(row)) for row in rows)])
    node = max([len("NODELIST"), *(len(row.node.name) for row in rows)]) + 1
    if arguments.has("summarize"):
        return f"%{partition}P %.5a %.10l %.16F %N"
    if arguments.has("list-reasons"):
        return "%20E %9u %19H %N"
    if arguments.has("Node"):
        more = "%.11T %4c %.8z %.6m %.8d %.6w %.8f %20E" if arguments.has("long") else "%6t"
        return f"%{node}N %.6D %.{partition}P {more}"
    if arguments.has("long"):
        return f"%{partition}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
    return os.environ.get("SINFO_FORMAT") or f"%{partition}P %.5a %.10l %.6D %.6t %N"


def _joined(single: Iterable[_Row], chosen: layout.Layout[_Row]) -> list[_Row]:
    """Puts nodes in one row if no column tells them apart."""
    rows: dict[tuple[object, ...], _Row] = {}
    for row in single:
        key = tuple(column.field.read(row) for column in chosen.columns if not column.field.is_summed)
        nodes = rows.setdefault(key, row._replace(nodes=[])).nodes
        if row.node not in nodes:
            nodes.append(row.node)
    return list(rows.values())
