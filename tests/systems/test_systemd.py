"""Installing, in a container that boots systemd and logind."""

import shlex

import pytest

from harness.container import FROM_THE_STICK
from harness.installed_pool import QUICK, SHARE, await_output, start_job
from harness.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


def found_pool(box):
    box.do(f"{FROM_THE_STICK} install --coordinator --listen 127.0.0.1:7461")
    return box.do("harvester invite --role agent").strip()


def main_pids(box):
    return box.do("systemctl show --value -p MainPID harvester-agent harvester-coordinator").split()


def await_agent(box):
    until(lambda: box.start("harvester status").code == 0, "the agent to answer")


def await_reason(box, text):
    until(lambda: text in box.start("harvester status").finish().out, text)


def test_install_reboot_upgrade_clone_and_uninstall(box):
    before, accounts = box.files(), box.do("cat /etc/passwd /etc/group")
    assert "write /etc/systemd/system/harvester-coordinator.service" in box.do(
        f"{FROM_THE_STICK} install --coordinator --dry-run"
    )
    assert box.files() == before
    token = found_pool(box)
    box.do(f"{FROM_THE_STICK} install {token} {QUICK} {SHARE} --cache-folder /srv/deep/cache")
    box.do("systemd-analyze verify --recursive-errors=no /etc/systemd/system/harvester*.s*")
    assert box.do("harvester doctor", "ada").count("ok  ") == 7
    assert [(each["name"], each["isolation"]) for each in box.json("machines")] == [("desk", "bubblewrap")]
    job = start_job(box)

    box.do("harvester rules busy-programs blender")
    box.shut_down()
    box.boot()
    await_output(box, job, "start 1\nstart 2\n")

    (box.harvester / "harvester/version.py").write_text('__version__ = "99.0"')
    box.do(f"{FROM_THE_STICK} install")
    await_output(box, job, "start 1\nstart 2\nstart 3\n")
    assert [(each["name"], each["version"]) for each in box.json("machines")] == [("desk", "99.0")]
    assert box.json("rules")["busy_programs"] == ["blender"]

    box.do("echo 0123456789abcdef0123456789abcdef > /etc/machine-id")  # As on a cloned disk's first boot.
    box.shut_down()
    box.boot()
    box.do(f"touch '/srv/a b%n/go'; cd job; harvester wait {job}")
    assert box.do("cat /srv/a*/answer") == "True False"
    route = [(each["machine"], each["ended_by"]) for each in box.json(f"show {job}")["attempts"]]
    assert route == [("desk", "shutdown")] * 3 + [("desk-2", "exit")]
    assert box.json(f"show {job}")["checkpoint_method"] == "process"

    assert "coordinator runs on" in box.start("harvester uninstall").finish().err
    assert (
        box.json(f"show {job}")["state"] == "done"
        and "whole pool" in box.start("harvester uninstall").refusal()
    )
    box.do("rm -r job /srv/a*/*; harvester uninstall --coordinator")
    assert box.files() ^ before <= {f"/etc/{name}-" for name in ("passwd", "shadow", "group", "gshadow")}
    assert box.do("cat /etc/passwd /etc/group") == accounts
    assert "harvester" not in box.do(
        "systemctl list-units --all -t service,slice; ls /run; cat /proc/[0-9]*/comm"
    )


def test_logins_come_and_go(box):
    box.do(f"{FROM_THE_STICK} install {found_pool(box)} {QUICK} --save-after 1h {SHARE}")
    job = start_job(box)
    until(lambda: "guests are running" in box.do("systemd-inhibit --list"))
    assert "guests must be saved delay" in " ".join(box.do("systemd-inhibit --list").split())
    box.log_in("nobody", "sleep 1000", role="greeter")
    until(lambda: "greeter" in box.do("loginctl"))
    assert box.json("status")["state"] == "available"
    box.do("loginctl terminate-user nobody")

    box.log_in("bob", "sleep 1000")
    await_reason(box, "bob is at a desktop (wayland), and no watcher runs there")
    until(lambda: "guests are running" not in box.do("systemd-inhibit --list"))
    assert box.json("status")["guests"][0]["state"] == "suspended"
    assert "cure: log out and in again" in box.start("harvester doctor").finish(1).out
    assert "bob" not in box.do("harvester machines") + box.do("harvester status", "ada")
    assert "screen" in box.start("harvester pause", "ada").refusal()

    box.log_in("ada", "sway")  # Its settings start the watcher and the tray.
    until(lambda: "ada" in box.do("loginctl"))
    sessions = {
        line.split()[2]: line.split()[0] for line in box.do("loginctl --no-legend | grep seat0").splitlines()
    }
    box.do(f"loginctl activate {sessions['ada']}")
    await_reason(box, "desk: available")
    type_a_key = "XDG_RUNTIME_DIR=/run/user/$(id -u) WAYLAND_DISPLAY=wayland-1 wtype a; harvester status"
    until(lambda: "keyboard or mouse" in box.do(type_a_key, "ada"))
    film = box.start("exec systemd-inhibit --what=idle cat")
    await_reason(box, "keeps the screen on")
    film.process.stdin.close()

    box.do("harvester pause; harvester rules cpus 1", "ada")
    for request in ("resume", "pause 1s", "clear", "rules cpus 2"):
        assert "screen" in box.start(f"harvester {request}", "bob").refusal()
    box.do("harvester resume", "ada")
    await_reason(box, "desk: available")
    box.do(f"loginctl activate {sessions['bob']}")
    await_reason(box, "bob is at a desktop")
    box.do("loginctl terminate-user bob; touch '/srv/a b%n/go'")
    assert box.do(f"cd job; harvester wait {job}; harvester logs {job}") == "start 1\n"

    box.do("harvester uninstall --coordinator")
    until(lambda: "harvester" not in box.do("cat /proc/[0-9]*/comm || true"), "the watcher and tray to go")


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_pause_ends_with_its_login_only_at_a_shared_desktop(box, is_shared):
    box.do(f"{FROM_THE_STICK} install {found_pool(box)} {QUICK} {'--shared-desktop' if is_shared else ''}")
    box.log_in("ada", "sleep 1000")
    until(lambda: box.start("harvester pause", "ada").code == 0, "ada's login to have the screen")
    box.do("harvester rules memory 100M", "ada")
    box.do("systemctl restart harvester-agent")
    await_agent(box)
    await_reason(box, "paused here until resumed")

    box.do("loginctl terminate-user ada")
    until(lambda: "ada" not in box.do("loginctl"), "ada's login to end")
    if not is_shared:
        box.shut_down()
        box.boot()
        await_agent(box)
    await_reason(box, "desk: available" if is_shared else "paused here until resumed")
    assert (box.json("rules")["memory_bytes"] == 100 << 20) is not is_shared


def test_a_user_installs_without_root_and_a_backup_is_restored(box):
    token = found_pool(box)
    box.log_in("ada", "sleep 1000", kind="tty", seat=False)
    as_ada = "export XDG_RUNTIME_DIR=/run/user/$(id -u) PATH=~/.local/bin:$PATH; "
    until(lambda: box.start(as_ada + "systemctl --user is-active default.target", "ada").code == 0)
    before = box.do("find .", "ada")
    assert "takes root" in box.start(f"harvester install {token}", "ada").refusal()
    box.do(as_ada + f"harvester install --user {token} {QUICK} --name own {SHARE}", "ada")
    # Its low weight counts against the user's desktop only if it lies in none of the user's slices.
    group = box.do(as_ada + "systemctl --user show --value -p ControlGroup harvester-agent", "ada")
    assert group.endswith(".service/harvester-agent.service\n")
    job = start_job(box)

    box.do("harvester backup copy; harvester uninstall --coordinator")
    box.do(f"{FROM_THE_STICK} install --from copy; touch '/srv/a b%n/go'")
    assert box.do(f"cd job; harvester wait {job}; harvester logs {job}") == "start 1\n"

    box.do(as_ada + "harvester uninstall", "ada")
    assert box.do("find .", "ada") == before


def test_the_service_backs_itself_up_and_can_write_to_the_folders_that_it_is_given(box):
    def await_backup(folder):
        until(lambda: box.start(f"ls {folder}/site-*/2*/member.json").code == 0, f"a backup in {folder}")

    box.do(f"{FROM_THE_STICK} install --coordinator --listen 127.0.0.1:7461 --backup-every 2s")
    await_backup("~harvester-pool/backups")

    box.do("systemctl stop harvester-coordinator; harvester move-storage --data /srv/files")
    box.do("harvester install --backup-folder '/home/pool backups'")
    await_backup("'/home/pool backups'")
    box.do("mkdir job; cd job; echo input > file; remote-run -d cat file")
    assert box.do("ls /srv/files/chunks/*")
    assert "nothing was changed" in box.start("harvester install").finish().err

    box.do("harvester uninstall --coordinator")
    assert "harvester" not in box.do("ls /etc/systemd/system")


def test_isolation_by_account_makes_the_guests_account(box):
    box.do(f"{FROM_THE_STICK} install {found_pool(box)} {QUICK} --isolation account")
    assert box.do("mkdir job; cd job; remote-run id -un") == "harvester-guest\n"
    box.do("harvester uninstall --coordinator")
    assert "harvester" not in box.do("cat /etc/passwd /etc/group")


def test_installing_again_restarts_only_what_has_changed(box):
    install = f"{FROM_THE_STICK} install {found_pool(box)} {QUICK} --name desk"
    coordinator = box.do("systemctl show --value -p MainPID harvester-coordinator").strip()
    box.do(install)
    agent, _ = main_pids(box)
    box.do("touch /tmp/mark")
    for again in (install, "harvester install", f"{FROM_THE_STICK} install --coordinator"):
        assert "nothing was changed" in box.start(again).finish().err
    assert box.do("find /etc /opt /usr/local -newer /tmp/mark") == ""
    box.do("rm /etc/xdg/autostart/harvester-tray.desktop")
    box.do("harvester install $(harvester invite --role agent); ls /etc/xdg/autostart/harvester-tray.desktop")
    assert box.do("find /var/lib/harvester-agent -user root") == ""
    assert main_pids(box) == [agent, coordinator]

    box.do("harvester install --keep-awake")
    assert main_pids(box)[0] != agent and main_pids(box)[1] == coordinator
    agent, _ = main_pids(box)
    box.do("""echo 'quota = "1G"' >> /var/lib/harvester-coordinator/config.toml; harvester install""")
    assert main_pids(box)[0] == agent and main_pids(box)[1] != coordinator
    box.do("systemctl stop harvester-agent; harvester install; systemctl is-active harvester-agent")


def test_the_apparmor_profile_is_sound_and_only_the_agent_can_enter_it(box):
    """No AppArmor runs here, so the profile is compiled and never loaded."""
    box.do(f"{FROM_THE_STICK} install {found_pool(box)} {QUICK}")
    parse = "/sbin/apparmor_parser --skip-kernel-load --skip-cache"
    profile = "/etc/apparmor.d/harvester-agent"
    assert box.do(f"{parse} {profile}; {parse} --names {profile}") == "harvester-agent\n"
    assert box.start(f"sed s/userns/usrns/ {profile} | {parse}").code != 0

    launcher = box.do(f"grep ^profile {profile}").split()[2]
    assert f"path={launcher} " in box.do("systemctl show -p ExecStartEx harvester-agent")
    assert box.do(f"{launcher} id -un", "harvester") == "harvester\n"
    assert "Permission denied" in box.start(f"{launcher} id -un", "ada").finish(126).err
    assert box.json("machines")[0]["isolation"] == "bubblewrap"


def test_with_bubblewrap_blocked_guests_get_an_account_until_it_works(box):
    box.do("mv /usr/bin/bwrap /root; cp /bin/false /usr/bin/bwrap")
    install = box.start(f"{FROM_THE_STICK} install {found_pool(box)} {QUICK} --cache-folder /srv/cache")
    assert "bubblewrap is missing or blocked" in install.finish().err
    assert box.do("mkdir job; cd job; remote-run id -un") == "harvester-guest\n"
    assert box.json("machines")[0]["isolation"] == "account"
    assert "nothing was changed" in box.start("harvester install").finish().err

    box.do("mv /root/bwrap /usr/bin; harvester install; cd job; remote-run true")
    assert box.json("machines")[0]["isolation"] == "bubblewrap"
    assert box.do("stat -c %U /srv/cache") == "harvester\n"


def test_the_service_makes_the_gpu_devices_as_root(box):
    """Two scripts stand in for NVIDIA's programs."""
    helper = shlex.quote('#!/bin/sh\necho "$@" > /dev/nvidia-uvm')
    box.do(f"cd /usr/bin; cp true nvidia-smi; echo {helper} > nvidia-modprobe; chmod +x nvidia-modprobe")
    box.do(f"{FROM_THE_STICK} install {found_pool(box)} {QUICK}")
    assert box.do("cat /dev/nvidia-uvm") == "-u -c 0\n"


def test_a_technicians_slips_cost_nothing(box):
    box.do(f"{FROM_THE_STICK} install {(token := found_pool(box))} {QUICK}")
    box.do(f"harvester join {token}; harvester backup copy; harvester invite --role user")
    assert "useradd" in box.start("harvester install --isolation account --guest-account 'A B'").finish(1).err
    assert "put back" in box.start("harvester install --listen 192.0.2.1:7461 --grace 1s").finish(1).err
    assert "grace" not in box.do("cat /var/lib/harvester-agent/config.toml")
    box.do("mkdir job; cd job; remote-run true")

    box.do("systemctl disable --now harvester-agent; harvester revoke desk")
    assert "stays off" in box.start(f"{FROM_THE_STICK} install").finish().err
    assert "desk was revoked" in box.start("harvester doctor").finish(1).out
