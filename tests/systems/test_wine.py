"""The agent, `remote-run`, the tray and the installer, in a Windows Python under Wine."""

from xml.etree import ElementTree

import pytest

from harness import programs
from harness.index import Index
from harness.systems import unpack_harvester
from harness.waiting import until
from harness.wine import PYTHON, Wine, windows_path
from harvester.membership import enrolment
from harvester.model import Role

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

AS_IT_IS = ("--python", windows_path(PYTHON))
UNCHANGED = """
from gate import gate
with open("steps.txt", "w") as steps:
    for step in range(20):
        if step == 10:
            gate()
        print("step", step)
        print(step, file=steps)
"""
COUNTING = """
import subprocess, sys, time
if not sys.argv[1:]:
    subprocess.Popen([sys.executable, __file__, "child"])
while True:
    with open(f"count{len(sys.argv)}", "a") as file:
        file.write("!")
    time.sleep(0.01)
"""
KILL_THE_AGENT = """
import psutil
for process in psutil.process_iter(["cmdline"]):
    if "agent" in (process.info["cmdline"] or ()):
        process.kill()
"""
END_THE_SESSION = """
from ctypes import windll
windll.user32.SendMessageW(windll.user32.FindWindowW("HarvesterAgent", None), 0x16, 1, 0)
"""


@pytest.fixture(scope="module")
def unpacked_harvester(tmp_path_factory):
    """The tests share this, so that Wine's slow Python compiles each module only once."""
    return unpack_harvester(tmp_path_factory.mktemp("harvester-packages"))


@pytest.fixture
def wine(lab, unpacked_harvester):
    return Wine(lab, unpacked_harvester)


def unix_lines(outcome):
    code, out, files = outcome
    return (
        code,
        out.replace("\r\n", "\n"),
        {name: data.replace(b"\r\n", b"\n") for name, data in files.items()},
    )


def counts(wine):
    return [
        path.stat().st_size
        for path in sorted(wine.prefix.glob("drive_c/ProgramData/harvester-*/work/count?"))
    ]


def stands_still(wine):
    """For as long as it takes Windows to start a program."""
    before = counts(wine)
    wine.python("-c", "").finish()
    return counts(wine) == before


@pytest.mark.parametrize("script", [programs.SAVABLE, UNCHANGED], ids=["state", "frames"])
def test_a_job_runs_freezes_on_input_and_resumes_elsewhere(lab, wine, script):
    programs.install(lab, script)
    wine.agent("first")
    job = lab.admin.submit(*AS_IT_IS, "--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "step 9")
    wine.agent("second", "--dedicated")
    # A script's first checkpoint comes early, and may have come while that agent started.
    earlier = lab.job(job).attempts[0].checkpoints

    wine.keep_moving_mouse()

    assert unix_lines(programs.outcome(lab, job)) == programs.undisturbed(lab, script)
    assert lab.job(job).attempts[0].checkpoints > earlier
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]


def test_a_whole_tree_freezes_goes_on_and_dies_with_its_agent(lab, wine):
    lab.write({"job.py": COUNTING})
    desk = wine.agent("desk", "--idle-after", "8s")
    job = lab.admin.submit(*AS_IT_IS, "--checkpoint", "off", "job.py")
    until(lambda: len(counts(wine)) == 2)
    wine.move_mouse()
    lab.await_job(job, "suspended")
    assert stands_still(wine)
    before = counts(wine)
    until(lambda: all(now > then for now, then in zip(counts(wine), before, strict=True)))
    assert wine.status(desk)["guests"][0]["state"] == "running"

    wine.python("-c", KILL_THE_AGENT).finish()
    until(lambda: stands_still(wine))


def test_a_script_with_a_child_is_not_saved(lab, wine):
    lab.write({"job.py": COUNTING})
    wine.agent("desk", "--dedicated")
    job = lab.admin.submit(*AS_IT_IS, "--checkpoint-every", "3s", "job.py")
    until(lambda: "it has a child process" in lab.admin.do("why", job))


def test_the_end_of_a_session_saves_the_guests(lab, wine):
    programs.install(lab, programs.SAVABLE)
    first = wine.agent("first")
    job = lab.admin.submit(*AS_IT_IS, "--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "step 9")
    wine.python("-c", END_THE_SESSION).finish()
    until(lambda: "stopped" in first.daemon.err)
    assert lab.route(job) == [("first", "shutdown")] and lab.job(job).attempts[0].checkpoints == 1


def test_remote_run_on_windows_gets_every_file_back_from_linux(pool, wine):
    pool.write(
        {
            "sub/data.txt": "in",
            "job.py": """
        import os
        print("\\N{GREEK SMALL LETTER PI}", open("sub/data.txt").read())
        for name in ("sub/out.txt", "12:00.log", "nul", r"..\\up"):
            open(name, "w").write("out")
        raise SystemExit(3)
    """,
        }
    )
    run = wine.remote_run("job.py", home=pool.enrol("ada")).finish(3)
    assert run.out == "\N{GREEK SMALL LETTER PI} in\n"
    assert set(programs.files_in(pool.project)) == {
        "job.py",
        "sub/data.txt",
        "sub/out.txt",
        "12%3A00.log",
        "%6Eul",
        "..%5Cup",
    }


def test_a_job_brings_its_packages_and_keeps_to_its_own_system_if_it_can(lab, wine):
    (index := Index(lab)).wheel("alpha", "1.0")
    lab.admin.env["UV_DEFAULT_INDEX"] = index.url
    script = "import alpha, harvester, sys; harvester.state(); print(alpha.VERSION, sys.platform)"
    lab.write({"requirements.txt": "alpha", "job.py": script})
    wine.agent("windows", "--package-index", index.url)
    assert lab.admin.remote_run("job.py").finish().out == "1.0 win32\r\n"

    lab.server("linux", "--package-index", index.url).do("pause")
    lab.await_refusal(lab.admin.submit("job.py"), "windows", "the job is from linux")


def test_install_takes_the_explicit_setting_and_the_installed_task_lends(lab, wine):
    token = str(enrolment.invite(lab.admin.folder.membership(), Role.AGENT, "desk", 600))
    assert "--isolation none" in wine.harvester("install", token).refusal()
    assert (
        "<BootTrigger/>" in wine.harvester("install", token, "--isolation", "none", "--dry-run").finish().out
    )

    flags = ("--isolation", "none", "--idle-after", "1s", "--max-load", "1000")
    install = wine.harvester("install", "--user", token, *flags)
    until(
        lambda: "/run /tn 'Harvester tray" in install.err or install.process.poll() is not None, timeout_s=200
    )
    for word in ("agent", "tray"):  # Wine keeps tasks, but does not run them.
        (task,) = wine.prefix.glob(f"drive_c/users/*/AppData/Local/harvester-installed/program/{word}.xml")
        command, arguments = (part.text for part in ElementTree.parse(task).find(".//{*}Exec"))
        wine.start(command, *arguments.split())
    until(lambda: "is installed" in install.err)
    assert "is installed;" in install.err, (task.parents[1] / "agent/agent.log").read_text()
    until(lambda: wine.harvester("doctor").code == 0)
    lab.await_machine("desk", "available")
    assert lab.admin.remote_run("cmd", "/c", "echo", "hello").finish().out == "hello\r\n"
    assert "nothing was changed" in wine.harvester("install", "--user", token, *flags).finish().err
    assert "end the processes" in wine.harvester("install", "--user", "--cpus", "1", "--dry-run").finish().out

    wine.harvester("uninstall").finish()
    assert not list(wine.prefix.glob("drive_c/users/*/AppData/Local/harvester*"))


def test_a_click_in_the_trays_menu_pauses_the_agent(lab, wine):
    desk = wine.agent("desk", "--dedicated")
    wine.harvester("tray", home=desk)

    def choose_the_first_pause():
        clicks = "mousemove 12 38 click 3 sleep 1 mousemove 70 88 sleep 0.2 click 1 sleep 0.5"
        lab.start("xdotool", "xdotool", *clicks.split(), env={"DISPLAY": wine.screen.name}).finish()
        return lab.machine("desk").state == "paused"

    until(choose_the_first_pause)
    assert "until 20" in wine.status(desk)["reason"]
