"""Slurm jobs with steps and MPI, on real agents."""

import subprocess
import textwrap

import pytest

from harness import mpi_programs
from harness.waiting import until
from harvester.model import Signal, SignalTarget
from harvester.protocol import messages

pytestmark = pytest.mark.full

ON_FIRST = 'while [ "$(cat $HARVESTER_MACHINE_FILE)" = first ]; do sleep 0.1; done'


def submit(lab, body):
    lab.write({"job.sh": f"#!/bin/bash\n#SBATCH --ntasks=2 --output=log\n{textwrap.dedent(body)}"})
    return lab.admin.harvester("submit", "job.sh")


def await_log(lab, text, times=1):
    log = lab.project / "log"
    until(lambda: log.exists() and log.read_text().count(text) >= times, f"{text!r} in the log")


def test_a_job_moves_with_a_step_running_and_another_waiting_for_its_cpus(lab):
    lab.server("first", "--cpus", "2")
    run = submit(
        lab,
        f"""
        echo input | srun -l sh -c 'echo began; touch began; {ON_FIRST}; cat; touch ended' &
        until [ -e began ]; do sleep 0.1; done
        srun -n1 sh -c 'ls ended; echo step $SLURM_STEP_ID' &
        wait
        srun -n1 cat $HARVESTER_MACHINE_FILE
        """,
    )
    await_log(lab, "began", times=2)
    lab.server("second", "--cpus", "2")

    lab.admin.do("migrate", "last", "--wait")

    run.finish()
    log = lab.read("log").splitlines()
    assert sorted(log[:4]) == ["0: began", "0: input", "1: began", "1: input"]
    assert log[4:] == ["ended", "step 1", "second"]
    assert lab.job().checkpoint_method == "process"


@pytest.mark.parametrize(
    ("compiler", "launcher"),
    [("mpicc.openmpi", "srun"), ("mpicc.mpich", "UCX_TLS=tcp,self srun")],
)
def test_an_mpi_job_moves_while_its_ranks_talk(lab, compiler, launcher):
    lab.write({"ranks.c": mpi_programs.C})
    subprocess.run([compiler, "ranks.c", "-o", "ranks"], cwd=lab.project, check=True)
    first = lab.server("first", "--cpus", "2")
    run = submit(lab, f"{launcher} ./ranks move")
    await_log(lab, "started")
    lab.server("second", "--cpus", "2")

    first.do("pause")

    run.finish()
    assert sorted(lab.read("log").splitlines()) == [*mpi_programs.lines_of(2), "started"]
    assert lab.job().checkpoint_method == "process"


def test_a_job_under_open_mpis_own_launcher_starts_again_when_it_is_evicted(lab):
    lab.write({"ranks.c": mpi_programs.C})
    subprocess.run(["mpicc.openmpi", "ranks.c", "-o", "ranks"], cwd=lab.project, check=True)
    first = lab.server("first", "--cpus", "2", "--grace", "1s")
    run = submit(lab, "mpirun.openmpi ./ranks move")
    await_log(lab, "started")
    lab.server("second", "--cpus", "2")

    first.do("pause")

    run.finish()
    assert sorted(lab.read("log").splitlines()) == [*mpi_programs.lines_of(2), "started"]
    assert lab.route() == [("first", "owner"), ("second", "exit")] and lab.job().checkpoint_method is None


@pytest.mark.parametrize("level", ["bubblewrap", "account"])
def test_a_script_compiles_and_runs_mpi_programs_in_the_sandbox(lab, level):
    lab.write({"ranks.c": mpi_programs.C})
    lab.server("a", "--cpus", "2", "--isolation", level)
    script = """
        mpicc.openmpi ranks.c -o openmpi && srun ./openmpi && mpirun.openmpi ./openmpi
        mpicc.mpich ranks.c -o mpich && srun ./mpich && mpiexec.mpich ./mpich
    """
    submit(lab, script).finish()
    assert sorted(lab.read("log").splitlines()) == sorted(mpi_programs.lines_of(2) * 4)


@pytest.mark.parametrize(
    ("target", "told"), [(SignalTarget.STEPS, ["task", "task"]), (SignalTarget.MAIN, ["shell"])]
)
def test_a_signal_reaches_either_the_tasks_or_the_shell(lab, target, told):
    lab.server("a", "--cpus", "2")
    script = """
        trap 'echo shell; touch 0 1' USR1
        task() {
            trap 'echo task; echo > $SLURM_PROCID' USR1
            echo ready
            until [ -e 0 -a -e 1 ]; do sleep 0.1; done 2> /dev/null
            return 0
        }
        export -f task
        srun bash -c task &
        wait $! || wait $!
    """
    run = submit(lab, script)
    await_log(lab, "ready", times=2)

    lab.admin.ask(messages.SendSignal("last", "ab" * 16, Signal("SIGUSR1", target)), messages.Done)

    run.finish()
    assert lab.read("log").split() == ["ready", "ready", *told]


def test_quick_tasks_share_a_batch_worker_and_one_that_requeues_itself_runs_alone(lab):
    lab.server("a", "--cpus", "1")
    script = """#!/bin/bash
        #SBATCH --array=1-6 --output=log.%a
        echo "run ${SLURM_RESTART_COUNT-first}" | tee -a runs.$SLURM_ARRAY_TASK_ID
        [ -z "$SLURM_RESTART_COUNT" ] && [ $SLURM_ARRAY_TASK_ID = 4 ] || exit 0
        scontrol requeue $SLURM_JOB_ID
        sleep 100
    """
    lab.write({"job.sh": "\n".join(line.strip() for line in script.splitlines())})
    lab.admin.harvester("submit", "job.sh").finish()
    for task in range(1, 7):
        expected = "run first\nrun 1\n" if task == 4 else "run first\n"
        assert lab.read(f"runs.{task}") == lab.read(f"log.{task}") == expected
    assert ("a", "unshared") in lab.route("last")


def test_scontrol_requeue_runs_the_script_again_among_its_files(lab):
    lab.server("a", "--cpus", "2")
    script = """
        srun -n1 sh -c 'echo run ${SLURM_RESTART_COUNT-first} step $SLURM_STEP_ID >> runs'
        [ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 100; }
    """
    submit(lab, script).finish()
    assert lab.read("runs") == "run first step 0\nrun 1 step 0\n"


def test_a_script_that_sets_its_path_afresh_finds_srun_but_no_missing_environment(pool):
    body = """\
        export PATH=/usr/bin:/bin
        srun -n1 echo 'a  step'
        no-such-program || echo code $?
        set -e
        source gone/bin/activate
        echo went on
        """
    pool.write({"job.sh": f"#!/bin/bash\n#SBATCH --output=log\n{textwrap.dedent(body)}"})
    pool.admin.harvester("submit", "job.sh").finish(1)
    step, unknown, code, missing = pool.read("log").splitlines()
    assert (step, code) == ("a  step", "code 127")
    assert unknown.endswith("job.sh: line 5: no-such-program: command not found")
    assert missing.endswith("gone/bin/activate: No such file or directory")
