"""The command that tells a member where its coordinator has moved."""

import os

import click

from harvester.errors import HarvesterError
from harvester.host import paths
from harvester.host.terminal import notice
from harvester.membership import enrolment
from harvester.membership.member import MemberFolder
from harvester.protocol.address import Addresses


@click.command()
@click.argument("addresses", metavar="HOST:PORT[,HOST:PORT]")
def repoint(addresses: str) -> None:
    """Call the pool's coordinator at a new address, as the same member."""
    wanted = Addresses.parse(addresses)
    problems = []
    for folder in _member_folders():
        try:
            member = enrolment.repoint(folder, wanted)
        except HarvesterError as error:
            problems.append(str(error))
        else:
            notice(f"{member.name} now calls the coordinator at {wanted}")
    if problems:
        raise HarvesterError(problems[0])


def _member_folders() -> list[MemberFolder]:
    """Returns this user's own folder and those of the installed agents that they may change."""
    own = MemberFolder.locate()
    if paths.chosen_member_folder():
        return [own]
    folders = (own, *(MemberFolder(layout.agent) for layout in paths.installations()))
    return [folder for folder in folders if os.access(folder.membership_file, os.W_OK)] or [own]
