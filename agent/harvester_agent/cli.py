"""Defines `harvester agent`."""

import click

from harvester.cli.options import daemon_options


@click.command()
@daemon_options("agent")
def agent(**flags: str | bool | None) -> int:
    """Lend this machine to the pool while it is idle."""
    from harvester_agent import program

    return program.run(flags)
