"""Writes the scripts that stand in for conda, uv and their like inside a job.

A job starts with its environment built and active. So `conda activate NAME` has only to check the name, and
`uv run COMMAND` has only to run the command. Whatever would change the environment fails, and says why.
"""

import shlex
from collections.abc import Collection

from harvester.client.commands.call import Call, split_options
from harvester.model import ACTIVATE_AGAIN, DEACTIVATE

CONDAS = ("conda", "mamba", "micromamba")
_RUNNERS = ("uv", "pixi", "poetry", "pdm", "pipenv")
_RUNNER_ACTIONS = ("run", "sync", "install", "shell-hook")
_CONDA_OPTIONS = ("-n", "--name", "-p", "--prefix", "--cwd", "-r", "--root-prefix")
_RUN_OPTIONS = (
    *("--extra", "--no-extra", "--group", "--no-group", "--only-group", "--with", "-w", "--python", "-p"),
    *("--with-requirements", "--with-editable", "--project", "--package", "--directory", "--env-file"),
    *("--index", "--default-index", "--index-url", "--extra-index-url", "--cache-dir", "--color"),
    *("-e", "--environment", "--manifest-path"),
)
"""These options of `run` take a value."""

_CONDA_FUNCTION = """\
{name}() {{
    ({restore}; exec {name} "$@") || return
    case ${{1-}} in
        activate) {restore} ;;
        deactivate) {leave} ;;
    esac
}}
"""
ACTIVATE = f"{ACTIVATE_AGAIN}\n" + "".join(
    _CONDA_FUNCTION.format(
        name=name, restore=ACTIVATE_AGAIN, leave=DEACTIVATE.format(variable="CONDA_PREFIX")
    )
    for name in CONDAS
)
"""A job sources this in place of `conda.sh` or `.bashrc`. Only a function can change the shell's PATH."""

_START = f"""\
#!/bin/sh
{ACTIVATE_AGAIN}
refuse() {{
    echo "harvester: ${{0##*/}} $*" >&2
    exit 1
}}
"""
_PYENV = """\
action=$1
[ $# = 0 ] || shift
case $action:$1 in
    {selections}) ;;
    init:* | virtualenv-init:* | deactivate:* | rehash:*) ;;
    exec:*) exec "$@" ;;
    --version:* | version:* | versions:* | version-name:*) python --version ;;
    which:*) command -v "$1" ;;
    *) refuse "$action $1 does not work in a job, whose environment is fixed at submission" ;;
esac
"""
_CONDA = """\
check() {{
    case ${{1%/}} in
        {names}) return ;;
    esac
    [ "$1" = "$CONDA_PREFIX" ] || [ "$1" -ef "$CONDA_PREFIX" ] ||
        refuse "cannot activate $1: the job has only "{chosen}
}}
action=$1
[ $# = 0 ] || shift
case $action in
    activate)
        for word; do
            case $word in -*) ;; *) check "$word" ;; esac
        done ;;
    shell | shell.bash | shell.posix | shell.zsh) printf %s {activate} ;;
    deactivate | init | shell.*) ;;
    -V | --version) echo "${{0##*/}} (Harvester's stand-in)" ;;
    env)
        [ "$1" = list ] || refuse "env $1 does not work in a job, whose environment is fixed at submission"
        echo {chosen}" * $CONDA_PREFIX" ;;
    info)
        [ "$1" != --base ] || exec dirname "$(dirname "$(command -v conda)")"
        case $1 in -e | --envs) exec "$0" env list ;; esac
        echo "active env location : $CONDA_PREFIX" ;;
    list) ls "$CONDA_PREFIX/conda-meta" | sed -n 's/[.]json$//p' ;;
    run)
        while :; do
            case $1 in
                -n | --name | -p | --prefix) check "$2"; shift ;;
                --name=* | --prefix=*) check "${{1#*=}}" ;;
                --cwd) cd "$2" || exit; shift ;;
                -r | --root-prefix) shift ;;
                -*) ;;
                *) exec "$@" ;;
            esac
            shift
        done ;;
    *) refuse "$action does not work in a job, whose environment is fixed at submission" ;;
esac
"""
_RUNNER = """\
{functions}
while case $1 in -*) true ;; *) false ;; esac; do shift; done
action=$1
[ $# = 0 ] || shift
case $action in
    run) ;;
    sync | install | lock | shell-hook) exit 0 ;;
    *) refuse "$action does not work in a job, whose environment is fixed at submission" ;;
esac
while :; do
    case $1 in
        -m | --module) shift; exec python -m "$@" ;;
        -s | --script) shift; exec python "$@" ;;
        --directory) cd "$2" || exit; shift ;;
        --directory=*) cd "${{1#*=}}" || exit ;;
        --env-file) set -a; . "$(dirname "$2")/$(basename "$2")" || exit; set +a; shift ;;
        {options}) shift ;;
        -*) ;;
        *) break ;;
    esac
    shift
done
case $1 in
{cases}
    *.py) exec python "$@" ;;
    *" "*) [ $# != 1 ] || [ -e "$1" ] || exec sh -c "$1" ;;
esac
exec "$@"
"""


def answers(call: Call) -> bool:
    """Says whether a stand-in takes this call. Away from a project, as in `uv pip`, uv is a usual program."""
    return call.name in (*CONDAS, "pyenv") or (
        call.name in _RUNNERS and _action_of(call)[0] in _RUNNER_ACTIONS
    )


def options_of(call: Call) -> list[tuple[str, str]]:
    return split_options(_action_of(call)[1], _CONDA_OPTIONS if call.name in CONDAS else _RUN_OPTIONS)[0]


def command_of(call: Call) -> tuple[str, ...]:
    """Returns the command that follows `run`, if there is one."""
    action, rest = _action_of(call)
    options, command = split_options(rest, _CONDA_OPTIONS if call.name in CONDAS else _RUN_OPTIONS)
    if action != ("exec" if call.name == "pyenv" else "run"):
        return ()
    return ("python", "-m", *command) if {"-m", "--module"} & dict(options).keys() else command


def conda_environment_of(call: Call) -> str | None:
    """Returns the name or path of the environment that a call of conda activates or runs in."""
    action, rest = _action_of(call)
    if call.name not in CONDAS or action not in ("activate", "run"):
        return None
    options, operands = split_options(rest, _CONDA_OPTIONS)
    named = [value for option, value in options if option in ("-n", "--name", "-p", "--prefix")]
    return next(iter(named if action == "run" else (*named, *operands, "base")), None)


def pyenv_version_of(call: Call) -> str | None:
    """Returns the Python or the virtual environment that a call of pyenv selects."""
    action, rest = _action_of(call)
    selects = call.name == "pyenv" and action in ("activate", "shell", "local", "global")
    return rest[0] if selects and rest and not rest[0].startswith("-") else None


def for_pyenv(calls: Collection[Call]) -> str:
    """Returns a script that lets these calls select a version, since the job has that one, and no others."""
    selections = {f"{_action_of(call)[0]}:{version}" for call in calls if (version := pyenv_version_of(call))}
    return _START + _PYENV.format(selections=" | ".join(map(shlex.quote, sorted({"activate:", *selections}))))


def for_conda(names: Collection[str], chosen: str) -> str:
    """`names` are all the ways in which the job may write the name of its environment."""
    patterns = " | ".join(map(shlex.quote, sorted({"base", *names})))
    return _START + _CONDA.format(names=patterns, chosen=shlex.quote(chosen), activate=shlex.quote(ACTIVATE))


def for_runner(functions: str = "", cases: str = "") -> str:
    """Returns a script for `uv run` and its like. The arguments are shell code, which adds named tasks."""
    return _START + _RUNNER.format(functions=functions, cases=cases, options=" | ".join(_RUN_OPTIONS))


def _action_of(call: Call) -> tuple[str, tuple[str, ...]]:
    action, *rest = split_options(call.words[1:], ())[1] or ("",)
    return action, tuple(rest)
