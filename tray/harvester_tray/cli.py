"""`harvester tray`."""

import sys

import click

from harvester.local import companion


@click.command()
def tray() -> None:
    """Show this desktop's state in the panel, with a menu to pause it and set its rules."""
    back_end = "harvester_tray.status_notifier" if sys.platform == "linux" else "harvester_tray.native"
    companion.become(
        back_end, "tray", if_no_display=", so no icon can be shown; `harvester status` tells the same"
    )
