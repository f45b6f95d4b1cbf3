"""Defines the owner's commands."""

import click

from harvester.cli.options import DURATION, TEXT, json_option
from harvester.errors import HarvesterError
from harvester.formatting.text import NAME_LENGTH_MAX, clip
from harvester.formatting.units import count, format_size
from harvester.host.terminal import print_json, print_line, print_table
from harvester.ipc import messages
from harvester.ipc.client import ask_agent
from harvester.model import LONG_TEXT_MAX
from harvester.model.views import StatusView


@click.command()
@click.argument("duration", type=DURATION, required=False)
def pause(duration: float | None) -> None:
    """Take this desktop back, for a while or until resumed."""
    _print_state(_ask(messages.Pause(duration)))


@click.command()
def resume() -> None:
    """End a pause."""
    _print_state(_ask(messages.Resume()))


@click.command()
def clear() -> None:
    """Send the jobs on this desktop away now, and delete their cached data.

    Those that can be saved are saved first.
    """
    guests = _ask(messages.GetStatus()).guests
    view = _ask(messages.Clear())
    print_line(f"{count(len(guests), 'guest')} told to leave")
    _print_state(view)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show what this desktop's agent is doing."""
    view = _ask(messages.GetStatus())
    if as_json:
        print_json(view)
        return
    _print_state(view)
    print_line(view.connection)
    print_line(f"{view.hours_given:.1f} cpu hours given")
    if view.guests:
        rows = [(guest.job, guest.user, guest.state, guest.name) for guest in view.guests]
        print_table(("job", "user", "state", "name"), rows)


@click.command()
@click.argument("rule", type=TEXT, required=False)
@click.argument("value", type=TEXT, nargs=-1)
@click.option("--reset", is_flag=True, help="Go back to what config.toml says.")
@json_option
def rules(rule: str | None, value: tuple[str, ...], reset: bool, as_json: bool) -> None:
    """Show or set this desktop's rules. For example: harvester rules hours 18:00-08:00, Sat-Sun"""
    if (rule is None) != (not value) or (reset and rule):
        raise click.UsageError("give a rule and its value, or --reset, or nothing")
    if len(text := " ".join(value)) > LONG_TEXT_MAX:
        raise HarvesterError(f"a rule is limited to {LONG_TEXT_MAX} characters")
    plain = messages.ResetRules() if reset else messages.GetStatus()
    answer = ask_agent(
        plain if rule is None else messages.SetRule(clip(rule, NAME_LENGTH_MAX), text), messages.Status
    )
    view = answer.view.rules
    if as_json:
        print_json(view)
        return
    shown = {
        "hours": view.hours,
        "on-battery": str(view.on_battery).lower(),
        "cpus": view.cpus,
        "memory": format_size(view.memory_bytes),
        "busy-programs": ", ".join(view.busy_programs) or "-",
        "keep-awake": str(view.keep_awake).lower(),
    }
    rows = (
        (name, each, "the owner" if name in answer.chosen_rules else "the settings")
        for name, each in shown.items()
    )
    print_table(("rule", "value", "set by"), rows)


def _ask(request: messages.ToAgent) -> StatusView:
    return ask_agent(request, messages.Status).view


def _print_state(view: StatusView) -> None:
    print_line(f"{view.name}: {view.state} ({view.reason})")


@click.command()
def watch() -> None:
    """Tell the agent when this login is in use. An installed desktop starts this by itself."""
    from harvester.ipc import login_process

    login_process.become(
        "harvester_agent.watcher", "watch", if_no_display="; the agent itself sees terminals and SSH"
    )
