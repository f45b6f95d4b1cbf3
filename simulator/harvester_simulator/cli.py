"""Defines `harvester simulate`."""

import math
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from click.core import ParameterSource

from harvester.cli.options import DURATION, TEXT, Parsed, json_option
from harvester.config.coordinator import SCHEDULERS
from harvester.config.presets import PRESETS
from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester.formatting.units import count, format_duration
from harvester.host.terminal import notice, print_json, print_line, print_table
from harvester_simulator.bandwidth import Hardware
from harvester_simulator.hardware_options import HARDWARE_FLAGS, hardware_options, take_hardware
from harvester_simulator.owners import DAY_S, KINDS

if TYPE_CHECKING:
    from harvester_simulator.experiment import Metrics

_MACHINES_MAX = 1000
_JOBS_MAX = 1_000_000
_DAYS_MAX = 366
_ROUNDS_A_JOB = 200
_BAR_LENGTH = 20
_JOBS_TO_TRUST = 50
_GOES_WITH = {
    "--class": ("--machines", "--guests", "--seed", "--json", *HARDWARE_FLAGS),
    "--trace": ("--scheduler", "--cpus", "--seed", "--json"),
    "--faults": ("--seed", "--energy"),
}
"""Each of these options simulates something other than a lab, and takes only some of the other options."""

Runs = dict[tuple[str, float], "Metrics"]


def _machines(text: str) -> dict[str, int]:
    machines: dict[str, int] = {}
    for kind, _, number in (word.strip().partition("=") for word in text.lower().split(",")):
        if (kind := kind.strip()) not in KINDS:
            raise HarvesterError(f"there is no kind {kind!r}; {suggestion(kind, KINDS)}")
        if not (number.strip().isdecimal() and len(number) < 9):
            raise HarvesterError(f"{kind} needs a whole number, as in {kind}=10")
        machines[kind] = machines.get(kind, 0) + int(number)
    if not 0 < sum(machines.values()) <= _MACHINES_MAX:
        raise HarvesterError(f"a lab has 1 to {_MACHINES_MAX} machines")
    return machines


def _share(text: str, most: int = 2) -> float:
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= most:
        raise HarvesterError(f"{text!r} is not a share from 0 to {most}, such as 0.4 or 40%")
    return share


def _loads(text: str) -> list[float]:
    if 0 in (loads := sorted(set(map(_share, text.split(","))))):
        raise HarvesterError("a load of 0 has no jobs; write loads like 0.3,0.7")
    return loads


@click.command(context_settings={"show_default": True})
@click.argument("choices", nargs=-1, type=TEXT, metavar="[CHOICE]...")
@click.option(
    "--machines",
    type=Parsed("kind=n,...", _machines),
    default="office=4,classroom=4,rare=4",
    help=f"How many machines there are of each kind: {', '.join(KINDS)}.",
)
@click.option(
    "--sites",
    type=click.IntRange(1, 100),
    default=1,
    metavar="N",
    help="How many coordinators share the machines.",
)
@click.option(
    "--skew",
    type=Parsed("n", _share),
    default="0",
    help="At 1, the n-th site submits 1/n of the first's jobs.",
)
@click.option(
    "--load",
    "loads",
    type=Parsed("share,...", _loads),
    default="0.4",
    help="Work submitted, against all cpus.",
)
@click.option(
    "--job-length", "job_s", type=DURATION, default="2h", help="How long a job runs, or the mean with --vary."
)
@click.option(
    "--vary", "jobs_vary", is_flag=True, help="Draw the jobs' lengths from an exponential distribution."
)
@click.option(
    "--unsavable",
    type=Parsed("share", partial(_share, most=1)),
    default="0",
    help="The share of jobs that cannot be saved.",
)
@click.option(
    "--learn",
    "learning_s",
    type=DURATION,
    default="14d",
    help="How long desktops watch their owners before jobs come.",
)
@click.option("--for", "length_s", type=DURATION, default="2d", help="How long jobs keep coming.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="One seed gives one result.")
@click.option("--plot", type=Path, metavar="FILE.svg", help="Draw waits and evictions against the load.")
@click.option(
    "--energy",
    is_flag=True,
    help="Let desktops sleep, and compare always-on, sleep, keep-awake and wake.",
)
@hardware_options
@click.option(
    "--class",
    "has_class",
    is_flag=True,
    help="Instead, have a class walk in on busy desktops. Default: --machines classroom=40,server=40.",
)
@click.option("--guests", type=click.IntRange(1, 16), metavar="N", help="Jobs on each desktop of --class.")
@click.option(
    "--faults",
    type=click.IntRange(1, 1_000_000),
    metavar="N",
    help="Instead, check the promises under faults, for N seeds.",
)
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.swf",
    help="Instead, replay this log.",
)
@click.option("--scheduler", type=click.Choice(SCHEDULERS), help="The scheduler that replays --trace.")
@click.option(
    "--cpus",
    type=click.IntRange(1),
    metavar="N",
    help="The cpus that replay --trace. Default: as the log says.",
)
@json_option
def simulate(
    choices: tuple[str, ...],
    loads: list[float],
    seed: int,
    plot: Path | None,
    energy: bool,
    has_class: bool,
    guests: int | None,
    faults: int | None,
    trace: Path | None,
    scheduler: str | None,
    cpus: int | None,
    as_json: bool,
    **shape: Any,
) -> None:
    """Try settings on a synthetic lab, with the real scheduling code on a fake clock.

    A CHOICE is a preset, KEY=VALUE, or a config.toml; commas join several. Default: each preset.

    harvester simulate default location=random sprite,grace=2m --load 0.3,0.6
    """
    _refuse_options_without_effect()
    models = take_hardware(shape)
    if has_class:
        _simulate_class(choices, shape["machines"], guests or 1, models, seed, as_json)
        return
    shape["hardware"] = _only_model(models, guests)
    if trace:
        if len(choices) > 1:
            raise click.UsageError("--trace takes one choice at most; commas join several settings into one")
        chosen_scheduler = (f"scheduler={scheduler}",) if scheduler else ()
        _replay(trace, ("fair-share=fifo", *choices, *chosen_scheduler), cpus, as_json)
        return
    if scheduler or cpus:
        raise click.UsageError(
            "--scheduler and --cpus need --trace; for a lab, write a choice like scheduler=easy"
        )
    if faults:
        if choices:
            raise click.UsageError("--faults takes no choice, because each seed draws its own settings")
        _check_promises(range(seed, seed + faults), with_sleep=energy)
        return
    if plot:
        _check_plot(plot)
    if energy and len(choices) > 1:
        raise click.UsageError("--energy takes one choice at most; commas join several settings into one")
    if energy:
        runs = _compare_power_modes(choices or ("default",), loads, seed, shape)
    else:
        runs = _compare(choices or tuple(PRESETS), loads, seed, shape)
    if as_json:
        listed = [
            {"choice": name, "load": load} | msgspec.to_builtins(each) for (name, load), each in runs.items()
        ]
        print_json(listed[0] | {"runs": listed})
    elif energy:
        _print_energy(runs)
    else:
        _print(runs)
    if (fewest := min(each.jobs for each in runs.values())) < _JOBS_TO_TRUST:
        notice(f"a run finished only {count(fewest, 'job')}; a longer --for gives steadier figures")
    if plot:
        _plot(runs, plot)


def _given_options() -> list[str]:
    context = click.get_current_context()
    return [
        option.opts[0]
        for option in context.command.params
        if isinstance(option, click.Option)
        and context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
    ]


def _refuse_options_without_effect() -> None:
    given = _given_options()
    for mode, allowed in _GOES_WITH.items():
        if mode in given and (others := [flag for flag in given if flag not in (mode, *allowed)]):
            raise click.UsageError(f"{mode} does not go with {others[0]}")


def _check_plot(file: Path) -> None:
    if file.suffix.lower() != ".svg" or not file.parent.is_dir() or file.is_dir():
        raise click.UsageError("--plot needs a name that ends in .svg, in a folder that exists")
    if not find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib; install Harvester with its `plot` extra")


def _only_model(models: list[Hardware], guests: int | None) -> Hardware | None:
    if guests or len(models) > 1:
        raise click.UsageError("--guests and several --job-changes need --class")
    return models[0] if models else None


def _simulate_class(
    choices: tuple[str, ...],
    machines: dict[str, int],
    guests: int,
    models: list[Hardware],
    seed: int,
    as_json: bool,
) -> None:
    from harvester_simulator import classroom_report, configurations
    from harvester_simulator.classroom import Classroom

    if len(choices) > 1:
        raise click.UsageError("--class takes one choice at most; commas join several settings into one")
    room = Classroom(guests=guests)
    if "--machines" in _given_options():
        if not machines.get("classroom") or machines.keys() - {"classroom", "server"}:
            raise click.UsageError("--class needs machines like classroom=40,server=40, and no other kinds")
        room = Classroom(desktops=machines["classroom"], guests=guests, spare=machines.get("server", 0))
    choice = configurations.parse(choices[0] if choices else "default", 1)
    classroom_report.compare(room, models or [Hardware()], choice, seed, as_json)


def _replay(path: Path, words: tuple[str, ...], cpus: int | None, as_json: bool) -> None:
    from dataclasses import replace

    from harvester_simulator import configurations, replay, swf

    # A log's jobs know nothing of the site's groups and quotas, and could wait on them for ever.
    scheduling_config = replace(
        configurations.parse(",".join(words), 1).scheduling_config, groups={}, users={}
    )
    trace = swf.read(path)
    cpus = cpus or trace.cpus or max((entry.cpus for entry in trace.entries), default=1)
    entries = [entry for entry in trace.entries if entry.cpus <= cpus]
    if trace.left_out:
        notice(f"left out {count(trace.left_out, 'line')} with no size or time, or for part of a job")
    if too_wide := len(trace.entries) - len(entries):
        notice(f"left out {count(too_wide, 'job')} of over {count(cpus, 'cpu')}")
    if not entries:
        raise HarvesterError(f"{path} has no job that could run")
    result = replay.Replay(entries, cpus, scheduling_config).run()
    if as_json:
        print_json(result)
        return
    waits = (format_duration(round(seconds)) for seconds in (result.mean_wait_s, result.max_wait_s))
    row = (
        scheduling_config.scheduler,
        cpus,
        result.jobs,
        result.mean_bounded_slowdown,
        *waits,
        f"{result.utilization:.0%}",
    )
    print_table(("scheduler", "cpus", "jobs", "bounded slowdown", "mean wait", "longest", "used"), [row])


def _check_promises(seeds: range, *, with_sleep: bool) -> None:
    from harvester_simulator.fault_injection import FaultScenario
    from harvester_simulator.invariants import InvariantViolation
    from harvester_simulator.power_faults import PowerFaultScenario

    scenario = PowerFaultScenario if with_sleep else FaultScenario
    option = " --energy" if with_sleep else ""
    for seed in seeds:
        try:
            scenario(seed).run()
        except InvariantViolation as broken:
            raise HarvesterError(
                f"{broken}; `harvester simulate --faults 1 --seed {seed}{option}` replays it"
            ) from None
    print_line(f"every promise held for {count(len(seeds), 'seed')}")


def _compare(names: tuple[str, ...], loads: list[float], seed: int, shape: dict[str, Any]) -> Runs:
    from harvester_simulator import configurations, experiment

    labs = [experiment.Workload(load=load, **shape) for load in loads]
    busiest = labs[-1]
    if busiest.job_s < 1 or busiest.length_s < 1:
        raise click.UsageError("--job-length and --for must each be at least 1s")
    if busiest.learning_s + busiest.length_s > _DAYS_MAX * DAY_S:
        raise click.UsageError(f"--learn and --for may add up to {_DAYS_MAX} days")
    if busiest.load * sum(busiest.machines.values()) * busiest.length_s / busiest.job_s > _JOBS_MAX:
        raise click.UsageError(f"that is over the limit of {_JOBS_MAX} jobs; shorten --for")
    parsed = {name: configurations.parse(name, busiest.job_s / _ROUNDS_A_JOB) for name in names}
    runs: Runs = {}
    for lab in labs:
        for name, choice in parsed.items():
            notice(f"simulating {name} at a load of {lab.load:g}")
            runs[name, lab.load] = experiment.run(lab, choice, seed)
    return runs


def _compare_power_modes(
    choice: tuple[str, ...], loads: list[float], seed: int, shape: dict[str, Any]
) -> Runs:
    from harvester_simulator.power import PowerMode

    runs: Runs = {}
    for mode in PowerMode:
        notice(f"with {mode}:")
        for (_, load), metrics in _compare(choice, loads, seed, shape | {"power": mode}).items():
            runs[mode.value, load] = metrics
    return dict(sorted(runs.items(), key=lambda run: run[0][1]))


def _print_energy(runs: Runs) -> None:
    from harvester_simulator.power import ASLEEP_W, GUEST_W, IDLE_W, PowerMode

    rows = []
    for (mode, load), each in runs.items():
        waits = (format_duration(round(seconds)) for seconds in (each.mean_wait_s, each.max_wait_s))
        share = each.energy_kwh / (runs[PowerMode.ALWAYS_ON, load].energy_kwh or 1)
        energy = (f"{each.asleep:.0%}", each.wake_ups, f"{each.energy_kwh:.1f}", f"{share:.0%}")
        rows.append((mode, f"{load:g}", each.jobs, each.unfinished, *waits, *energy))
    print_table(
        (
            "power",
            "load",
            "done",
            "left",
            "mean wait",
            "longest",
            "asleep",
            "wake-ups",
            "kWh",
            "of always-on",
        ),
        rows,
    )
    notice(f"this assumes {ASLEEP_W:g} W asleep, {IDLE_W:g} W awake, and {GUEST_W:g} W more for a guest")


def _print(runs: Runs) -> None:
    most = max(each.evictions for each in runs.values()) or 1
    rows = []
    for (name, load), each in runs.items():
        waits = (format_duration(round(seconds)) for seconds in (each.mean_wait_s, each.max_wait_s))
        evictions = f"{each.evictions:<6}{'#' * round(_BAR_LENGTH * each.evictions / most)}"
        work = (each.jobs, each.unfinished, f"{each.utilization:.0%}")
        rows.append((name, f"{load:g}", *work, *waits, each.messages, evictions))
    print_table(
        ("choice", "load", "done", "left", "used", "mean wait", "longest", "messages", "evictions"), rows
    )


def _plot(runs: Runs, file: Path) -> None:
    from harvester_simulator.plot import draw

    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
    has_owners = any(each.evictions for each in runs.values())
    for (name, load), each in runs.items():
        measures = {"mean wait in seconds": each.mean_wait_s}
        if has_owners:
            measures["evictions"] = each.evictions
        for title, value in measures.items():
            panels.setdefault(title, {}).setdefault(name, []).append((load, value))
    draw(panels, file)
