"""Runs a command so that every foreseeable failure is one line, and never a traceback."""

import os
import signal
import sys
from typing import TYPE_CHECKING

import click

from harvester.cli import repeated_options
from harvester.errors import HarvesterError
from harvester.host.terminal import notice
from harvester_checkpoint.store.blobs import StoreError

if TYPE_CHECKING:
    from harvester.membership.member import MemberFolder

OWN_FAILURE = 125
"""A command whose other exit codes are a job's exits with this when it fails itself."""
INTERRUPTED = 128 + signal.SIGINT
PIPE_CLOSED = 128 + 13
FAILURES = (HarvesterError, StoreError, OSError)


def run(command: click.Command, name: str, *, failure_code: int, usage_code: int) -> int:
    if instruction := os.environ.get(completion_variable(name)):
        from harvester.cli import completion

        return completion.answer_shell(command, name, instruction)
    try:
        if not isinstance(command, click.Group):  # A group checks the subcommand that it has chosen.
            repeated_options.refuse(command, sys.argv[1:])
        with command.make_context(name, sys.argv[1:], help_option_names=["-h", "--help"]) as context:
            code = command.invoke(context) or 0
    except click.exceptions.Exit as end:
        code = end.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = usage_code
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else name
        notice(f"{' '.join(error.format_message().split())} (see `{where} --help`)")
        code = usage_code
    except (KeyboardInterrupt, click.Abort):
        code = INTERRUPTED
    except BrokenPipeError:
        code = PIPE_CLOSED
    except FAILURES as error:
        complain(error)
        code = failure_code
    return code


def resume_following(member: "MemberFolder") -> None:
    """Restarts the delivery of batch jobs if it has stopped. With none, this costs one `stat`."""
    if os.path.exists(member.following):
        from harvester.client.batch_jobs import background

        background.resume(member)


def completion_variable(name: str) -> str:
    """Names the variable that a shell sets when it runs a command only to complete a word."""
    return f"_{name.upper().replace('-', '_')}_COMPLETE"


def complain(error: Exception) -> None:
    if isinstance(error, OSError) and error.strerror:
        notice(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror)
    else:
        notice(str(error))
