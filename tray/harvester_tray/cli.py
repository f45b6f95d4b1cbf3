"""`harvester tray`."""

import signal
import sys

import click

from harvester import system
from harvester.errors import HarvesterError


@click.command()
def tray() -> None:
    """Show this desktop's state in the panel, with a menu to pause it and set its rules."""
    if not system.has_display():
        raise HarvesterError(
            "there is no display here, so no icon can be shown; `harvester status` tells the same"
        )
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux":
        from harvester_tray.status_notifier import StatusNotifier

        StatusNotifier().run()
    else:
        from harvester_tray.native import NativeTray

        NativeTray().run()
