"""`harvester exec`, in real pools and at a real terminal."""

import contextlib
import os
import pty
import signal
import socket
import subprocess
import termios

import psutil
import pytest

from harness import images, programs
from harness.images import Image, file, tar
from harness.lab import BIN
from harness.namespaces import AS_AN_ORDINARY_ACCOUNT, as_a_real_ordinary_account
from harness.waiting import until
from harvester_agent.sensors import terminals

IDLE = ("sh", "-c", "echo ready; exec sleep 600")
SERVER = """
import socket, time
with socket.create_server(("127.0.0.1", 8123)) as listener:
    print("ready")
    while True:
        with listener.accept()[0] as line:
            line.sendall(b"from the job")
            line.recv(1)
"""
CONFINEMENT = """
grep -E '^(Uid|Gid|Groups|CapEff|CapPrm|CapAmb|NoNewPrivs|Seccomp|Cpus_allowed|Umask):' /proc/self/status
cut -d ' ' -f 19,41 /proc/self/stat
cat /proc/self/cgroup /proc/self/oom_score_adj
readlink /proc/self/ns/net /proc/self/ns/pid /proc/self/ns/user
pwd; echo "$HOME $PATH $HARVESTER_JOB $GIVEN"
cat "$SECRET" 2>&1
python -c "import os, socket; print(socket.socket().connect_ex(('127.0.0.1', int(os.environ['PORT']))))"
"""
WRITER = "(while :; do date >> log; sleep 0.02; done &); setsid sleep 601 & echo begun; exec sleep 602"


class Terminal:
    """Runs `harvester exec` on a pseudo-terminal that is its controlling one."""

    def __init__(self, lab, *arguments):
        self.master, self.slave = pty.openpty()
        for descriptor in (self.master, self.slave):
            lab.cleanup.callback(os.close, descriptor)
        os.set_blocking(self.master, False)
        termios.tcsetwinsize(self.master, (30, 100))
        self.modes = termios.tcgetattr(self.slave)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        words = ("setsid", "--ctty", BIN / "harvester", "exec", *arguments)
        self.command = lab.admin.start(*words, env={"TERM": "vt100"}, **streams)
        self.unread = ""

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        """Returns what came before the text."""

        def has_come():
            with contextlib.suppress(BlockingIOError):
                self.unread += (data := os.read(self.master, 65536).decode())
                print(data, end="")
            return text in self.unread

        until(has_come, f"{text!r} on the terminal")
        before, _, self.unread = self.unread.partition(text)
        return before

    def ask(self, line):
        self.type(f"{line}; echo en''d\n")
        return self.expect("end\r\n")


def start(lab, *arguments):
    job = lab.admin.submit(*arguments)
    lab.await_output(job, "ready")
    return job


def enter(lab, job, script, **options):
    return lab.admin.harvester("exec", job, "--", "sh", "-c", script, **options)


def sleepers(lab, *seconds):
    found = []
    for process in lab.guests():
        with contextlib.suppress(psutil.Error):
            found += [process] if process.cmdline() in [["sleep", str(each)] for each in seconds] else []
    return found


def test_a_command_has_its_own_streams_and_exit_code_and_sees_the_job(pool):
    pool.write({"job.py": SERVER, "plain.txt": "text"})
    job = start(pool, "job.py")
    (pool.root / "input").write_bytes(data := os.urandom(3 << 20))
    with open(pool.root / "input", "rb") as stdin:
        piped = enter(pool, job, "tee copy; echo aside >&2; exit 7", stdin=stdin, stdout=subprocess.PIPE)
    assert piped.process.stdout.read() == data
    assert piped.finish(7).err == "aside\n"
    visit = "import socket; print(socket.create_connection(('localhost', 8123)).recv(99))"
    seen = enter(pool, job, f'ps -eo args; python -c "{visit}"; kill -TERM $$').finish(143).out
    assert "job.py" in seen and "from the job" in seen
    reaper = enter(pool, job, "cat /proc/$PPID/comm; readlink /proc/$PPID/exe || echo hidden").finish()
    assert reaper.out == "harvester-exec\nhidden\n"


@pytest.mark.full
def test_failures_have_the_codes_of_a_shell_or_our_own(pool):
    pool.write({"plain.txt": "text"})
    job = start(pool, *IDLE)
    exec_ = lambda *words, who=pool.admin: who.harvester("exec", *words)  # noqa: E731
    assert "not found" in exec_(job, "--", "no-such-program").finish(127).err
    assert "Permission denied" in exec_(job, "--", "./plain.txt").finish(126).err
    assert "--help" in exec_(job, "ls", "-l").finish(125).refusal()
    assert "no rank 1" in exec_(job, "--rank", "1").finish(125).refusal()
    assert "no job" in exec_(job, "--", "touch", "intruder", who=pool.enrol("eve")).finish(125).refusal()
    shell = exec_(job)
    shell.process.communicate(b"ls; exit 3\n")
    assert shell.finish(3).out == "plain.txt\n"
    running = enter(pool, job, WRITER)
    until(lambda: running.out)
    pool.admin.do("cancel", job)
    assert "the command was killed, because" in running.finish(125).err
    assert "cancelled" in exec_(job, "--", "true").finish(125).refusal()


@pytest.mark.full
@pytest.mark.parametrize(
    ("level", "account", "flags"),
    [
        ("bubblewrap", "root", ()),
        ("bubblewrap", "root", ("--network", "--checkpoint", "off")),
        ("bubblewrap", "mapped", ("--network",)),
        ("bubblewrap", "mapped root", ()),
        ("bubblewrap", "ordinary", ()),
        ("account", "root", ()),
        ("landlock", "root", ()),
        ("landlock", "mapped", ("--network",)),
        ("none", "root", ()),
        ("none", "ordinary", ()),
    ],
)
def test_a_command_is_confined_as_the_job_is_at_every_level(lab, level, account, flags):
    agent = lab.enrol("a", "agent")
    starts = {"root": (), "mapped": AS_AN_ORDINARY_ACCOUNT, "mapped root": ("unshare", "--map-root-user")}
    before = as_a_real_ordinary_account(lab, agent) if account == "ordinary" else starts[account]
    settings = ("--dedicated", "--allow-network", "--isolation", level)
    lab.run_agent(agent, *settings, program=(*before, BIN / "harvester"))
    service = lab.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    (lab.root / "secret").write_text("the owner's\n")
    given = {"GIVEN": "value", "SECRET": lab.root / "secret", "PORT": service.getsockname()[1]}
    variables = [word for name, value in given.items() for word in ("--env", f"{name}={value}")]
    lab.write({"probe.sh": CONFINEMENT})
    job = start(lab, *flags, *variables, "sh", "-c", "sh probe.sh; echo ready; exec sleep 600")
    found = lab.admin.do("exec", job, "--", "sh", "probe.sh")
    assert f"{found}ready\n" == lab.admin.do("logs", job)
    assert level == "none" or "the owner's" not in found
    assert lab.admin.do("exec", job, "--", "ls", "/proc/self/fd").split() == ["0", "1", "2", "3"]

    terminal = Terminal(lab, job)
    assert "sleep 600" in terminal.ask("(sleep 601 &); ps -eo args")
    assert "/dev/pts/" in terminal.ask("tty > /dev/tty")
    assert "42" in terminal.ask("echo $((6 * 7)) > /dev/stderr")
    inner = os.stat(f"/proc/{until(lambda: sleepers(lab, 601))[0].pid}/fd/1")
    assert not any(os.path.samestat(os.stat(path), inner) for path in terminals._access_times())
    terminal.command.stop(signal.SIGKILL)
    until(lambda: len(lab.guests()) == 1, "the shell and its orphan to be killed")

    last = enter(lab, job, WRITER)
    until(lambda: last.out)
    sleepers(lab, 600)[0].terminate()
    assert "the command was killed, because the job has" in last.finish(125).err
    lab.await_job(job, "failed")
    assert not lab.guests()
    assert not lab.admin.harvester("logs", job).finish().err


@pytest.mark.full
def test_a_link_in_place_of_a_share_gives_a_command_no_rights(lab):
    outer = lab.shared_folder()
    (inner := outer / "inner").mkdir()
    (closed := lab.root / "closed").mkdir()
    (closed / "secret").write_text("the owner's")
    settings = ("--dedicated", "--isolation", "landlock", "--share", f"{outer}:rw", "--share", inner)
    lab.run_agent(lab.enrol("a", "agent"), *settings, program=(*AS_AN_ORDINARY_ACCOUNT, BIN / "harvester"))
    job = start(lab, *IDLE)
    enter(lab, job, f"rmdir {inner} && ln -s {closed} {inner}").finish()
    assert "Permission denied" in enter(lab, job, f"cat {closed}/secret").finish(1).err


@pytest.mark.full
def test_a_command_stays_frozen_while_its_job_is_thawed_for_a_turn(lab):
    agent = lab.server("a")
    stubborn = "trap 'echo asked' TERM; echo ready; while :; do sleep 0.1; done"
    job = start(lab, "--checkpoint", "files", "sh", "-c", stubborn)
    lab.server("b")
    agent.do("pause")
    lab.await_job(job, "suspended", "moving")
    late = enter(lab, job, "echo at last")
    lab.await_output(job, "asked")
    until(lambda: "frozen for its machine's owner" in late.err, "the notice")
    assert not late.out
    agent.do("resume")
    assert late.finish().out == "at last\n"  # The job has never answered the request to save itself.


@pytest.mark.full
def test_a_shell_has_a_real_terminal_and_does_not_notice_being_frozen(lab):
    desktop = lab.desktop("a", "--save-after", "10m")
    job = start(lab, *IDLE)
    terminal = Terminal(lab, job)
    assert "30 100\r\nvt100" in terminal.ask("stty size; echo $TERM")
    termios.tcsetwinsize(terminal.master, (41, 133))
    until(lambda: "41 133" in terminal.ask("stty size"), "the new size")
    terminal.type("sleep 601\n")
    until(lambda: sleepers(lab, 601))
    terminal.type("\x03")
    until(lambda: not sleepers(lab, 601), "Ctrl-C to end the command")
    terminal.type("sleep 602\n")
    suspended = until(lambda: sleepers(lab, 602))
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("sleep 603\n")
    in_front = until(lambda: sleepers(lab, 603))

    def is_frozen():
        desktop.screen.press_key()
        return programs.are_frozen(lab.guests())

    until(is_frozen, "everything to freeze")
    late = enter(lab, job, "echo at last")
    until(lambda: is_frozen() and "frozen for its machine's owner" in late.err, "the notice")
    assert not late.out
    terminal.expect("frozen for its machine's owner")
    assert late.finish().out == "at last\n"
    until(lambda: not programs.are_frozen(in_front), "the thaw")
    until(lambda: termios.tcgetattr(terminal.slave) != terminal.modes, "raw mode")
    assert programs.are_frozen(suspended)
    terminal.type("\x03")
    until(lambda: not sleepers(lab, 603), "Ctrl-C to end the command")
    terminal.type("exit 5\nexit 5\n")  # The first is answered with "There are stopped jobs".
    terminal.command.finish(5)
    assert termios.tcgetattr(terminal.slave) == terminal.modes
    assert not sleepers(lab, 602)


@pytest.mark.full
@pytest.mark.parametrize(("method", "way"), [("process", "disk"), ("process", "precopy"), ("state", "disk")])
def test_a_job_is_saved_and_moved_without_its_commands(lab, method, way):
    lab.server("a")
    programs.install(lab, programs.SAVABLE)
    flags = (
        *programs.flags_for(method),
        "--checkpoint-every",
        "1s",
        "--migrate",
        way,
        "--env",
        "HOLD_ON=a,b",
    )
    job = lab.admin.submit(*flags, "job.py")
    lab.await_output(job, "step 9")
    command = enter(lab, job, f"ipcmk -S 1 > /dev/null; {WRITER}")
    terminal = Terminal(lab, job)
    terminal.ask("true")
    until(lambda: command.out)
    lab.await_checkpoints(job, lab.job(job).attempts[-1].checkpoints + 2)
    assert "alive" in terminal.ask("echo ali''ve")
    assert len(sleepers(lab, 601, 602)) == 2
    second = lab.server("b")
    lab.admin.do("migrate", job, "--wait")
    assert "killed, because the job is being saved in order to leave" in command.finish(125).err
    terminal.command.finish(125)
    after = enter(lab, job, "test -s log && ps -eo args").finish().out
    assert "job.py" in after and "sleep" not in after and "bash" not in after
    assert "could not be saved" not in lab.transcript()
    lab.open_gate(second)
    lab.admin.harvester("wait", job).finish(7)
    assert lab.admin.do("logs", job) == programs.undisturbed(lab, programs.SAVABLE)[1]
    assert lab.job(job).checkpoint_method == method


@pytest.mark.full
def test_a_job_leaves_for_the_owner_without_its_frozen_commands(lab):
    agent = lab.server("a")
    job = start(lab, *IDLE)
    command = enter(lab, job, WRITER)
    until(lambda: command.out)
    lab.server("b")
    agent.do("pause")
    assert "saved in order to leave" in command.finish(125).err
    until(lambda: lab.route(job) == [("a", "owner"), ("b", None)], "the move")
    assert enter(lab, job, "test -e log && pgrep -c sleep").finish().out == "1\n"


@pytest.mark.full
def test_a_command_outlives_a_checkpoint_of_the_folder_but_not_a_job_that_exits_to_save(pool):
    job = start(pool, "--checkpoint", "folder", "--checkpoint-every", "1s", *IDLE)
    command = enter(pool, job, WRITER)
    until(lambda: command.out)
    pool.await_checkpoints(job, pool.job(job).attempts[-1].checkpoints + 2)
    assert len(sleepers(pool, 601, 602)) == 2
    pool.admin.do("cancel", job)

    saving = "trap 'exit 85' TERM; echo ready; while :; do sleep 0.1; done"
    job = start(pool, "--checkpoint", "files", "sh", "-c", saving)
    command = enter(pool, job, f"touch made; {WRITER}")
    until(lambda: command.out)
    pool.server("b")
    pool.admin.do("migrate", job, "--wait")
    assert "exits in order to save itself" in command.finish(125).err
    enter(pool, job, "test -e made").finish()


@pytest.mark.full
def test_a_commands_connection_to_the_job_does_not_prevent_checkpoints(pool):
    pool.write({"job.py": SERVER})
    job = start(pool, "--checkpoint-every", "1s", "job.py")
    visit = (
        "import socket; line = socket.create_connection(('localhost', 8123)); print(line.recv(99)); input()"
    )
    command = pool.admin.harvester("exec", job, "--", "python", "-c", visit)
    until(lambda: command.out)
    pool.await_checkpoints(job, pool.job(job).attempts[-1].checkpoints + 2)
    command.process.communicate(b"\n")
    command.finish()
    assert "could not be saved" not in pool.transcript()


@pytest.mark.full
def test_a_command_counts_against_the_jobs_memory(pool):
    job = start(pool, "--memory", "100M", *IDLE)
    greedy = "import time; held = b'x' * (120 << 20); time.sleep(600)"
    pool.admin.harvester("exec", job, "--", "python", "-c", greedy).finish(125)
    assert "memory" in pool.await_job(job, "failed").reason


@pytest.mark.full
def test_a_command_that_reads_nothing_still_dies_with_its_user(pool):
    job = start(pool, *IDLE)
    with open("/dev/zero", "rb") as endless:
        command = enter(pool, job, WRITER, stdin=endless)
    until(lambda: command.out)
    command.stop(signal.SIGKILL)
    until(lambda: len(pool.guests()) == 1, "the command's processes to be killed")


@pytest.mark.full
@pytest.mark.parametrize("saving", ["auto", "off"])
def test_a_command_runs_in_the_jobs_image(pool, saving):
    tools = images.programs("sh", "sleep", "cat", "tty", "ls")
    image = Image(tools, tar(file("etc/os-release", "the image\n")))
    (pool.root / "image.tar").write_bytes(image.oci_archive())
    job = start(pool, "--image", pool.root / "image.tar", "--checkpoint", saving, *IDLE)
    found = enter(
        pool, job, "cat /etc/os-release /proc/self/status; ls /proc/1/root/ || echo closed"
    ).finish()
    assert found.out.startswith("the image\n") and found.out.endswith("closed\n")
    assert all(f"{name}:\t{0:016}" in found.out for name in ("CapEff", "CapPrm", "CapAmb"))
    assert "not found in the image" in pool.admin.harvester("exec", job, "--", "python").finish(127).err
    assert "/dev/pts/0" in Terminal(pool, job).ask("tty")


@pytest.mark.full
def test_a_task_and_a_rank_are_chosen_by_flags(lab):
    for name in "ab":
        lab.server(name, "--allow-network")
    job = start(lab, "--nodes", "2", *IDLE)
    assert lab.admin.do("exec", job, "--rank", "1", "--", "printenv", "HARVESTER_RANK") == "1\n"
    lab.admin.do("cancel", job)
    job = lab.admin.submit("--array", "4-5", *IDLE)
    assert "--task" in lab.admin.harvester("exec", job, "--", "true").finish(125).refusal()
    assert lab.admin.do("exec", job, "--task", "5", "--", "printenv", "HARVESTER_TASK") == "5\n"
