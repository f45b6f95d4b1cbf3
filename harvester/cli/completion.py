"""Completes commands, options, job ids and machine names in bash, zsh and fish."""

import re
from collections.abc import Iterator

import click
from click import shell_completion
from click.shell_completion import CompletionItem

from harvester.cli import entry
from harvester.cli.options import Suggest
from harvester.formatting.text import clip, printable
from harvester.host import terminal
from harvester.membership.connect import ask
from harvester.protocol import messages

_PLAIN_WORD = re.compile(r"[\w.@+-]+")
"""Bash puts a suggestion on the command line without quotes, and other people choose machines' names."""


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that lets Tab complete `harvester` and `remote-run`.

    \b
    In ~/.bashrc:                  eval "$(harvester completion bash)"
    In ~/.zshrc, after compinit:   eval "$(harvester completion zsh)"
    In ~/.config/fish/config.fish: harvester completion fish | source
    """
    completer = shell_completion.get_completion_class(shell)
    assert completer is not None
    for name in ("harvester", "remote-run"):
        script = completer(click.Command(name), {}, name, entry.completion_variable(name)).source()
        terminal.write(terminal.STDOUT, f"{script}\n".encode())


def answer_shell(command: click.Command, name: str, instruction: str) -> int:
    """Prints the suggestions for which one of those scripts has asked. An error would garble the line."""
    try:
        return shell_completion.shell_complete(
            command, {}, name, entry.completion_variable(name), instruction
        )
    except (click.UsageError, *entry.FAILURES):
        return 1


def suggestions(kind: Suggest, start: str) -> list[CompletionItem]:
    if kind is Suggest.FILES:
        return [CompletionItem(start, type="file")]  # The shell lists these itself.
    return [
        CompletionItem(word, help=printable(clip(description, 60)))
        for word, description in (_jobs() if kind is Suggest.JOBS else _machines())
        if word.startswith(start) and _PLAIN_WORD.fullmatch(word)
    ]


def _jobs() -> Iterator[tuple[str, str]]:
    yield "last", "your latest job"
    for job in ask(messages.ListJobs(), messages.Jobs).jobs:
        yield job.id, f"{job.state}: {job.name}"


def _machines() -> Iterator[tuple[str, str]]:
    for machine in ask(messages.ListMachines(), messages.Machines).machines:
        yield machine.name, machine.state
