"""`harvester --help` lists every command once, under the people who use it."""

import re

import click
from click.testing import CliRunner

from harvester.cli.commands import harvester


def test_every_command_is_under_one_audiences_heading():
    text = CliRunner().invoke(harvester, ["--help"]).output
    listed = re.findall(r"^  ([a-z][a-z-]*)  ", text, re.MULTILINE)
    assert sorted(listed) == harvester.list_commands(click.Context(harvester))
    assert "Other commands" not in text
