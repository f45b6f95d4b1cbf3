"""Starts the `harvester` command.

An agent runs for months on somebody's desktop, so it is started without click and the table of commands.
`tests/unit/test_idle_imports.py` guards this.
"""

import sys
from importlib import import_module

from harvester.cli.quick_imports import quick_imports

_NAME = "harvester"
_AGENT = "harvester_agent.program"


def main() -> None:
    with quick_imports():
        from harvester.cli import entry

    if sys.argv[1:2] == ["agent"] and not entry.completion_instruction(_NAME):
        from harvester.cli import plain_flags

        if (flags := plain_flags.read("agent", sys.argv[2:])) is not None:
            sys.exit(entry.guard(lambda: import_module(_AGENT).run(flags), failure_code=1))

    with quick_imports():
        from harvester.cli import command_line
        from harvester.cli.commands import harvester

    sys.exit(command_line.run(harvester, _NAME, failure_code=1, usage_code=2))
