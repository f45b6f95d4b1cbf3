"""Describes one command of a job, and takes off the programs that only start another one."""

import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

UNKNOWN = "\ue000"
"""This stands for a part of a word that only running the script would tell, such as `$(date)`."""

_MPI_OPTIONS = ("-x", "-H", "--host", "--hostfile", "-f", "--map-by", "--bind-to")
_LAUNCHERS: dict[str, tuple[str, ...]] = {
    "command": (),
    "env": ("-u", "-C"),
    "exec": ("-a",),
    "ionice": (),
    "mpiexec": _MPI_OPTIONS,
    "mpirun": _MPI_OPTIONS,
    "nice": (),
    "nohup": (),
    "parallel": ("--joblog", "--colsep", "-a"),
    "setsid": (),
    "stdbuf": ("-i", "-o", "-e"),
    "taskset": (),
    "time": ("-f", "-o"),
    "timeout": ("-s", "--signal"),
    "xargs": ("-I", "-d", "-a"),
}
"""Each of these runs its arguments as a command. The options are those whose values are not numbers."""
_NOT_A_PROGRAM = re.compile(rf"[\d{UNKNOWN}][\d.,-]*[smhd]?|\w+=.*", re.DOTALL)


class Call(NamedTuple):
    words: tuple[str, ...]
    may_fail: bool = False
    """The script tests whether it succeeds, with `if` or `||`."""
    is_conditional: bool = False
    stdin: str = ""
    """This is its here-document."""
    variables: tuple[tuple[str, str], ...] = ()
    """These are set for this command alone, as in `NAME=VALUE COMMAND`."""

    @property
    def name(self) -> str:
        return os.path.basename(self.words[0])

    def launched(self) -> "Call | None":
        """Returns the command that this one starts, if it is a launcher such as `nice` or `mpirun`."""
        if (with_values := _options_of_launcher(self.name)) is None:
            return None
        words = self.words[1:]
        variables = list(self.variables)
        while words := split_options(words, with_values)[1]:
            if not _NOT_A_PROGRAM.fullmatch(words[0]):
                return self._replace(words=words, variables=tuple(variables))
            name, is_assignment, value = words[0].partition("=")
            if is_assignment:
                variables.append((name, value))
            words = words[1:]
        return None


def _options_of_launcher(name: str) -> tuple[str, ...] | None:
    if name != "srun":
        return _LAUNCHERS.get(name)
    from harvester.sandbox.slurm.options import FLAGS_WITH_VALUES

    return FLAGS_WITH_VALUES


def split_options(
    words: Sequence[str], with_values: Collection[str]
) -> tuple[list[tuple[str, str]], tuple[str, ...]]:
    """Returns the leading options, each with its value or with none, and the words that follow them."""
    options = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        option, has_value, value = rest.pop(0).partition("=")
        if option == "--":
            break
        if option in with_values and not has_value and rest:
            value = rest.pop(0)
        options.append((option, value))
    return options, tuple(rest)
