"""sbatch, srun, squeue, sacct, scancel, sinfo and scontrol, on a real pool and beside real Slurm."""

import getpass
import os
import signal
import sys
from subprocess import DEVNULL

import pytest

from harness.lab import BIN
from harness.real_slurm import real_slurm
from harness.slurm_commands import SlurmUser
from harness.waiting import until

full = pytest.mark.full


@pytest.fixture
def ada(lab):
    lab.server("node1", "--cpus", "2")
    return SlurmUser(lab.enrol("ada"))


def await_text(lab, name, text):
    path = lab.project / name
    until(lambda: path.exists() and text in path.read_text(), f"{name} to hold {text!r}")


def test_a_job_gets_the_file_that_is_named_after_it_and_its_results_arrive(lab, ada):
    assert not {"sbatch", "srun", "squeue"} & set(os.listdir(BIN))
    lab.write({"job.sh": "#!/bin/sh\n#SBATCH -J copy\ncat $SLURM_JOB_ID.in > result; echo $1; exit 3\n"})
    # The shell's own commands start no process, so the file is there at once.
    script = 'line=$(sbatch job.sh hello); echo late > "${line##* }.in"; echo "$line"'
    assert ada.do("sh", "-c", script) == "Submitted batch job 1\n"
    ada.await_accounts(1, "1|copy|FAILED|3:0", fields="JobID,JobName,State,ExitCode")
    assert (lab.read("result"), lab.read("slurm-1.out")) == ("late\n", "hello\n")


@full
def test_sbatch_waits_tests_and_reads_standard_input(lab, ada):
    lab.write({"job.sh": "#!/bin/sh\necho $SLURM_JOB_ID; exit $SLURM_ARRAY_TASK_ID\n"})
    with open(lab.project / "job.sh") as script:
        assert ada.start("sbatch", "-W", "-a0,4,2", stdin=script).finish(4).out == "Submitted batch job 1\n"
    assert lab.read("slurm-1_4.out").split() == ada.accounts("1_4", "JobIDRaw")
    tested = ada.start("sbatch", "--test-only", "job.sh").finish()
    assert tested.out == "" and "using 1 processors on nodes node1" in tested.err
    assert "not available" in ada.start("sbatch", "--test-only", "-c99", "job.sh").finish(1).err
    assert len(ada.member.json("jobs")) == 1


@full
def test_srun_relays_the_streams_and_brings_back_the_files(lab, ada):
    lab.write({"input": "typed\n"})
    step = 'echo "$SLURM_PROCID $(cat)"; echo oops >&2; touch made-$SLURM_PROCID; exit 5'
    with open(lab.project / "input") as stdin:
        run = ada.start("srun", "-n2", "-l", "sh", "-c", step, stdin=stdin).finish(5)
    assert sorted(run.out.splitlines()) == ["0: 0 typed", "1: 1 typed"] and "1: oops" in run.err
    assert sorted(os.listdir(lab.project)) == ["input", "made-0", "made-1"]
    assert "harvester exec" in ada.start("srun", "--pty", "bash").finish(1).err

    run = ada.start("srun", "sh", "-c", "echo up; sleep 1000")
    until(lambda: "up" in run.out, "the step to start")
    run.send(signal.SIGINT)
    run.finish(130)
    assert ada.accounts(2, "State") == ["CANCELLED"]


SRUN_WITH_NO_PATIENCE = """
import sys
from harvester.membership import connect
from harvester.slurm_commands.__main__ import main
connect._OUTAGE_S = 0
sys.exit(main("srun", sys.argv[1:]))
"""


@full
def test_srun_outlasts_an_outage_after_which_other_commands_give_up(lab, ada):
    run = ada.start(
        sys.executable, "-c", SRUN_WITH_NO_PATIENCE, "sh", "-c", "echo up; sleep 1000", stdin=DEVNULL
    )
    until(lambda: "up" in run.out, "the step to start")
    lab.admin.daemon.stop(signal.SIGKILL)
    until(lambda: "coordinator" in run.err, "srun to notice the outage")
    assert "trying again" in run.err
    lab.restart_coordinator()
    ada.do("scancel", "1")
    until(lambda: "was cancelled" in run.err, "srun to hear of the job's end")


@full
def test_scancel_reaches_only_what_is_named(lab, ada):
    bob = SlurmUser(lab.enrol("bob"))
    array = ada.submit("-H", "-a1-6", "-J", "sweep", "--wrap", "true")
    other = ada.submit("-H", "-J", "other", "--wrap", "false")
    bobs = bob.submit("-H", "-J", "sweep", "--wrap", "true")
    bob.do("scancel", str(other))
    ada.do("scancel", "-n", "sweep", str(other))
    ada.do("scancel", f"{array}_[2-3]", f"{array}_6")
    SlurmUser(lab.admin).do("scancel", "-n", "sweep")
    assert ada.start("scancel", "-u", "").finish(1).err
    assert ada.do("squeue", "-ho%i", "-u", getpass.getuser()).split() == [f"{array}_[1,4-5]", str(other)]
    ada.do("scancel", "--me", "-n", "sweep", "-t", "PENDING")
    assert ada.do("squeue", "-ho%i") == f"{other}\n"
    assert bob.do("squeue", "-ho%i %r") == f"{bobs} JobHeldUser\n"

    ada.do("scontrol", "release", str(other))
    ada.await_accounts(other, f"{other}|FAILED|1:0")
    after_any = ada.submit("-H", "-d", f"afterany:{other}", "--wrap", "true")
    after_ok = ada.submit("-H", "-d", f"afterok:{other}", "--wrap", "true")
    after_held = ada.submit("-H", "-d", f"afterok:{after_any}", "--wrap", "true")
    ada.do("scontrol", "release", f"{after_ok},{after_held}")
    assert ada.do("squeue", "-ho%r").split() == ["JobHeldUser", "DependencyNeverSatisfied", "Dependency"]
    (lab.project / f"slurm-{other}.out").unlink()
    ada.do("scontrol", "requeue", str(other))
    ada.await_accounts(other, f"{other}|FAILED|1:0")
    assert lab.read(f"slurm-{other}.out") == ""


@full
def test_signals_and_limits_show_as_in_slurm(lab, ada):
    script = "trap 'echo got it' USR1; echo up; while :; do sleep 0.1; done"
    job = ada.submit("--wrap", script)
    await_text(lab, f"slurm-{job}.out", "up")
    ada.do("scancel", "-b", "--signal=USR1", str(job))
    await_text(lab, f"slurm-{job}.out", "got it")
    ada.do("scancel", str(job))
    ada.await_accounts(job, f"{job}|CANCELLED|0:0")

    job = ada.submit("--mem=50", "--wrap", "tail /dev/zero")
    ada.await_accounts(job, f"{job}|OUT_OF_MEMORY|0:125")


@full
def test_an_ended_job_is_completing_until_its_files_are_here(lab, ada):
    job = ada.submit("-H", "--wrap", "echo made > result")
    away = lab.project.rename(lab.root / "away")
    ada.start("scontrol", "release", str(job), cwd=away).finish()
    until(lambda: ada.do("squeue", "-ho%T", cwd=away) == "COMPLETING\n", "the job to end")
    assert ada.do("sacct", "-XnPoState", cwd=away) == "RUNNING\n"
    away.rename(lab.project)
    ada.await_accounts(job, f"{job}|COMPLETED|0:0")
    assert lab.read("result") == "made\n"


_SESSION = """
    sbatch -H -p short -J 'a long job name' -t 90 --mem 1536 -c2 --comment why --wrap true
    sbatch -H -p short --parsable -a 1-4,9%2 --wrap true
    try() { "$@" 2>errors; echo "exit $?, complaint: $(grep -c 'error' errors | sed 's/^[1-9].*/yes/')"; }
    try squeue -j 1
    try squeue -j 2 -l -h
    try squeue -j 2_3 -r
    try squeue -j 1 --start
    try squeue -j 1 -o '%i|%.5j|%20j|%T|%t|%l|%L|%M|%m|%C|%D|%r|%R|%N|%k|%K|%F|%A|%Z|%S|%e|%u|%P'
    try squeue -j 1 -O 'jobid,name:.5,state:|,tres-alloc:50,numtasks,stdout:200'
    try squeue -h -n nothing
    try squeue -j 999
    try squeue -j 998,999
    try squeue -t nonsense
    try scancel
    try scancel x
    try scancel 999
    try scancel -n other 1
    try scancel 2_[2-3]
    try squeue -h -o %i -S i
    try scontrol show job 999
    scontrol show job 1 | tr ' ' '\n' | grep -E '^(JobState|Reason|TimeLimit|NumCPUs|TRES|StdOut|WorkDir)='
    try sinfo -p nothing
    try sinfo -p short -N -h -o '%N %P %t %T %l %D %F'
    try sinfo -p short -s
    try sbatch missing.sh
    try sbatch </dev/null
"""


@full
def test_the_output_and_exit_codes_are_those_of_real_slurm(lab, tmp_path):
    (lab.admin.folder.path / "config.toml").write_text("[queues.short]\n")
    lab.admin.do("reload")
    lab.server("node1", "--cpus", "2")
    with real_slurm(tmp_path / "slurm") as slurm:
        expected = slurm.run("bash", "-c", _SESSION, cwd=lab.project).stdout
    assert "JobHeldUser" in expected
    assert SlurmUser(lab.admin).do("bash", "-c", _SESSION).splitlines() == expected.splitlines()
