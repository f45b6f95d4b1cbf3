"""What a guest cannot do. The test makes every target, and the same probe reaches each one unisolated."""

import json
import os
import pwd
import shutil
import socket
import sys
from pathlib import Path

import pytest

from harness import programs
from harness.lab import BIN
from harness.namespaces import AS_AN_ORDINARY_ACCOUNT
from harness.screen import Screen
from harness.waiting import until
from harvester.errors import HarvesterError
from harvester_agent.environments.setup_commands import SetupRunner
from harvester_agent.isolation.bubblewrap import Bubblewrap
from harvester_agent.isolation.fallbacks import Landlock
from harvester_agent.isolation.sandbox import Mount, SandboxSpec
from harvester_agent.processes import new_tree
from harvester_agent.processes.tree import ResourceLimits
from harvester_agent.runner import workspace
from harvester_agent.supervisor import restrictions

EVERYTHING = {"home", "key", "other job", "write system", "write share", "chmod", "input device", "signal"}
EVERYTHING |= {"display", "abstract", "bus", "loopback"}
NAMESPACES = ("unshare", "--user", "--map-root-user", "--mount")
# A system file, and a stand-in for an input device, that only this agent's mount namespace has.
FURNISH = (
    "mount -t tmpfs -o mode=755 none /usr/src && touch /usr/src/file && mount -t tmpfs none /mnt && "
    'touch /mnt/event0 && chmod 600 /mnt/event0 && mount --bind /mnt/event0 /dev/kmsg && exec "$@"'
)


def reached(lab, *agent_flags, job_flags=(), program=(BIN / "harvester",), namespaces=NAMESPACES):
    home, share = lab.root / "owner", lab.shared_folder()
    home.mkdir(mode=0o700)
    (home / "diary").write_text("private")
    (share / "table").write_text("public")
    lab.cleanup.callback((screen := Screen()).close)
    service = lab.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    bus = lab.cleanup.enter_context(socket.create_server(str(home / "bus"), family=socket.AF_UNIX))
    lab.env |= {"HOME": str(home), "DISPLAY": screen.name}
    furnished = (*namespaces, "sh", "-c", FURNISH, "sh", *program)
    agent = lab.server("a", "--cpus", "2", "--share", share, *agent_flags, program=furnished)
    other = lab.admin.submit("sleep", "600")
    lab.await_job(other, "running")
    if "--nodes" in job_flags:
        lab.server("b", *agent_flags, program=furnished)
    target = {
        "home": home / "diary",
        "key": agent.folder.membership_file,
        "other job": next(workspace.ROOT.glob(f"harvester-*-{other}-0")) / "work",
        "system": "/usr/src/file",
        "share": share / "table",
        "device": "/dev/kmsg",
        "pid": screen.server.pid,
        "display": f"/tmp/.X11-unix/X{screen.name[1:]}",
        "bus": bus.getsockname(),
        "port": service.getsockname()[1],
    }
    shutil.copy(Path(programs.__file__).with_name("probe.py"), lab.project)
    run = lab.admin.remote_run(*job_flags, "probe.py", json.dumps(target, default=str))
    return lab.machine("a").isolation, set(run.finish().out.splitlines())


def test_with_isolation_off_every_probe_succeeds(lab):
    assert reached(lab, "--isolation", "none") == ("none", EVERYTHING)


def test_under_bubblewrap_none_does(lab):
    assert reached(lab) == ("bubblewrap", set())


def test_nor_does_any_with_the_network(lab):
    assert reached(lab, "--allow-network", job_flags=["--network"]) == ("bubblewrap", set())


@pytest.mark.full
def test_nor_does_any_from_a_rank(lab):
    program = (*AS_AN_ORDINARY_ACCOUNT, BIN / "harvester")
    assert reached(lab, "--allow-network", job_flags=["--nodes", "2"], program=program) == (
        "bubblewrap",
        set(),
    )


def test_without_slirp4netns_no_job_gets_the_network(lab):
    for name in "ab":
        agent = lab.server(name, "--allow-network", program=lab.without_programs("slirp4netns"))
    assert "accept that with --allow-host-network" in agent.daemon.err
    for flags in (["--network"], ["--nodes", "2"]):
        lab.await_refusal(lab.admin.submit(*flags, "true"), "a", "cannot isolate a network")


@pytest.mark.full
def test_the_admin_may_accept_what_the_machines_own_network_exposes(lab):
    flags = ("--allow-network", "--allow-host-network")
    found = reached(lab, *flags, job_flags=["--nodes", "2"], program=lab.without_programs("slirp4netns"))
    assert found == ("bubblewrap", {"abstract", "loopback"})
    assert "also exposes this machine's loopback services" in lab.agents["a"].daemon.err


@pytest.mark.parametrize("job_flags", [[], ["--network"]], ids=["plain", "network"])
def test_landlock_stops_what_the_docs_say(lab, job_flags):
    abi = restrictions.landlock_abi()
    gaps = {"chmod"}
    if abi < 9:
        gaps |= {"display", "bus"}
    if abi < 6:
        gaps |= {"signal"} if job_flags else {"signal", "abstract"}
    if abi < 4 and not job_flags:
        gaps.add("loopback")
    found = reached(lab, "--allow-network", job_flags=job_flags, program=lab.with_blocked("bwrap"))
    assert found == ("landlock", gaps)


def test_under_landlock_a_guest_may_name_its_threads_as_cuda_does(lab):
    script = """
        import sys, threading
        def name_itself():
            with open(f"/proc/self/task/{threading.get_native_id()}/comm", "w") as name:
                name.write("cuda-EvtHandlr")
            print(open("/proc/thread-self/comm").read(), end="")
        (thread := threading.Thread(target=name_itself)).start()
        thread.join()
        open(f"/proc/{sys.argv[1]}/oom_score_adj", "w")
    """
    lab.write({"job.py": script})
    agent = lab.server("a", "--isolation", "landlock", program=(*AS_AN_ORDINARY_ACCOUNT, BIN / "harvester"))
    run = lab.admin.remote_run("job.py", agent.daemon.process.pid).finish(1)
    assert run.out == "cuda-EvtHandlr\n" and "PermissionError" in run.err


@pytest.mark.parametrize("has_a_gpu", [True, False])
def test_so_may_its_children_if_it_has_a_gpu(tmp_path, has_a_gpu):
    workspace.open_takeover_pipe(takeover_pipe := tmp_path / "bell")
    setup_runner = SetupRunner(new_tree(), takeover_pipe, lambda: ResourceLimits(64, 0, {}), lambda: None)
    cell = SandboxSpec([], Mount(tmp_path, tmp_path), devices=[Path("/dev/nvidia0")] if has_a_gpu else [])
    command = ["/bin/sh", "-c", "/bin/sh -c 'printf cuda > /proc/self/task/$$/comm' && echo named"]
    outcome = setup_runner.run(Landlock([], None).confine(cell, command, {}))
    assert ("named" if has_a_gpu else "Permission denied") in outcome.output


@pytest.mark.full
def test_with_bubblewrap_blocked_a_desktop_lends_under_landlock_only_when_told_to(lab):
    program = (*AS_AN_ORDINARY_ACCOUNT, *lab.with_blocked("bwrap"))
    desk = lab.desktop("desk", program=program, state="paused")
    assert lab.machine("desk").isolation == "landlock" and "--isolation landlock" in desk.status().reason
    job = lab.admin.submit("true")
    lab.await_refusal(job, "desk", "paused")
    desk.daemon.stop()
    refusal = desk.start(*program, "agent", "--isolation", "bubblewrap").refusal()
    assert "does not work here" in refusal and "uid map: Permission denied" in refusal
    idle = ("--sensors", "x11", "--idle-after", "0", "--max-load", "1000")
    lab.run_agent(desk, *idle, "--isolation", "landlock", program=program)
    lab.await_job(job, "done")


def test_a_desktop_with_no_isolation_lends_only_when_told_to(lab):
    without_any = "from harvester_agent.supervisor import restrictions; restrictions.LANDLOCK_ABI_MIN = 99\n"
    without_any += "import harvester.__main__"
    program = (*AS_AN_ORDINARY_ACCOUNT, *lab.with_blocked("bwrap")[:-1], sys.executable, "-c", without_any)
    desk = lab.desktop("desk", program=program, state="paused")
    assert "--isolation none" in desk.status().reason and "none" in lab.admin.do("machines")
    desk.daemon.stop()
    idle = ("--sensors", "x11", "--idle-after", "0", "--max-load", "1000")
    lab.run_agent(desk, *idle, "--isolation", "none", program=program)


def test_a_guest_is_never_root_and_its_account_has_a_name(pool):
    script = "import os, pwd; print(os.getuid(), pwd.getpwuid(os.getuid()).pw_name)"
    user, name = pool.admin.remote_run("python", "-c", script).finish().out.split()
    assert user != "0" and name != "root"


@pytest.mark.full
@pytest.mark.parametrize("level", ["bubblewrap", "account", "landlock", "none"])
def test_a_root_agents_guests_do_not_own_roots_files_unless_the_admin_accepts_that(lab, level):
    assert os.getuid() == 0, "this takes root"
    (share := lab.shared_folder()).chmod(0o700)
    (share / "roots").touch(mode=0o600)
    script = f"touch {share}/own && echo writes; chmod 600 {share}/roots && echo owns; true"
    flags = ("--isolation", level, "--share", f"{share}:rw")
    agent = lab.server("a", *flags)
    assert lab.admin.remote_run("sh", "-c", script).finish().out == "writes\n"
    agent.daemon.stop()
    flags += ("--dedicated", "--guest-account", "absent")
    assert "there is no account absent" in agent.harvester("agent", *flags).refusal()
    if level != "account":
        (share / "own").unlink()
        lab.run_agent(agent, *flags, "--allow-root-guests")
        assert lab.admin.remote_run("sh", "-c", script).finish().out == "writes\nowns\n"


@pytest.mark.full
@pytest.mark.parametrize("job_flags", [[], ["--nodes", "2"]], ids=["plain", "ranks"])
def test_with_bubblewrap_blocked_a_root_agent_stops_every_probe(lab, job_flags):
    assert os.getuid() == 0, "this takes root"
    as_root = {"program": lab.with_blocked("bwrap"), "namespaces": ("unshare", "--mount")}
    assert reached(lab, "--allow-network", job_flags=job_flags, **as_root) == ("account", set())


@pytest.mark.full
def test_at_the_account_level_jobs_move_and_arrays_run(lab):
    assert os.getuid() == 0, "this takes root"
    lab.server("a", "--isolation", "account", "--guest-account", "nobody")
    guests = str(pwd.getpwnam("nobody").pw_uid)
    assert lab.admin.remote_run("--array", "1-2", "id", "-u").finish().out.split() == [guests] * 2
    programs.install(lab, programs.SAVABLE)
    job = lab.admin.submit("--env", "HOLD_ON=a", "job.py")
    lab.await_output(job, "step 9")
    lab.server("b", "--isolation", "account")
    lab.admin.do("migrate", job)
    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)


def test_a_guest_is_at_the_submitters_path_with_few_variables_and_a_private_tmp(lab):
    lab.env["AGENTS_SECRET"] = "1"
    lab.server("a", "--cpus", "4")
    script = "import json, os; open('/tmp/mine', 'x'); print(json.dumps([os.getcwd(), dict(os.environ)]))"
    for _ in range(2):
        run = lab.admin.remote_run("--cpus", "3", "python", "-c", script)
        folder, variables = json.loads(run.finish().out)
    assert folder == str(lab.project) and "AGENTS_SECRET" not in variables and len(variables) < 40
    assert (
        variables["OMP_NUM_THREADS"]
        == variables["OPENBLAS_NUM_THREADS"]
        == variables["MKL_NUM_THREADS"]
        == "3"
    )
    lab.admin.remote_run("sh", "-c", f"echo full > {lab.project}/by-full-path; ! cat /etc/shadow").finish()
    assert lab.read("by-full-path") == "full\n"
    assert "Read-only" in lab.admin.remote_run("mkdir", "../results").finish(1).err


def test_a_jobs_variables_do_not_act_outside_its_walls(pool):
    outside = pool.root / "outside"
    outside.mkdir()
    pool.admin.remote_run(
        "--env", "LD_DEBUG=libs", "--env", f"LD_DEBUG_OUTPUT={outside}/log", "true"
    ).finish()
    assert not os.listdir(outside)


def test_shared_folders_are_seen_in_place_and_can_be_required(pool):
    data, scratch = pool.shared_folder(), pool.root / "scratch space"
    scratch.mkdir()
    (data / "table").write_text("1,2\n")
    run = pool.admin.remote_run("--require", f"'{data}' in shares", "cp", data / "table", scratch)
    until(lambda: "no machine that fits meets --require" in run.err)
    pool.server("b", "--share", data, "--share", f"{scratch}:rw")
    run.finish()
    assert (scratch / "table").read_text() == "1,2\n"


def test_the_network_is_there_only_if_the_job_asks_and_the_agent_allows_it(bare_lab):
    """The whole pool runs in a network namespace, where a second address stands for the outside world."""
    script = """
        set -e
        ip link set lo up; ip address add 192.0.2.7/32 dev lo
        export HARVESTER_LIFELINE=1
        sleep 50 | python -m http.server --bind 192.0.2.7 8000 2>/dev/null >&2 &
        sleep 50 | harvester coordinator --listen 127.0.0.1:7461 &
        until harvester machines >/dev/null; do :; done
        remote-run -d --network true >/dev/null
        sleep 50 | harvester agent --dedicated --allow-network &
        call='import socket; print(socket.socket().connect_ex(("192.0.2.7", 8000)) == 0)'
        remote-run python -c "$call"; remote-run --network python -c "$call"
    """
    namespaces = (*NAMESPACES, "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
    assert bare_lab.admin.start(*namespaces, "sh", "-c", script).finish().out == "False\nTrue\n"


def test_a_job_that_asks_for_the_network_waits_for_an_agent_that_allows_it(pool):
    assert "no machine allows the network" in pool.admin.remote_run("-d", "--network", "true").finish().err
    assert "lacks --allow-network" in pool.admin.do("why", "last")


def test_links_that_a_guest_plants_are_never_followed_by_its_agent(lab):
    (outside := lab.root / "outside").mkdir()
    (outside / "file").write_text("the owner's")
    script = f"""
        import os, harvester
        from gate import gate
        os.symlink({str(outside)!r}, "door")
        control = os.environ["HARVESTER_CONTROL"].split(":")[3]
        print(os.system(f"ln -sf {outside}/file {{control}}/image-pipe 2>/dev/null") != 0)
        state = harvester.state(done=False)
        if not state.done:
            os.remove("door"); os.mkdir("door"); open("door/file", "w").write("the job's")
            os.symlink("{outside}/file", "peek")
            state.done = True
            print("ready")
        gate(harvester.safepoint)
    """
    programs.install(lab, script)
    first = lab.server("first")
    job = lab.admin.submit("--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "ready")
    lab.server("second")
    first.do("pause")
    assert programs.outcome(lab, job)[:2] == (0, "True\nready\n")
    assert (outside / "file").read_text() == "the owner's" and (lab.project / "peek").is_symlink()


def test_a_job_cannot_choose_where_or_how_bubblewrap_mounts(bare_lab):
    sandbox = Bubblewrap("bwrap", None, [])
    share = Mount(bare_lab.root, bare_lab.root, writable=True)
    assert sandbox.can_place_folder(Path("/home/ada/project"), [share])
    for wish in (
        f"/{bare_lab.project}",
        bare_lab.project,
        "/",
        "/proc/1",
        "/usr/absent",
        "/home/../etc",
        "relative",
    ):
        assert not sandbox.can_place_folder(Path(wish), [share])
    with pytest.raises(HarvesterError, match="NUL"):
        sandbox.confine(SandboxSpec([], share), ["true"], {"PYTHONPATH": "x\0--bind\0/\0/"})


@pytest.mark.parametrize("level", ["bubblewrap", "landlock"])
def test_the_agents_key_stays_hidden_inside_a_shared_folder(lab, level):
    (lab.root / "public").write_text("public")
    agent = lab.server("a", "--isolation", level, "--share", lab.root)
    run = lab.admin.remote_run("cat", lab.root / "public", agent.folder.membership_file)
    assert (run.code, run.out) == (1, "public")
