"""Defines `harvester config`, by which the admin changes the agents' settings from one place."""

import time
from collections import Counter
from collections.abc import Iterable

import click

from harvester.cli.machines import LABEL, SELECTOR, SELECTOR_METAVAR, matched
from harvester.cli.options import Parsed, json_option
from harvester.client.machine_selection import all_machines, ask_site
from harvester.config import central
from harvester.errors import HarvesterError, Unreachable
from harvester.formatting.text import some_of
from harvester.formatting.units import count
from harvester.host.terminal import notice, print_json, print_line, print_table
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import Role
from harvester.model.central_settings import MachineSettingView, SettingStatus, SettingView
from harvester.protocol import messages

_ANSWERS_S = 5.0
_LOOK_EVERY_S = 0.2


def _key(text: str) -> str:
    return text.strip().lower().replace("_", "-")


_key_argument = click.argument("key", type=Parsed("key", _key))
_label_option = click.option("--label", type=LABEL, help="Only for the machines that have this label.")


class _Sites:
    """The sites that a member may change: every one for the admin, and otherwise the member's own."""

    def __init__(self) -> None:
        self.folder = MemberFolder.for_commands(as_admin=True)
        member = self.folder.membership()
        self.names = [member.name]
        self._unreached: list[str] = []
        if member.role is Role.ADMIN:
            with connect(member.endpoint) as channel:
                self.names = [each.name for each in channel.call(messages.ListSites(), messages.Sites).sites]

    def change(self, request: messages.ChangeSetting) -> None:
        self._ask_each(request)

    def settings(self) -> list[SettingView]:
        replies = self._ask_each(messages.ListSettings())
        return [view for reply in replies if isinstance(reply, messages.Settings) for view in reply.settings]

    def require_all_reached(self) -> None:
        if self._unreached:
            raise HarvesterError(
                f"the coordinator of {some_of(self._unreached)} was not reached, so its machines are left "
                "out; run this again when it is back"
            )

    def _ask_each(self, request: messages.Request) -> list[messages.Reply]:
        replies = []
        for name in self.names:
            try:
                if name not in self._unreached:
                    replies.append(ask_site(self.folder, name, request, messages.Reply))
            except Unreachable:
                self._unreached.append(name)
        return replies


@click.group()
def config() -> None:
    """Change the agents' settings for the whole pool, or for a label."""


@config.command("set", epilog=f"KEY is one of {', '.join(central.SETTABLE)}.")
@_key_argument
@click.argument("value")
@_label_option
def set_(key: str, value: str, label: str | None) -> None:
    """Set one setting. A machine that is off gets it when it is back."""
    central.parse(key, value)
    sites = _Sites()
    if warning := central.range_warning(key, value):
        notice(f"warning: {warning}")
    sites.change(messages.ChangeSetting(key, value, label))
    machines = all_machines(sites.folder)
    targets = [each for each in machines if each.site in sites.names and label in (None, *each.labels)]
    answers = _await_answers(sites, key, label, {each.name for each in targets if not each.state.is_away})
    is_held_back = any(each.status in (SettingStatus.LIMITED, SettingStatus.REFUSED) for each in answers)
    caveat = ", but will not apply everywhere" if warning or is_held_back else ""
    notice(f"{key} is set to {value} for {_scope(label)}{caveat}")
    if label and not targets:
        notice(f"no machine has that label yet; `harvester label NAME {label}` gives it")
    for line in _outcomes(answers):
        notice(line)
    if others := sorted({each.name for each in targets} - {each.machine for each in answers}):
        notice(f"a label's value goes first on {some_of(others)}; see `harvester config show`")
    sites.require_all_reached()


@config.command()
@_key_argument
@_label_option
def unset(key: str, label: str | None) -> None:
    """Remove one setting, so that the next in order applies."""
    sites = _Sites()
    if not any((view.key, view.label) == (key, label) for view in sites.settings()):
        sites.require_all_reached()
        central.find(key)
        raise HarvesterError(f"{key} is not set for {_scope(label)}; `harvester config show` lists what is")
    sites.change(messages.ChangeSetting(key, None, label))
    notice(f"{key} is no longer set for {_scope(label)}")
    sites.require_all_reached()


@config.command()
@click.argument("selector", type=SELECTOR, required=False, metavar=f"[{SELECTOR_METAVAR}]")
@json_option
def show(selector: str | None, as_json: bool) -> None:
    """List the settings, and what the machines have made of them."""
    sites = _Sites()
    views = sites.settings()
    if selector:
        names = {machine.name for machine in matched(sites.folder, selector)}
        for view in views:
            view.machines[:] = (each for each in view.machines if each.machine in names)
        views = [view for view in views if view.machines]
    if as_json:
        print_json(views)
    elif selector:
        _print_answers(views, SettingStatus)
    else:
        _print_totals(views, has_sites=len(sites.names) > 1)
        if any(each.status is not SettingStatus.APPLIED for view in views for each in view.machines):
            print_line("")
            _print_answers(views, set(SettingStatus) - {SettingStatus.APPLIED})
    sites.require_all_reached()


def _await_answers(sites: _Sites, key: str, label: str | None, awake: set[str]) -> list[MachineSettingView]:
    deadline = time.monotonic() + _ANSWERS_S
    while True:
        views = (view for view in sites.settings() if (view.key, view.label) == (key, label))
        answers = [answer for view in views for answer in view.machines]
        pending = (each.machine for each in answers if each.status is SettingStatus.PENDING)
        if awake.isdisjoint(pending) or time.monotonic() > deadline:
            return answers
        time.sleep(_LOOK_EVERY_S)


def _outcomes(answers: list[MachineSettingView]) -> list[str]:
    """Returns one line for each answer that any machine has given."""
    groups: dict[tuple[SettingStatus, str], list[str]] = {}
    for each in answers:
        groups.setdefault((each.status, each.detail), []).append(each.machine)
    lines = []
    for (status, detail), names in sorted(groups.items()):
        why = "each gets it at its next contact" if status is SettingStatus.PENDING else detail
        lines.append(f"{status} on {count(len(names), 'machine')} ({some_of(names)}){why and ': '}{why}")
    return lines


def _scope(label: str | None) -> str:
    return f"the label {label}" if label else "the pool"


def _print_totals(views: list[SettingView], *, has_sites: bool) -> None:
    rows = []
    for view in views:
        totals = Counter(each.status for each in view.machines)
        site = [view.site] if has_sites else []
        rows.append(
            (view.key, view.value, view.label or "-", *site, *(totals[each] for each in SettingStatus))
        )
    print_table(("key", "value", "label", *(["site"] if has_sites else []), *SettingStatus), rows)


def _print_answers(views: list[SettingView], statuses: Iterable[SettingStatus]) -> None:
    shown = set(statuses)
    rows = (
        (each.machine, view.key, view.value, view.label or "-", each.status, each.detail)
        for view in views
        for each in view.machines
        if each.status in shown
    )
    print_table(("machine", "key", "value", "label", "status", "detail"), sorted(rows))
