"""Signed releases, in a container that boots systemd."""

import json

import pytest

from harness.container import FROM_THE_STICK
from harness.installed_pool import QUICK, SHARE, await_output, start_job
from harness.waiting import DEADLINE_S, until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

UPGRADE_S = 4 * DEADLINE_S
HOME = "/var/lib/harvester-agent"
POOL_UNIT = f"""
[Service]
User=root
ExecStart=sh -c '{FROM_THE_STICK} coordinator --listen 127.0.0.1:7461'
[Install]
WantedBy=multi-user.target
"""
CONVERTS_ITS_KEYS_AND_CRASHES = """
def convert_and_crash(daemon):
    daemon._folder.membership_file.write_text('{"format": 99}')
    raise SystemExit("this agent is broken")

Daemon.run = convert_and_crash
"""


@pytest.fixture
def install(box):
    """Returns a desktop's arguments. The coordinator runs from the stick, as if on another machine."""
    # At its usual priority, the updater would wait for every other test that this machine is running.
    for folder in ("/etc/systemd/system/service.d", "/etc/systemd/user/service.d"):
        box.do(
            f"mkdir -p {folder}; printf '[Service]\\nNice=0\\nIOSchedulingClass=\\n' > {folder}/priority.conf"
        )
    box.do(f'echo "{POOL_UNIT}" > /etc/systemd/system/pool.service; systemctl enable --now pool')
    until(lambda: box.start(f"{FROM_THE_STICK} members").code == 0, "the coordinator")
    token = box.do(f"{FROM_THE_STICK} invite --role agent").strip()
    key = box.do(f"{FROM_THE_STICK} upgrade key").strip()
    return f"install {token} {QUICK} {SHARE} --allow-upgrades {key}"


def release(box, version, flags="--trial 3s"):
    (box.harvester / "harvester/version.py").write_text(f'__version__ = "{version}"')
    box.do(f"{FROM_THE_STICK} upgrade start {flags}")


def await_states(box, *states):
    watch = box.start(f"{FROM_THE_STICK} upgrade status --watch --json")
    code = watch.process.wait(UPGRADE_S)
    rollout = json.loads(watch.out)
    assert tuple(each["state"] for each in rollout["machines"]) == states, rollout
    assert code == (1 if "failed" in states else 0)
    return rollout


def await_old_agent(box, version):
    until(lambda: '"connected": true' in box.do("harvester status --json || true"))
    until(lambda: box.do("ls /opt /opt/harvester.upgrade | grep -c 'new$\\|^work' || true") == "0\n")
    assert box.do("harvester --version").split()[-1] == version
    assert box.do("mkdir -p job; cd job; remote-run echo works") == "works\n"


def test_a_good_release_moves_the_job_and_upgrades_each_machine_in_turn(box, install):
    box.do(f"{FROM_THE_STICK} {install}")
    job = start_job(box)
    as_ada = "export XDG_RUNTIME_DIR=/run/user/$(id -u); "
    box.log_in("ada", "sleep 10000", kind="tty", seat=False)
    until(lambda: box.start(as_ada + "systemctl --user is-active default.target", "ada").code == 0)
    box.do(as_ada + f"harvester {install} --user --name own", "ada")
    assert "nothing was changed" in box.start(f"{FROM_THE_STICK} {install}").finish().err
    agents_unit = box.do("systemctl cat harvester-agent")

    box.do("harvester label desk first")
    release(box, "99.0", "--trial 3s --label first")
    await_states(box, "upgraded")
    await_output(box, job, "start 1\nstart 2\n")
    assert [each["version"] for each in box.json("machines")] == ["99.0", "0.1.0"]

    release(box, "99.0")
    assert await_states(box, "upgraded", "upgraded")["machines"][0]["detail"] == "it had these files already"
    box.do(f"touch '/srv/a b%n/go'; cd job; harvester wait {job}")
    assert [each["version"] for each in box.json("machines")] == ["99.0", "99.0"]
    route = [(each["machine"], each["ended_by"]) for each in box.json(f"show {job}")["attempts"]]
    assert route == [("desk", "drain"), ("own", "drain"), ("desk", "exit")]

    assert box.do("systemctl cat harvester-agent") == agents_unit
    assert box.do("find /opt -writable ! -type l", "harvester") == ""
    assert "nothing was changed" in box.start(f"{FROM_THE_STICK} install").finish().err
    box.do("harvester uninstall")
    assert box.do("find /opt /etc/systemd -name 'harvester*'") == ""


def test_a_bad_release_goes_back_and_so_does_one_that_a_power_cut_interrupts(box, install):
    box.do(f"{FROM_THE_STICK} {install}")
    daemon = box.harvester / "harvester_agent/daemon.py"
    sound = daemon.read_text()
    daemon.write_text(sound + CONVERTS_ITS_KEYS_AND_CRASHES)
    release(box, "99.0")
    stopped = await_states(box, "failed")["stopped"]
    assert (
        stopped.startswith("desk failed: the new agent did not start") and "this agent is broken" in stopped
    )
    assert "the machine went back" in box.start("harvester upgrade status").finish(1).err
    await_old_agent(box, "0.1.0")

    daemon.write_text(sound)
    release(box, "99.1", "--trial 1h")
    box.start("until [ -e /opt/harvester.upgrade/work/old ]; do sleep 1; done").process.wait(UPGRADE_S)
    until(lambda: box.json("machines")[0]["version"] == "99.1", "the trial")
    until(lambda: box.json("machines")[0]["reason"] == "its agent is being upgraded")
    assert "an upgrade is under way" in box.start("harvester install").refusal()
    box.cut_power()
    box.boot()
    until(lambda: box.start(f"{FROM_THE_STICK} members").code == 0, "the coordinator")
    assert "stopped during the trial" in await_states(box, "failed")["stopped"]
    await_old_agent(box, "0.1.0")


def test_a_release_that_is_tampered_with_or_signed_by_another_is_refused(box, install):
    box.do(f"{FROM_THE_STICK} {install}")
    agent = box.do("systemctl show -p MainPID harvester-agent")
    box.do("harvester upgrade key --key-file other")
    release(box, "99.0", "--key-file other")
    assert "not signed with a key" in await_states(box, "declined")["machines"][0]["detail"]

    box.do("systemctl stop harvester-upgrade.path")
    release(box, "99.0")
    box.start(f"until [ -e {HOME}/upgrade-request ]; do sleep 1; done").process.wait(UPGRADE_S)
    box.do(f"printf changed | dd of={HOME}/upgrade-archive bs=1 seek=5000000 conv=notrunc", "harvester")
    box.do("systemctl start harvester-upgrade.path")
    assert "not what the admin signed; nothing was changed" in await_states(box, "failed")["stopped"]
    await_old_agent(box, "0.1.0")
    assert box.do("systemctl show -p MainPID harvester-agent") == agent
