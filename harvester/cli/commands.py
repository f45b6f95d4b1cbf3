"""Defines the `harvester` command. Each subcommand is imported only when it is called, to start quickly."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, cast

import click

from harvester import __version__
from harvester.cli import entry, repeated_options
from harvester.cli.quick_imports import quick_imports
from harvester.formatting.text import suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

_BUILT_IN = {
    **dict.fromkeys(("machines", "sites", "drain", "label"), "harvester.cli.machines"),
    "repoint": "harvester.cli.repoint",
    **dict.fromkeys(("invite", "invitations", "join", "members", "revoke"), "harvester.cli.members"),
    **dict.fromkeys(("suspend", "extend", "devices", "replace-key"), "harvester.cli.members"),
    **dict.fromkeys(("jobs", "show", "why"), "harvester.cli.job_info"),
    **dict.fromkeys(("logs", "fetch"), "harvester.cli.jobs"),
    **dict.fromkeys(("migrate", "hold", "release", "retry", "forget"), "harvester.cli.jobs"),
    **dict.fromkeys(("users", "reserve", "reservations", "reload"), "harvester.cli.sharing"),
    **dict.fromkeys(("wait", "cancel"), "harvester.cli.wait_and_cancel"),
    "config": "harvester.cli.config",
    **dict.fromkeys(("audit", "history", "report"), "harvester.cli.records"),
    "completion": "harvester.cli.completion",
    "forward": "harvester.cli.forward",
    "slurm-path": "harvester.cli.slurm_path",
    "tasks": "harvester.cli.tasks",
    **dict.fromkeys(("ls", "tail"), "harvester.cli.files"),
    "submit": "harvester.cli.submit",
    "exec": "harvester.cli.exec",
    "top": "harvester.cli.top",
    "web": "harvester.cli.web",
}
_SECTIONS = {
    "For researchers: Slurm's and HTCondor's files": "submit slurm-path",
    "For researchers: setting up": "join devices completion",
    "For researchers: following jobs": "jobs show tasks why logs ls tail wait fetch top web",
    "For researchers: steering jobs": "exec forward cancel hold release retry migrate forget verify",
    "For researchers and admins: records": "history report audit",
    "For a desktop's owner": "status pause resume clear rules tray",
    "For admins: daemons": "install upgrade uninstall agent watch coordinator backup move-storage sites",
    "For admins: machines": "machines label config doctor drain",
    "For admins: a coordinator that has moved": "repoint",
    "For admins: people": "invite invitations members suspend extend replace-key revoke",
    "For admins: sharing": "users reserve reservations reload simulate",
}
"""The headings of `harvester --help`, each with the names of its commands."""
_TAKE_OVERRIDES = ("agent", "coordinator", "install")
"""A service file or a site's script may add a flag to these, in order to override an earlier one."""
_SUMMARY_WIDTH = 120


class _Commands(click.Group):
    """Finds subcommands in this package, and in the entry points of the daemons' packages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_BUILT_IN, *_added_commands().names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name in _BUILT_IN:
            with quick_imports():
                module = import_module(_BUILT_IN[cmd_name])
            return cast(click.Command, getattr(module, cmd_name.replace("-", "_")))
        if cmd_name in (added := _added_commands()).names:
            return cast(click.Command, added[cmd_name].load())
        hint = suggestion(cmd_name, self.list_commands(ctx))
        raise click.UsageError(f"there is no command {cmd_name!r}; {hint}")

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        present = self.list_commands(ctx)
        sections = {
            heading: [name for name in names.split() if name in present]
            for heading, names in _SECTIONS.items()
        }
        listed = {name for names in sections.values() for name in names}
        sections["Other commands"] = [name for name in present if name not in listed]
        for heading, names in sections.items():
            rows = [(name, self.get_command(ctx, name).get_short_help_str(_SUMMARY_WIDTH)) for name in names]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        if command and name in _TAKE_OVERRIDES:
            repeated_options.report(command, words)
        elif command:
            repeated_options.refuse(command, words)
        if name in _BUILT_IN and not ctx.resilient_parsing:
            _resume_following()
        return name, command, words


def _resume_following() -> None:
    from harvester.membership.member import MemberFolder

    with suppress(*entry.FAILURES):  # The command itself reports a damaged membership, if it needs one.
        entry.resume_following(MemberFolder.for_commands())


def _added_commands() -> "EntryPoints":
    from importlib.metadata import entry_points

    return entry_points(group="harvester.commands")


@click.group(cls=_Commands)
@click.version_option(__version__)
def harvester() -> None:
    """Turns a lab's idle desktops into a compute pool. To run a job, see `remote-run --help`.

    Wherever a job's ID is asked for, `last` means your latest.
    """
