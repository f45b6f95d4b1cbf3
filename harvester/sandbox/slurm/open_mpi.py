"""Lets a step's tasks form one communicator of Open MPI, whatever programs they turn out to run.

Open MPI's ranks find each other through PMIx, whose only stable form is a C library. So `mpirun` serves it.
It is given a placeholder to start for each rank, which writes down its variables and waits. The real task
then starts as a child of `srun`, with those that belong to PMIx, as it would under Slurm's own server. The
placeholder exits when that task does.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping

assert sys.platform != "win32"

_PLACEHOLDER = """
trap '' HUP INT QUIT USR1 USR2 TERM ALRM XCPU
exec <"$0/$OMPI_COMM_WORLD_RANK.fifo"
command -p env -0 >"$0/$OMPI_COMM_WORLD_RANK.env" || exit
echo ready
exec >&-
read -r line
exit 0
"""
"""Its stdout is a terminal, with which the job could not be saved. `mpirun` closes that once this has."""
_END_S = 10


def _without_server(tasks: int, cause: str) -> list[dict[str, str]]:
    """Several tasks could each run as a lone rank 0. This has their MPI_Init fail, and show the cause."""
    return [{"OMPI_MCA_pml": f"(srun cannot join the ranks because {cause})"} if tasks > 1 else {}] * tasks


class OpenMpiServer:
    """The `mpirun` of one step. Where there is none, tasks still run, but Open MPI fails in them."""

    def __init__(self, tasks: int, variables: Mapping[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._folder = tempfile.mkdtemp(prefix=".srun-")
        self._fifos: dict[int, int] = {}
        self.variables = _without_server(tasks, "the mpirun of Open MPI is not on PATH")
        """Each task must start with its own of these."""
        mpirun = _find_mpirun(variables["PATH"])
        # Version 4, unlike later ones, will not run even a single rank without a server in a step.
        if mpirun and (tasks > 1 or os.path.realpath(mpirun).endswith("orterun")):
            self._start(mpirun, tasks, variables)

    def task_has_ended(self, rank: int) -> None:
        """`mpirun` knows whether the task had joined and left properly, and exits with an error if not."""
        if rank in self._fifos:
            os.close(self._fifos.pop(rank))

    def failure(self) -> tuple[str, int] | None:
        """Says why the other ranks would wait for ever, with an exit code for that."""
        if self._process and (code := self._process.poll()):
            return "a task has called MPI_Abort, or has ended without MPI_Init or MPI_Finalize", max(code, 1)
        return None

    def close(self) -> None:
        for rank in list(self._fifos):
            self.task_has_ended(rank)
        if self._process:
            try:
                self._process.wait(_END_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
            self._process = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, mpirun: str, tasks: int, variables: Mapping[str, str]) -> None:
        for rank in range(tasks):
            os.mkfifo(fifo := f"{self._folder}/{rank}.fifo")
            self._fifos[rank] = os.open(fifo, os.O_RDWR)
        given = {name: value for name, value in variables.items() if not name.startswith("SLURM")}
        self._process = subprocess.Popen(
            [mpirun, "-n", str(tasks), "/bin/sh", "-c", _PLACEHOLDER, self._folder],
            env=given,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        output = self._process.stdout
        assert output
        ready = (line for line in output if line == b"ready\n")
        if all(next(ready, None) for _ in range(tasks)):
            self.variables = [self._read_variables(rank) for rank in range(tasks)]
        else:
            self.variables = _without_server(tasks, "mpirun does not start on this machine")
            self.close()

    def _read_variables(self, rank: int) -> dict[str, str]:
        with open(f"{self._folder}/{rank}.env", "rb") as file:
            pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        return {name: value for name, _, value in pairs if name.startswith("PMIX_")}


def _find_mpirun(path: str) -> str | None:
    """MPICH has an `mpirun` too, and Debian lets the two share a folder."""
    if not (info := shutil.which("ompi_info", path=path)):
        return None
    folder = os.path.dirname(info)
    return shutil.which("mpirun.openmpi", path=folder) or shutil.which("mpirun", path=folder)
