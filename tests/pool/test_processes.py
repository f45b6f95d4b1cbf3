"""Programs of any kind in a real pool, which are saved with all of their processes or by their folder."""

import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import process_corpus, programs
from harness.lab import BIN
from harness.namespaces import as_a_real_ordinary_account
from harness.waiting import until
from harvester.ipc import messages as local

COUNTER = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Counts in shared memory until it reaches the third machine, and prints the count on each arrival. */
int main(void) {
    int memory = open("/dev/shm/turns", O_RDWR | O_CREAT, 0644);
    if (ftruncate(memory, sizeof(long))) return 1;
    volatile long *turns = mmap(NULL, sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    FILE *visits = fopen("/tmp/visits", "w");
    char before[64] = "";
    while (strcmp(before, "third")) {
        char here[64] = "";
        int file = open(getenv("HARVESTER_MACHINE_FILE"), O_RDONLY);
        if (read(file, here, sizeof here - 1) <= 0) return 1;
        close(file);
        if (strcmp(before, here)) {
            printf("%s %ld\n", here, *turns);
            fprintf(visits, "%s\n", here);
            fflush(NULL);
            strcpy(before, here);
        }
        ++*turns;
        usleep(1000);
    }
    return 0;
}
"""
WRAPPER = """
echo "began on $HARVESTER_MACHINE" > /tmp/note
./counter | while read -r line; do echo "on $line"; done | tee log
cat /tmp/note /tmp/visits > story
exit 3
"""
SHELL_GATE = """
gate() {
    while [ "$(cat "$HARVESTER_MACHINE_FILE")" = first ] && ! rm /tmp/go 2> /dev/null; do sleep 0.05; done
}
"""
# Its output shows whether it went on from where it was, since the first machine is only in its memory.
SHELL_JOB = f"""{SHELL_GATE}
began_on=$HARVESTER_MACHINE
echo waiting
gate
echo "from $began_on to $(cat "$HARVESTER_MACHINE_FILE")"
"""
MOVED = "waiting\nfrom first to second\n"


def start_shell_job(lab, user=None):
    lab.write({"job.sh": SHELL_JOB})
    job = (user or lab.admin).submit("sh", "job.sh")
    lab.await_output(job, "waiting")
    return job


def evict(lab, job, agent):
    agent.do("pause")
    lab.await_job(job, "queued")


def test_a_key_press_moves_a_shell_wrapper_with_its_pipeline_and_its_scratch_files(lab):
    lab.write({"wrapper.sh": WRAPPER, "counter.c": COUNTER})
    subprocess.run(["cc", "-o", "counter", "counter.c"], cwd=lab.project, check=True)
    first = lab.desktop("first", "--save-after", "1s")
    run = lab.admin.remote_run("sh", "wrapper.sh")
    until(lambda: "on first" in run.out, "the job to start")
    lab.server("second")
    (counter,) = [each for each in first.guests() if each.name() == "counter"]

    until(lambda: first.screen.press_key() or programs.are_frozen([counter]), "the freeze")
    turns = int.from_bytes(Path(f"/proc/{counter.pid}/root/dev/shm/turns").read_bytes(), "little")
    until(lambda: first.screen.press_key() or "on second" in run.out, "the move")

    # The freeze may have come between a look at the machine and the count for that turn.
    assert int(run.out.split()[-1]) in (turns, turns + 1), "it computed while it was being saved"
    assert lab.admin.json("show", "last")["checkpoint_method"] == "process"
    lab.server("third")
    moved = lab.admin.harvester("migrate", "last", "--to", "third", "--wait").finish()
    assert moved.err.endswith("runs on third\n") and len(lab.route()) == 3
    assert run.finish(3).out == lab.read("log")
    assert [line.split()[1] for line in run.out.splitlines()] == ["first", "second", "third"]
    assert lab.read("story") == "began on first\nfirst\nsecond\nthird\n"
    assert lab.route() == [("first", "owner"), ("second", "migrate"), ("third", "exit")]


def test_with_checkpoint_folder_a_command_runs_again_among_the_files_that_it_had(lab):
    script = f"""{SHELL_GATE}
        echo $HARVESTER_MACHINE | tee -a starts /tmp/starts
        rm -f input
        gate
        cat /tmp/starts > scratch
    """
    lab.write({"job.sh": f"ls input > seen 2> /dev/null\n{script}", "input": ""})
    first = lab.server("first")
    job = lab.admin.submit("--checkpoint", "folder", "sh", "job.sh")
    lab.await_output(job, "first")
    until(lambda: any(each.name() == "sleep" for each in first.guests()), "the job to reach its gate")
    lab.server("second")

    first.do("pause")

    assert programs.outcome(lab, job)[:2] == (0, "first\nsecond\n")
    assert lab.read("starts") == lab.read("scratch") == "first\nsecond\n" and not lab.read("seen")
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]
    assert lab.job(job).checkpoint_method == "folder"


@pytest.mark.full
def test_a_key_press_moves_a_pytorch_run_with_its_workers(lab):
    python, script = process_corpus.prepare("python_torch_workers", lab.project)
    # It waits in the middle of an epoch, while its workers are alive and hold batches for it.
    waiting = "        if (epoch, i) == (2, 9):\n            gate()\n        if i % 8 == 0:"
    source = "from gate import gate\n" + lab.read(script).replace("        if i % 8 == 0:", waiting)
    (lab.project / script).unlink()
    programs.install(lab, source)
    share = ("--share", Path(python).parents[1])
    first = lab.desktop("first", *share)
    run = lab.admin.remote_run("--python", python, "--memory", "2G", "--env", "HOLD_ON=first", "job.py")
    until(lambda: "\n2 8 " in run.out, "the third epoch", timeout_s=180)
    lab.server("second", *share)
    assert len(first.guests()) == 3

    lab.type_until_it_moves(first)

    assert (run.code, run.out, programs.files_in(lab.project)) == programs.undisturbed(lab, source, python)
    assert lab.route() == [("first", "owner"), ("second", "exit")]
    assert lab.job().checkpoint_method == "process" and "resuming on second" in run.err


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "java_threads",
        "node_children",
        "r_mclapply",
        "fortran_openmp",
        "make_parallel",
        "c_sockets",
        "sh_archive",
    ],
)
def test_a_program_of_the_corpus_is_evicted_from_a_real_sandbox(lab, name):
    command = process_corpus.prepare(name, lab.project)
    shutil.copytree(lab.project, plain := lab.root / "plain")
    expected = subprocess.run(command, cwd=plain, capture_output=True, text=True, check=True).stdout
    first = lab.server("first")
    run = lab.admin.remote_run(*command)
    until(lambda: run.out, "its first line")
    first.ask_agent(local.Pause(None))
    lab.server("second")
    assert (run.code, run.out, programs.files_in(lab.project)) == (0, expected, programs.files_in(plain))
    assert lab.route() == [("first", "owner"), ("second", "exit")]
    assert lab.job().checkpoint_method == "process"


@pytest.fixture
def service():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def on_hosts_network(lab, name):
    """Returns an agent whose guests can reach the test's own server."""
    flags = ("--allow-network", "--allow-host-network")
    return lab.server(name, *flags, program=lab.without_programs("slirp4netns"))


@pytest.mark.full
def test_a_connection_to_the_outside_refuses_the_move_and_the_job_is_unharmed(lab, service):
    port = service.getsockname()[1]
    lab.write(
        {"job.sh": f'exec 7<> /dev/tcp/127.0.0.1/{port}\necho waiting\nread -r -u 7 line\necho "$line"'}
    )
    on_hosts_network(lab, "first")
    job = lab.admin.submit("--network", "bash", "job.sh")
    lab.await_output(job, "waiting")
    on_hosts_network(lab, "second")

    refusal = lab.admin.harvester("migrate", job, "--wait").refusal()

    for told in (refusal, lab.admin.do("why", job), lab.admin.harvester("migrate", job).refusal()):
        assert "its process bash" in told and f"has a connection to port {port}" in told
    with service.accept()[0] as connection:
        connection.sendall(b"still connected\n")
    assert programs.outcome(lab, job)[:2] == (0, "waiting\nstill connected\n")
    assert lab.route(job) == [("first", "exit")]


@pytest.mark.full
def test_a_script_that_the_engine_refuses_saves_its_own_state_and_later_needs_that_no_more(lab, service):
    script = f"""
        import socket, harvester
        from gate import gate, machine
        state = harvester.state(starts=[])
        state.starts.append(machine())
        if machine() == "first":
            link = socket.create_connection({service.getsockname()})
        print("started on", machine())
        gate(harvester.safepoint)
        print(*state.starts)
    """
    programs.install(lab, script)
    on_hosts_network(lab, "first")
    job = lab.admin.submit("--network", "--env", "HOLD_ON=first,second", "job.py")
    for source, destination, method in (("first", "second", "state"), ("second", "third", "process")):
        lab.await_output(job, f"started on {source}")
        on_hosts_network(lab, destination)
        lab.admin.do("migrate", job, "--to", destination, "--wait")
        assert lab.job(job).checkpoint_method == method
    assert programs.outcome(lab, job)[:2] == (0, "started on first\nstarted on second\nfirst second\n")


@pytest.mark.full
def test_a_long_array_task_that_is_not_python_moves(lab):
    first = lab.server("first")
    lab.write({"job.sh": SHELL_JOB})
    job = lab.admin.submit("--array", "7", "sh", "job.sh")
    logs = lab.admin.harvester("logs", "-f", job, "--task", "7")
    until(lambda: "waiting" in logs.out, "the task to start")
    lab.server("second")
    first.do("pause")
    assert logs.finish().out == MOVED
    lab.admin.do("wait", job)
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]


@pytest.mark.full
def test_a_drain_moves_a_job_that_is_not_python(lab):
    lab.server("first")
    job = start_shell_job(lab)
    lab.server("second")
    lab.admin.do("drain", "first")
    assert programs.outcome(lab, job)[:2] == (0, MOVED)
    assert lab.route(job) == [("first", "drain"), ("second", "exit")]


@pytest.mark.full
def test_a_preempted_job_that_is_not_python_loses_nothing(lab):
    first = lab.server("first")
    job = start_shell_job(lab, ada := lab.enrol("ada"))
    ada.submit("true")  # Only a user who has more to run makes way for a newcomer.
    lab.enrol("bob").remote_run("true").finish()
    until(lambda: len(lab.route(job)) == 2 and lab.job(job).state == "running", "the job to go on")
    evict(lab, job, first)
    lab.server("second")
    assert programs.outcome(lab, job)[:2] == (0, MOVED)
    assert lab.route(job)[0] == ("first", "preempt")
    assert "saved, and left first" in lab.admin.do("why", job) and "unsaved" not in lab.admin.do("why", job)


@pytest.mark.full
@pytest.mark.parametrize(
    ("difference", "told"),
    [
        ("platform.freedesktop_os_release = lambda: {'ID': 'other'}", "and this has other"),
        ("process._INSTRUCTION_SETS.remove('ssse3')", "needs instruction set ssse3, which this lacks"),
    ],
    ids=["system", "processor"],
)
def test_a_checkpoint_waits_for_a_machine_that_meets_its_requirements(lab, difference, told):
    first = lab.server("first")
    job = start_shell_job(lab)
    evict(lab, job, first)
    imports = "import platform\nfrom harvester_agent.checkpointing.methods import process"
    lab.server(
        "unlike", program=(sys.executable, "-c", f"{imports}\n{difference}\nimport harvester.__main__")
    )

    lab.await_refusal(job, "unlike", told)
    assert told in lab.admin.do("why", job)
    lab.server("second")

    assert programs.outcome(lab, job)[:2] == (0, MOVED)
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]


@pytest.mark.full
def test_a_checkpoint_that_loads_nowhere_gives_way_to_the_one_before(lab):
    (table := lab.shared_folder() / "table").write_text("1\n")
    script = f"{SHELL_JOB}[ -e {table} ] || exit 0\nexec 7< {table}\necho opened\ngate\nexit 1"
    lab.write({"job.sh": script})
    share = ("--share", table.parent)
    first = lab.server("first", *share)
    job = lab.admin.submit("sh", "job.sh")
    lab.await_output(job, "waiting")
    evict(lab, job, first)
    first.do("resume")
    lab.open_gate(first)
    lab.await_output(job, "opened")
    evict(lab, job, first)
    table.unlink()

    for name in ("second", "third"):
        lab.server(name, *share)

    code, output, _ = programs.outcome(lab, job)
    assert (code, output) == (0, f"waiting\nfrom first to {lab.route(job)[-1][0]}\n")
    assert ("second", "unloadable") in lab.route(job) and str(table) in lab.admin.do("why", job)


@pytest.mark.full
@pytest.mark.parametrize("ordinary", ["first", "second", "first second"])
def test_a_job_moves_between_agents_that_run_as_root_and_as_an_ordinary_user(lab, ordinary):
    def server(name):
        agent = lab.enrol(name, "agent")
        account = as_a_real_ordinary_account(lab, agent) if name in ordinary else ()
        return lab.run_agent(agent, "--dedicated", "--save-after", "0", program=(*account, BIN / "harvester"))

    server("first")
    job = start_shell_job(lab)
    server("second")
    lab.admin.do("migrate", job)
    assert programs.outcome(lab, job)[:2] == (0, MOVED)
    assert lab.route(job) == [("first", "migrate"), ("second", "exit")]


def saved_by(mode, before, after):
    """Returns a script that does one thing on its first machine, and another once it has moved."""
    return f"""
import os, signal, sys
from gate import gate
if not os.path.exists("begun"):
    open("begun", "w").close()
    {before}
    if {mode == "files"}:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(85))
    print("waiting")
    gate()
{after}
"""


def move_once(lab, mode, script, *flags_of_second):
    """Returns the output of a script that is evicted while it waits."""
    programs.install(lab, script)
    first = lab.server("first")
    job = lab.admin.submit("--checkpoint", mode, "--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "waiting")
    lab.server("second", *flags_of_second)
    first.do("pause")
    code, output, _ = programs.outcome(lab, job)
    assert (code, lab.route(job)) == (0, [("first", "owner"), ("second", "exit")])
    assert lab.job(job).checkpoint_method == mode
    return output


@pytest.mark.full
@pytest.mark.parametrize("mode", ["process", "frames", "files"])
@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_scratch_files_move_and_their_hard_links_stay_one_file(lab, mode, folder):
    one, other = f"{folder}/one", f"{folder}/inner/other"
    before = f"os.system('mkdir {folder}/inner; echo before > {one}; ln {one} {other}')"
    after = f"os.system('echo after >> {one}; cat {other}')"
    assert move_once(lab, mode, saved_by(mode, before, after)) == "waiting\nbefore\nafter\n"


@pytest.mark.full
@pytest.mark.parametrize("mode", ["process", "frames", "files"])
def test_a_link_in_tmp_on_the_way_to_a_mount_point_is_not_followed(lab, mode):
    way, elsewhere = (Path(lab.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))) for _ in "12")
    (share := way / "share").mkdir()
    elsewhere.chmod(0o777)
    # While bubblewrap makes its mount points, it has the host's files under /oldroot.
    script = saved_by(mode, f"os.symlink('/oldroot{elsewhere}', '{way}')", "print('moved')")
    assert move_once(lab, mode, script, "--share", share) == "waiting\nmoved\n"
    assert not [*elsewhere.iterdir()] and share.is_dir()
