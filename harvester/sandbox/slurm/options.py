"""Reads the command line of `srun`. The submitter uses this too, to find the program that a step runs."""

from collections.abc import Sequence

from harvester.sandbox.slurm import CommandError

_USAGE_EXIT_CODE = 255

_WITH_A_VALUE = frozenset(
    """
    account acctg-freq bb bbf bcast-exclude begin chdir cluster-constraint clusters comment constraint
    container core-spec cores-per-socket cpu-bind cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot
    dependency distribution epilog error exclude export extra-node-info gpu-bind gpu-freq gpus gpus-per-node
    gpus-per-socket gpus-per-task gres gres-flags het-group hint input job-name jobid
    licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus mpi network nodefile
    nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output
    partition power prefer priority profile prolog qos relative reservation signal slurmd-debug
    sockets-per-node switches task-epilog task-prolog thread-spec threads threads-per-core time time-min tmp
    wait wckey
    """.split()  # noqa: SIM905
)
_SWITCHES = frozenset(
    """
    bcast compress contiguous disable-status exact exclusive help hold immediate kill-on-bad-exit label
    multi-prog nice no-kill overcommit overlap oversubscribe preserve-env propagate pty quiet
    quit-on-interrupt resv-ports send-libs spread-job test-only unbuffered use-min-nodes verbose version whole
    x11
    """.split()  # noqa: SIM905
)
"""Some of these may have a value, but only after `=`."""
_OLD_NAMES = {"cpu_bind": "cpu-bind", "mem_bind": "mem-bind", "tasks-per-node": "ntasks-per-node"}
_LETTERS = dict(
    pair.split("=")
    for pair in """
    A=account B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir d=dependency E=preserve-env
    e=error G=gpus H=hold h=help I=immediate i=input J=job-name K=kill-on-bad-exit k=no-kill L=licenses
    l=label M=clusters m=distribution N=nodes n=ntasks O=overcommit o=output p=partition Q=quiet q=qos
    r=relative S=core-spec s=oversubscribe T=threads t=time u=unbuffered V=version v=verbose W=wait w=nodelist
    X=disable-status x=exclude
    """.split()  # noqa: SIM905
)
_LETTERS_WITH_OPTIONAL_VALUES = "IKk"
FLAGS_WITH_VALUES = (
    *(f"--{name}" for name in (*_WITH_A_VALUE, *_OLD_NAMES)),
    *(f"-{letter}" for letter, name in _LETTERS.items() if name in _WITH_A_VALUE),
)


def parse(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the options by their long names, and the command. An option without a value has ""."""
    options: dict[str, str] = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        for name, value in [_long_option(word)] if word.startswith("--") else _short_options(word):
            if value is None and name in _WITH_A_VALUE:
                if not rest:
                    raise CommandError(f"option '--{name}' requires an argument", _USAGE_EXIT_CODE)
                value = rest.pop(0)
            options[name] = value or ""
    return options, rest


def _long_option(word: str) -> tuple[str, str | None]:
    """Any start of a name will do, if no other name starts that way."""
    written, has_value, value = word[2:].partition("=")
    written = _OLD_NAMES.get(written, written)
    known = _WITH_A_VALUE | _SWITCHES
    names = [written] if written in known else [name for name in known if name.startswith(written)]
    if len(names) != 1:
        problem = "ambiguous" if names else "unrecognized"
        raise CommandError(f"{problem} option '--{written}'", _USAGE_EXIT_CODE)
    return names[0], value if has_value else None


def _short_options(word: str) -> list[tuple[str, str | None]]:
    options: list[tuple[str, str | None]] = []
    for end, letter in enumerate(word[1:], start=2):
        if letter not in _LETTERS:
            raise CommandError(f"invalid option -- '{letter}'", _USAGE_EXIT_CODE)
        if _LETTERS[letter] in _WITH_A_VALUE or letter in _LETTERS_WITH_OPTIONAL_VALUES:
            return [*options, (_LETTERS[letter], word[end:] or None)]
        options.append((_LETTERS[letter], None))
    return options
