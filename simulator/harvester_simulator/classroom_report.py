"""Carries out `harvester simulate --class`."""

import msgspec

from harvester.formatting.units import format_duration, format_size
from harvester.host.terminal import notice, print_json, print_table
from harvester_simulator.bandwidth import Hardware
from harvester_simulator.classroom import Classroom, ClassScenario, Outcome, Preparation
from harvester_simulator.experiment import Configuration

_HEADINGS = (
    *("changes", "desktops", "moved", "median", "longest"),
    *("in memory", "work lost", "slowest message", "sent before", "after"),
)


def compare(room: Classroom, models: list[Hardware], choice: Configuration, seed: int, as_json: bool) -> None:
    runs: list[tuple[Hardware, Preparation, Outcome]] = []
    for hardware in models:
        for preparation in Preparation:
            notice(f"simulating {preparation} desktops, with jobs that change {_changes(hardware)}")
            runs.append(
                (hardware, preparation, ClassScenario(room, hardware, choice, preparation, seed).run())
            )
    if not as_json:
        print_table(_HEADINGS, [_row(*run) for run in runs])
        return
    listed = [
        {"preparation": preparation, "change_bytes_per_s": hardware.change_bytes_per_s}
        | msgspec.to_builtins(outcome)
        for hardware, preparation, outcome in runs
    ]
    print_json({"runs": listed})


def _changes(hardware: Hardware) -> str:
    return f"{format_size(round(hardware.change_bytes_per_s))}/s"


def _row(hardware: Hardware, preparation: Preparation, outcome: Outcome) -> tuple[str, ...]:
    times_s = (
        outcome.median_move_s,
        outcome.longest_move_s,
        outcome.longest_in_memory_s,
        outcome.lost_work_s,
        outcome.slowest_message_s,
    )
    return (
        _changes(hardware),
        preparation,
        f"{outcome.moved} of {outcome.jobs}",
        *("-" if seconds is None else format_duration(seconds) if seconds else "0" for seconds in times_s),
        format_size(outcome.carried_before_bytes),
        format_size(outcome.carried_after_bytes),
    )
