"""Describes what a job's command would use of the submitter's software, if it ran here."""

from pathlib import Path
from typing import NamedTuple

from harvester.client.input_files import InputSelection


class Usage(NamedTuple):
    """What the command, the shell scripts that it runs, and the user's flags say of the job's software."""

    python_command: tuple[str, ...] = ()
    """This is the command that runs Python, if the job or one of its shell scripts has one."""
    script: Path | None = None
    """That command runs this script."""
    interpreter: str | None = None
    """The job names this Python, or it is that of a virtual environment which is activated for the job."""
    conda_environment: str | None = None
    """The job activates this conda environment, or runs a program from it. It is a name or a path."""
    pixi_environment: str | None = None
    """The job uses `pixi run` with the environment of this name."""
    extras: tuple[str, ...] = ()
    """These extras of the project are asked for, with `--extra` or by `uv run`."""
    requirements: tuple[str, ...] = ()
    """The job needs these Python packages besides, as it does those that execute a notebook."""
    modules: tuple[str, ...] = ()
    """Its other scripts, or its notebook, import these modules of other people's."""
    conda_programs: tuple[Path, ...] = ()
    """PATH leads the job to these programs of conda environments."""
    is_uv_project: bool = False
    """The job runs its project through uv, which pays no heed to conda's Python."""

    @property
    def runs_python(self) -> bool:
        return bool(self.python_command)


class Submission(NamedTuple):
    """What is known of a job when its environment is looked for."""

    selection: InputSelection
    project: Path
    """The files that declare an environment are looked for in this folder."""
    scratch: Path
    """This folder is the user's own, and keeps caches from one submission to the next."""
    usage: Usage
