"""The command `harvester verify`."""

import os
import shutil
import tempfile
from pathlib import Path

import click

from harvester.cli.options import TEXT, json_option
from harvester.client.dependencies import conda, imports, installed, interpreters, project_of
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.formatting.units import count
from harvester.host.terminal import print_json, print_line
from harvester.membership.member import MemberFolder
from harvester.model import CheckpointMode, is_python
from harvester_agent.verify import verdict
from harvester_agent.verify.local_runner import LocalRunner
from harvester_checkpoint.store import disk

_METHODS = [mode.value for mode in CheckpointMode if mode is not CheckpointMode.OFF]


@click.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@click.option("--moves", type=click.IntRange(1, 1000), default=5, metavar="N", help="Default: 5.")
@click.option("--input", "inputs", metavar="PATH", multiple=True, help="Copy this too, as remote-run would.")
@click.option("--checkpoint", type=click.Choice(_METHODS), default="auto", help="As for remote-run.")
@click.option("--network", is_flag=True, help="Let it reach the network from the start.")
@click.option("--image", hidden=True)
@json_option
@click.argument("command", nargs=-1, required=True, type=TEXT, metavar="SCRIPT.py|COMMAND [ARGS]...")
def verify(
    command: tuple[str, ...],
    moves: int,
    inputs: tuple[str, ...],
    checkpoint: str,
    network: bool,
    image: str | None,
    as_json: bool,
) -> int:
    """Check that a job gives the same output, files and exit code when it is moved. Needs no pool.

    It runs three times or more, in scratch copies of this folder, so give it a small problem. The exit code
    is 0 only if the job succeeds, no move is refused, and the runs are identical.
    """
    if image:
        raise HarvesterError(
            "verify runs a job with this machine's own software, and so cannot take --image; submit it with "
            "`remote-run -d --image`, and move it with `harvester migrate ID --wait`"
        )
    selection = InputSelection(Path.cwd(), MemberFolder.for_commands(), command, inputs)
    mode = CheckpointMode(checkpoint)
    python = _choose_python(selection) if is_python(selection.command) else None
    root = Path(os.path.realpath(tempfile.mkdtemp(prefix="harvester-verify-")))
    try:
        runner = LocalRunner(root, selection, python, mode)
        runner.has_network = network
        by_the_clock = runner.has_engine or not mode.has_runtime
        if runner.why_no_engine and (mode is CheckpointMode.PROCESS or not python):
            raise HarvesterError(f"{command[0]} cannot be saved on this machine: {runner.why_no_engine}")
        if not (by_the_clock or python):
            raise HarvesterError(
                f"--checkpoint {mode} takes a Python script; write SCRIPT.py, or python -m PACKAGE"
            )
        found = verdict.reach(runner, moves, by_the_clock=by_the_clock)
    finally:
        disk.remove(root)
    if as_json:
        print_json(found)
    else:
        after = f" after {count(found.moves, 'move')}" * bool(found.moves)
        print_line(": ".join(filter(None, (found.verdict + after, found.reason))))
    return int(found.verdict != "identical")


def _active_conda_python() -> str | None:
    """As in a job, an active conda environment goes before the project's virtual one, unless it is `base`."""
    first = shutil.which("python")
    if not first or os.environ.get("CONDA_DEFAULT_ENV") == "base":
        return None
    prefix = conda.prefix_of(first)
    return first if prefix and prefix == Path(os.environ.get("CONDA_PREFIX", "")).resolve() else None


def _choose_python(selection: InputSelection) -> str:
    is_a_script = selection.command[0].endswith(".py")
    script = Path(selection.program.source) if selection.program and is_a_script else None
    needed = imports.of_command(selection.root, script, selection.command).third_party
    named = selection.interpreter or _active_conda_python()
    pythons = interpreters.candidates(named, project_of(selection.root) or selection.root)
    return os.path.abspath(installed.best_of(pythons, needed).interpreter.executable)
