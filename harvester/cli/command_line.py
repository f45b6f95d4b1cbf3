"""Parses this process's arguments with click, and runs the command that they name."""

import sys

import click

from harvester.cli import entry, repeated_options
from harvester.host.terminal import notice


def run(command: click.Command, name: str, *, failure_code: int, usage_code: int) -> int:
    if instruction := entry.completion_instruction(name):
        from harvester.cli import completion

        return completion.answer_shell(command, name, instruction)
    return entry.guard(lambda: _parse_and_invoke(command, name, usage_code), failure_code=failure_code)


def _parse_and_invoke(command: click.Command, name: str, usage_code: int) -> int:
    try:
        if not isinstance(command, click.Group):  # A group checks the subcommand that it has chosen.
            repeated_options.refuse(command, sys.argv[1:])
        with command.make_context(name, sys.argv[1:], help_option_names=["-h", "--help"]) as context:
            return command.invoke(context) or 0
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return usage_code
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else name
        notice(f"{' '.join(error.format_message().split())} (see `{where} --help`)")
        return usage_code
    except click.Abort:
        return entry.INTERRUPTED
