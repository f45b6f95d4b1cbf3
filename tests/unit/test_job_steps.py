"""`srun` and the other Slurm commands inside a job, with real processes but no pool."""

import subprocess
import sys
import textwrap

import pytest

from harness import mpi_programs
from harness.allocation import run_script
from harness.real_slurm import real_slurm
from harness.systems import SYSTEMS
from harvester.batch_files.plan import JobPlan, Line, Refused
from harvester.batch_files.slurm.allocation import in_allocation
from harvester.client.commands.call import Call
from harvester.jobs.request import JobRequest
from harvester.model import RESTART_FILE_VARIABLE
from harvester.sandbox import slurm
from harvester.sandbox.slurm import CommandError, options, scontrol
from harvester.sandbox.slurm.step import plan

JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "2",
    "SLURM_CPUS_PER_TASK": "2",
    slurm.CPUS_VARIABLE: "4",
    slurm.GPUS_VARIABLE: "GPU-0,GPU-1",
}
AWAIT = 'await() { until [ -e "$1" ]; do sleep 0.02; done; }; export -f await\n'


def step_of(line, **variables):
    return plan(*options.parse(line.split()), JOB | variables)


def output_of(folder, script, **job):
    done = run_script(folder, AWAIT + textwrap.dedent(script), **job)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("line", "tasks", "cpus_per_task"),
    [
        ("prog", 2, 2),
        ("-n1 prog", 1, 2),
        ("-n 4 prog", 4, 1),
        ("--ntasks=1 --cpus-per-t 3 prog", 1, 3),
        ("-lun1 -K -c4 prog", 1, 4),
        ("-N 1-4 --ntasks-per-node 1 prog", 2, 2),
        ("-O -n9 prog", 9, 1),
        ("--mpi pmix --cpu_bind cores --mem 1G --exclusive -- prog", 2, 2),
    ],
)
def test_a_step_takes_its_size_from_its_options_or_else_from_its_job(line, tasks, cpus_per_task):
    step = step_of(f"{line} -n 8")
    assert (step.commands, step.cpus_per_task) == ([["prog", "-n", "8"]] * tasks, cpus_per_task)
    assert Call(("srun", *line.split())).launched().words == ("prog",)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("-n5 prog", "job 7: More processors requested than permitted"),
        ("-n3 -c2 prog", "More processors"),
        ("-N2 prog", "Only allocated 1 nodes asked for 2"),
        ("--gres=gpu:a100:3 prog", "Invalid generic resource"),
        ("-n0 prog", 'Invalid numeric value "0" for --ntasks'),
        ("-O -n 100000 prog", "at most 512 tasks"),
        ("--time soon prog", "Invalid --time"),
        ("--bogus prog", "unrecognized option '--bogus'"),
        ("--over prog", "ambiguous option"),
        ("-n", "requires an argument"),
        ("-l", "No command"),
        ("--task-prolog x prog", "run it in a script"),
        ("--multi-prog absent.conf", "cannot read"),
    ],
)
def test_a_step_that_cannot_run_is_refused(line, problem):
    with pytest.raises(CommandError, match=problem):
        step_of(line)


@pytest.mark.parametrize(("text", "seconds"), [("2", 120), ("0:01", 60), ("1-2", 93600), ("infinite", 0)])
def test_a_time_limit_is_read_as_slurm_reads_it(text, seconds):
    assert step_of(f"-t {text} prog").time_limit_s == seconds


def test_multi_prog_gives_each_task_its_command(tmp_path):
    (path := tmp_path / "tasks.conf").write_bytes(b"\xef\xbb\xbf# first\r\n1,3\tb %t '%o x'\r\n\r\n* a\r\n")
    commands = step_of(f"-n4 --multi-prog {path} more").commands
    assert commands == [["a", "more"], ["b", "1", "0 x", "more"], ["a", "more"], ["b", "3", "1 x", "more"]]
    for text, problem in (("0 a", "no record for task id 1"), ("0-2 a", "only 2"), ("0-1", "no program")):
        path.write_text(text)
        with pytest.raises(CommandError, match=problem):
            step_of(f"--multi-prog {path}")


def test_scontrol_lists_hosts_and_requeues_only_its_own_job(tmp_path, capsys):
    scontrol.run(["show", "hostnames", "a[08-10,7],b"], JOB)
    assert capsys.readouterr().out.split() == ["a08", "a09", "a10", "a7", "b"]
    assert slurm.RESTART_FILE_VARIABLE == RESTART_FILE_VARIABLE
    job = JOB | {RESTART_FILE_VARIABLE: str(request := tmp_path / "restart")}
    for line, variables in (("requeue 8", job), ("requeue 7", JOB), ("show hostnames a[1-999][1-999]", job)):
        with pytest.raises(CommandError):
            scontrol.run(line.split(), variables)
    assert not request.exists()
    scontrol.run(["requeue", "7"], job)
    assert request.exists()


def test_a_script_for_several_machines_is_refused_with_a_way_to_run_it():
    with pytest.raises(Refused, match=r"job.sh, line 3: .*--nodes=1"):
        in_allocation(JobPlan(request=JobRequest(nodes=2), tasks=()), ntasks=8, nodes_line=Line("job.sh", 3))


def test_each_task_gets_its_number_and_all_of_stdin_and_the_worst_code_is_the_steps(tmp_path):
    done = run_script(tmp_path, "echo in | srun -l sh -c 'cat; exit $((SLURM_PROCID + 3))'")
    assert (sorted(done.stdout.splitlines()), done.returncode) == (["0: in", "1: in"], 4)


TRY = """#!/bin/bash
exec 2>/dev/null
try() { "$@" | sort; echo "code ${PIPESTATUS[0]} of $1 $2 $3"; }
"""
VARIABLES = r"""
    show='echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_STEP_ID $SLURM_STEPID $SLURM_GTIDS \
        $SLURM_NTASKS $SLURM_NPROCS $SLURM_TASKS_PER_NODE $SLURM_STEP_NUM_TASKS $SLURM_STEP_NUM_NODES \
        $SLURM_STEP_TASKS_PER_NODE $SLURM_CPUS_PER_TASK $((SLURM_TASK_PID - $$)) $A-$B'
    export A=a B=b
    for flags in "" -n1 -n4 "-n3 -c1" "-n1 -E" --ntasks-per-node=1 -n5 "-n3 -c2" -N2 "-n1 -N2" "-O -n11 -l" \
        --export=NONE --export=A,B=c --export=ALL,B=d --gres=gpu:1 --bogus "-o 1" "-o none"; do
        try srun $flags /bin/sh -c "$show"
    done
    try srun -n1 -c3 --exact -J name printenv SLURM_CPUS_ON_NODE SLURM_JOB_NAME
"""
ENDINGS = r"""
    try srun absent
    try srun sh -c '[ $SLURM_PROCID = 0 ] && exit 200; kill $$'
    try srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 100'
"""
STREAMS = r"""
    try srun -l printf 'no end of line'
    printf '1\n2\n' | try srun -l cat
    echo typed | try srun -l -i 1 cat
    echo zero > in0; mkdir sub
    try srun -i in0 -o out-%2s-%%.txt -e err0 sh -c 'cat; echo err >&2'
    try srun -n1 -o err0 --open-mode=append -D sub sh -c 'basename $(pwd -P)'
    try grep . out-* err?
    printf '0 echo first\n1-2 echo %%t %%o\n' > tasks.conf
    try srun -n3 --multi-prog tasks.conf
    greet() { echo hello; }; export -f greet
    try srun bash -c greet
    try scontrol show hostnames 'a[08-10,7],b'
    [ "$(scontrol show hostnames)" = "$SLURMD_NODENAME" ] && echo "one host"
    # This comes last, since Slurm never frees the cpus of such a step.
    try srun -o absent/out true
"""


@pytest.mark.full
@pytest.mark.parametrize("body", [VARIABLES, ENDINGS, STREAMS], ids=["variables", "endings", "streams"])
def test_steps_give_what_they_give_under_real_slurm(tmp_path, body):
    for name in ("theirs", "ours"):
        (tmp_path / name).mkdir()
    (script := tmp_path / "job.sh").write_text(TRY + body)
    with real_slurm(tmp_path / "cluster") as cluster:
        flags = ("-n2", "-c2", "--mem=100", "-o", "log")
        cluster.wait(cluster.submit(*flags, script, cwd=tmp_path / "theirs", env={"PATH": "/usr/bin:/bin"}))
    theirs = (tmp_path / "theirs/log").read_text().splitlines()
    assert len(theirs) >= body.count("try ")
    assert output_of(tmp_path / "ours", f"bash {script}", cpus_per_task=2) == theirs


@pytest.mark.full
def test_each_task_can_have_files_of_its_own(tmp_path):
    """Debian's Slurm crashes on this step, so it cannot be compared."""
    script = """
        echo zero > in0; echo one > in1
        srun -i in%t -o out-%J-%2t -e err%t sh -c 'cat; echo $SLURM_PROCID >&2'
        grep . out-* err?
    """
    assert output_of(tmp_path, script) == ["out-7.0-00:zero", "out-7.0-01:one", "err0:0", "err1:1"]


@pytest.mark.full
def test_steps_run_together_while_there_are_cpus_and_the_next_one_waits(tmp_path):
    script = """
        srun -n1 --exact bash -c 'touch a; await go; echo ends >> log' &
        srun -n1 --exclusive bash -c 'touch b; await go; echo ends >> log' &
        await a; await b
        srun -n1 sh -c 'echo waited $SLURM_STEP_ID >> log' &
        waiting=$!
        until ls -l /proc/$waiting/fd | grep -q steps; do sleep 0.02; done
        srun -n1 --overlap sh -c 'echo overlaps $SLURM_STEP_ID >> log'
        touch go; wait; cat log
    """
    log = output_of(tmp_path, script)
    assert log[:2] == ["overlaps 2", "ends"] and sorted(log[2:]) == ["ends", "waited 3"]


@pytest.mark.full
def test_steps_and_tasks_get_gpus_and_threads_of_their_own(tmp_path):
    script = """
        srun -n1 --gres=gpu:1 bash -c 'echo $CUDA_VISIBLE_DEVICES; touch a; await b' > first &
        await a
        srun -n1 -G1 bash -c 'echo $CUDA_VISIBLE_DEVICES; touch b' > second
        wait; cat first second
        srun -l --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort
        srun -n1 printenv CUDA_VISIBLE_DEVICES SLURM_JOB_GPUS OMP_NUM_THREADS
        OMP_NUM_THREADS=6 srun -n1 printenv OMP_NUM_THREADS
    """
    expected = ["GPU-0", "GPU-1", "0: GPU-0", "1: GPU-1", "GPU-0,GPU-1", "0,1", "3", "6"]
    assert output_of(tmp_path, script, gpus=2, cpus_per_task=3) == expected


@pytest.mark.full
def test_lines_stay_whole_and_a_task_that_never_reads_holds_up_no_other(tmp_path):
    script = """
        srun sh -c 'yes $SLURM_PROCID-abcdefghijklmnopq | head -n 200000' | sort | uniq -c
        seq 1000000 | srun bash -c '[ $SLURM_PROCID = 0 ] || { await read; exit; }; wc -l; touch read'
        srun yes 2>/dev/null | head -n 1
        srun echo lost > /dev/full 2> complaint || cat complaint
    """
    *lines, complaint = map(str.strip, output_of(tmp_path, script))
    assert lines == ["200000 0-abcdefghijklmnopq", "200000 1-abcdefghijklmnopq", "1000000", "y"]
    assert "No space left on device" in complaint


@pytest.mark.full
def test_signals_reach_every_task_and_nothing_outlives_its_step(tmp_path):
    script = """
        srun bash -c 'trap "echo told; exit" USR1; touch $SLURM_PROCID; await never' 2> /dev/null &
        await 0; await 1; kill -USR1 $!; wait $!
        srun -n1 flock -F held sh -c 'sleep 100 &'
        flock held echo freed
        srun -W1 sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 100'; echo $?
    """
    assert output_of(tmp_path, script) == ["told", "told", "freed", "143"]


@pytest.mark.full
def test_a_step_ends_at_its_time_limit(tmp_path):
    code = (
        "import os, sys; from harvester.sandbox.slurm import srun, step; "
        "planned = step.plan({}, ['sleep', '100'], os.environ); "
        "sys.exit(srun.run_step(planned._replace(time_limit_s=1), os.environ))"
    )
    done = run_script(tmp_path, f'{sys.executable} -c "{code}"')
    assert done.returncode == 143 and "DUE TO TIME LIMIT" in done.stderr


@pytest.mark.full
def test_commands_that_need_the_pool_say_so_and_only_reports_succeed(tmp_path):
    done = run_script(tmp_path, "for each in seff sacct sbatch squeue scancel; do $each 8; echo $?; done")
    assert done.stdout.split() == ["0", "0", "1", "1", "1"]
    assert done.stderr.count("harvester show 7") == 2 and done.stderr.count("cannot reach its pool") == 3
    ended = run_script(tmp_path, "scancel $SLURM_JOB_ID; echo went on")
    assert (ended.returncode, ended.stdout) == (-15, "")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    sources = {"c.c": mpi_programs.C, "f.f90": mpi_programs.FORTRAN, "p.py": mpi_programs.PYTHON}
    for name, text in sources.items():
        (folder / name).write_text(textwrap.dedent(text))
    (folder / "wrapper.sh").write_text('./openmpi "$@"\n')
    commands = "mpicc.openmpi c.c -o openmpi; mpicc.mpich c.c -o mpich; mpifort.openmpi f.f90 -o fortran"
    subprocess.run(["sh", "-ec", commands], cwd=folder, check=True)
    return folder


@pytest.mark.full
@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("srun ./openmpi", 3),
        ("srun --mpi=pmi2 ./mpich", 3),
        ("srun -n2 ./fortran", 2),
        ("srun --export=NONE sh wrapper.sh", 3),
        ("srun /usr/bin/python3 p.py", 3),
        ("srun -n1 ./openmpi", 1),
        ("./openmpi", 1),
        ("srun sh -c '[ $SLURM_PROCID != 0 ] || srun -n1 ./mpich'", 1),
        ("mpirun.openmpi ./openmpi", 3),
        ("mpirun.openmpi -n 4 ./openmpi", 4),
        ("srun -n1 mpirun.openmpi -n 2 ./openmpi", 2),
        # A job that has moved still has the name of its first machine.
        ("SLURM_NODELIST=first mpirun.openmpi ./openmpi", 3),
        ("SLURM_NODELIST=first mpiexec.mpich ./mpich", 3),
    ],
)
def test_mpi_programs_get_one_communicator(built, command, ranks):
    assert sorted(output_of(built, command, ntasks=3)) == mpi_programs.lines_of(ranks)


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_open_mpi_5_gets_one_communicator(built, launcher):
    path = [SYSTEMS / "open-mpi-5/bin"]
    lines = output_of(built, f"{launcher} python p.py", ntasks=3, first_on_path=path)
    assert sorted(lines) == mpi_programs.lines_of(3)


@pytest.mark.full
@pytest.mark.parametrize("program", ["openmpi", "mpich"])
@pytest.mark.parametrize(("mode", "code"), [("abort", 7), ("exit", 5)])
def test_a_rank_that_fails_ends_the_step_with_its_code(built, program, mode, code):
    done = run_script(built, f"srun ./{program} {mode}")
    assert (done.returncode, done.stdout) == (code, "") and "was cancelled" in done.stderr


@pytest.mark.full
def test_without_its_launcher_open_mpi_fails_and_never_runs_lone_copies(built):
    done = run_script(built, f"PATH=${{PATH%%:*}} srun {SYSTEMS}/open-mpi-5/bin/python p.py")
    assert done.returncode and not done.stdout
    assert "the mpirun of Open MPI is not on PATH" in done.stderr
