"""Lays out one screen of `harvester top`: the pool's totals, and tables that share the room that is left."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from harvester.formatting.text import printable
from harvester.formatting.units import format_duration, format_size
from harvester.model import Availability, State
from harvester.model.views import JobView, MachineView, OverviewView

_BAR_WIDTH = 20
_GAP = "  "
_SHORTENED_TO = (
    (("name", "reason", "where"), 14),
    (("machine", "user", "from", "to"), 8),
    (("name", "where"), 5),
)
"""A table that is too wide shortens these columns, a group at a time, down to these widths."""
_COLOURS: dict[str, str] = {
    **dict.fromkeys((Availability.AVAILABLE, State.RUNNING), "green"),
    **dict.fromkeys(("full", State.MOVING), "cyan"),
    **dict.fromkeys((Availability.OWNER, State.SUSPENDED), "yellow"),
    **dict.fromkeys((Availability.PAUSED, Availability.DRAINING, State.HELD), "magenta"),
    Availability.ASLEEP: "blue",
    Availability.LOST: "red",
}


class _Table(NamedTuple):
    headers: tuple[str, ...]
    rows: Sequence[Sequence[str]]
    size: int
    """There are this many in all. The coordinator lists only the first of very many jobs."""


def page(view: OverviewView, width: int, height: int) -> list[Text]:
    """Returns the lines of one screen. A table that is cut short says by how much."""
    lines = _totals(view, width)
    tables = [table for table in (_machines(view), _jobs(view), _moves(view)) if table.rows]
    room = height - len(lines) - 2 * len(tables)
    shares = {}
    for done, table in enumerate(sorted(tables, key=lambda table: table.size)):
        shares[table.headers] = max(1, min(table.size, room // (len(tables) - done)))
        room -= shares[table.headers]
    for headers, rows, size in tables:
        shown = rows if shares[headers] == size else rows[: shares[headers] - 1]
        lines += (Text(), *_table_lines(headers, shown, width))
        if len(shown) < size:
            lines.append(Text(f"and {size - len(shown):,} more", "dim"))
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return lines


def _totals(view: OverviewView, width: int) -> list[Text]:
    machines = Counter(map(_state_of, view.machines))
    summaries = (
        f"machines: {_summary((machines[state], state) for state in ('full', *Availability))}",
        f"jobs: {_summary((view.counts.get(state, 0), state) for state in State)}",
    )
    lines = [Text(line) for each in summaries for line in textwrap.wrap(each, width, subsequent_indent=_GAP)]
    return [*lines, _cpu_use(view.machines)]


def _summary(counts: Iterable[tuple[int, str]]) -> str:
    return ", ".join(f"{number:,} {state}" for number, state in counts if number) or "none"


def _cpu_use(machines: Sequence[MachineView]) -> Text:
    lending = [machine for machine in machines if machine.state is Availability.AVAILABLE]
    cpus = sum(machine.cpus for machine in lending)
    busy = sum(machine.busy_cpus for machine in lending)
    filled = min(_BAR_WIDTH, round(_BAR_WIDTH * busy / cpus)) if cpus else 0
    words = f"{busy:,} of {cpus:,} in use"
    if withheld := sum(machine.cpus for machine in machines) - cpus:
        words += f", {withheld:,} more not available"
    return Text.assemble(
        "cpus: [", ("#" * filled, "green"), ("-" * (_BAR_WIDTH - filled), "dim"), f"] {words}"
    )


def _state_of(machine: MachineView) -> str:
    is_full = machine.state is Availability.AVAILABLE and machine.busy_cpus >= machine.cpus
    return "full" if is_full else machine.state


def _machines(view: OverviewView) -> _Table:
    rows = [
        (
            each.name,
            _state_of(each),
            str(each.guests),
            f"{each.busy_cpus}/{each.cpus}",
            format_size(each.memory_bytes),
            each.reason.removeprefix("full: "),
        )
        for each in sorted(view.machines, key=lambda machine: -machine.guests)
    ]
    return _Table(("machine", "state", "guests", "cpus", "memory", "reason"), rows, len(rows))


def _jobs(view: OverviewView) -> _Table:
    headers = ["job", "user", "state", "time", "cpu", "peak", "name", "where"]
    rows = [[job.id, job.user, job.state, *_usage(job), job.name, _where(job)] for job in view.jobs]
    if len({job.user for job in view.jobs}) == 1:  # That leaves more room for the names.
        for row in (headers, *rows):
            del row[1]
    unfinished = sum(number for state, number in view.counts.items() if not state.is_final)
    return _Table(tuple(headers), rows, max(unfinished, len(rows)))


def _usage(job: JobView) -> tuple[str, str, str]:
    """Returns the job's running time, its average use of one cpu, and the most memory that it has used."""
    return (
        format_duration(max(1, round(job.run_s))) if job.run_s else "-",
        f"{job.cpu_s / job.run_s:.0%}" if job.run_s and job.cpu_s is not None else "-",
        format_size(job.peak_memory_bytes) if job.peak_memory_bytes else "-",
    )


def _where(job: JobView) -> str:
    if len(job.copies) > 1 and job.state is State.RUNNING:
        return f"{sum(each.healthy for each in job.copies)}/{len(job.copies)} up"
    if (total := sum(job.tasks.values())) > 1 and job.state is State.RUNNING:
        return f"{job.tasks.get(State.DONE, 0):,}/{total:,} done"
    return job.reason.removeprefix(f"{job.state} ")


def _moves(view: OverviewView) -> _Table:
    rows = [
        (
            move.job,
            format_duration(max(1, round(move.ago_s))),
            move.source,
            move.destination,
            move.cause,
            "kept" if move.resumed else "lost",
        )
        for move in view.moves
    ]
    return _Table(("moved", "ago", "from", "to", "cause", "work"), rows, len(rows))


def _table_lines(headers: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[Text]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = {column[0]: max(map(cell_len, column)) for column in zip(headers, *cells, strict=True)}
    _shorten(widths, width - len(_GAP) * (len(headers) - 1))
    lines = []
    for row in ([header.upper() for header in headers], *cells):
        texts = []
        for header, cell in zip(headers, row, strict=True):
            texts.append(Text(cell, _COLOURS.get(cell, "") if header == "state" else ""))
            texts[-1].truncate(widths[header], overflow="ellipsis", pad=True)
        lines.append(Text(_GAP).join(texts))
    lines[0].stylize("bold")
    return lines


def _shorten(widths: dict[str, int], room: int) -> None:
    for headers, least in _SHORTENED_TO:
        present = [header for header in headers if header in widths]
        while present and sum(widths.values()) > room:
            widest = max(present, key=widths.__getitem__)
            if widths[widest] <= least:
                break
            widths[widest] -= 1
