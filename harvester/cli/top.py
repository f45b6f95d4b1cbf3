"""Defines `harvester top`."""

import shutil
import sys
import time
from contextlib import suppress

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

from harvester.cli.options import json_option
from harvester.cli.top_page import page
from harvester.errors import HarvesterError, Unreachable
from harvester.formatting.text import printable
from harvester.host.terminal import print_json, print_line
from harvester.membership.connect import ask
from harvester.membership.member import MemberFolder
from harvester.model.views import OverviewView
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient

_REFRESH_S = 1.0


@click.command()
@json_option
def top(as_json: bool) -> None:
    """Watch the machines, jobs and recent moves, until Ctrl-C. Into a pipe, it prints them once."""
    view = ask(messages.AskOverview(), messages.Overview).overview
    if as_json:
        print_json(view)
    elif sys.stdout.isatty():
        with suppress(KeyboardInterrupt):
            _keep_showing(view)
    else:
        for line in page(view, shutil.get_terminal_size().columns, sys.maxsize):
            print_line(line.plain)


def _keep_showing(view: OverviewView) -> None:
    def give_up(error: HarvesterError, _: float) -> None:
        raise error

    console = Console()  # It leaves colours out if NO_COLOR is set.
    trouble: list[Text] = []
    endpoint = MemberFolder.for_commands().membership().endpoint
    with (
        RpcClient(endpoint, give_up) as channel,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            lines = trouble + page(view, console.width, console.height - len(trouble))
            live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(lines), refresh=True)
            try:
                time.sleep(_REFRESH_S)
                view = channel.call(messages.AskOverview(), messages.Overview).overview
                trouble = []
            except Unreachable as error:
                trouble = [Text(printable(f"out of date: {error}"), "bold red")]
