"""How long sbatch takes to return."""

import os

from benchmarks.measuring import seconds_to_run
from harness.lab import Lab
from harness.slurm_commands import SlurmUser


def sbatch_s(lab: Lab, rounds: int = 20) -> float:
    """The jobs are held, since on one machine they would take their cores from the next sbatch."""
    lab.coordinator()
    lab.server("server")
    user = SlurmUser(lab.admin)
    lab.write({"job.sh": "#!/bin/bash\n#SBATCH --time=5 --mem=100 --hold\nsrun hostname\n"})
    variables = os.environ | lab.admin.env | user.env
    return seconds_to_run(
        [f"{user.path}/sbatch", "--quiet", "job.sh"], rounds, cwd=lab.project, env=variables
    )
