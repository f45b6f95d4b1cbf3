"""The README's commands, the Ansible example and the step from the last release, each as it is typed."""

import re

import pytest

from harness.installed_pool import QUICK, SHARE, await_output, start_job
from harness.systems import CHECKOUT
from harness.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

LAST_RELEASE = "5428530"


def make_kit(box, revision, kit):
    box.copy_in(revision, clone := f"/srv/clone-{revision}")
    box.do(f"cd {clone}; python3 -m venv {kit}; {kit}/bin/pip install .")


def test_the_readmes_commands_set_up_a_lab(box):
    readme = (CHECKOUT / "README.md").read_text()
    commands = re.search(r"To set up a lab.*?```sh\n(.*?)```", readme, re.DOTALL)[1]
    box.copy_in(None, "/home/ada/clone")
    box.do("chown -R ada /home/ada; echo 'ada ALL=NOPASSWD: ALL' > /etc/sudoers.d/ada")
    box.do("echo '127.0.0.1 desk' >> /etc/hosts")  # A lab has a name server.
    tokens = {}
    printed = ""
    for line in filter(None, commands.splitlines()):
        for placeholder, token in tokens.items():
            line = line.replace(placeholder, token)
        if "remote-run" in line:  # Otherwise the desktop would wait for minutes to be sure that it is idle.
            box.do(f"harvester install {QUICK}")
        user, folder = ("ada", "clone") if line.startswith("sudo") else ("bob", "project")
        printed = box.do(f"mkdir -p {folder}; cd {folder}; {line}", user)
        if role := re.search(r"invite --role (\w+)", line):
            tokens[f"{role[1].upper()}_TOKEN"] = printed.strip()
    assert printed == "hello\n"
    assert [each["machine"] for each in box.json("show last", "bob")["attempts"]] == ["desk"]


def test_the_playbook_installs_once_and_shows_its_token_nowhere(box):
    make_kit(box, None, "/mnt/kit")
    box.do("python3 -m venv ansible; ansible/bin/pip install --no-compile ansible-core")
    box.do("systemd-run --uid=root /mnt/kit/bin/harvester coordinator --listen 127.0.0.1:7461")
    until(lambda: box.start("/mnt/kit/bin/harvester members").code == 0, "the coordinator")
    token = box.do("/mnt/kit/bin/harvester invite --role agent").strip()
    box.do("printf '[desktops]\\nlocalhost ansible_connection=local\\n' > inventory")
    box.do('echo "harvester_release_key: $(/mnt/kit/bin/harvester upgrade key)" > key.yml')
    box.do("echo 'harvester_shared_desktop: true' >> key.yml")
    box.do(f"echo 'harvester_token: {token}' > secrets.yml; echo 'harvester_token: hv1_x' > wrong.yml")
    play = (
        "export LC_ALL=C.UTF-8; "
        "ansible/bin/ansible-playbook -vvv -i inventory /srv/clone-None/examples/desktops.yml -e @key.yml -e"
    )
    assert "mistyped or cut short" in box.start(f"{play} @wrong.yml").finish(2).out

    first = box.start(f"{play} @secrets.yml")
    seen = set()

    def has_ended():
        seen.update(box.do("cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n'").splitlines())
        return first.process.poll() is not None

    until(has_ended, "the playbook", 400)
    assert {"--allow-upgrades", "--shared-desktop"} <= seen and not any(token in word for word in seen)
    assert "changed=1" in first.finish().out
    assert token not in first.out + first.err + box.do("journalctl --no-pager")
    assert [each["name"] for each in box.json("machines")] == ["desk"]
    assert box.do("systemctl is-active harvester-upgrade.path") == "active\n"
    assert "changed=0" in box.do(f"{play} @secrets.yml")


def test_a_pool_of_the_last_release_is_upgraded_with_its_job(box):
    make_kit(box, LAST_RELEASE, "/mnt/old")
    make_kit(box, None, "/mnt/kit")
    box.do("/mnt/old/bin/harvester install --coordinator --listen 127.0.0.1:7461")
    box.do(f"/mnt/old/bin/harvester install $(harvester invite --role agent) {QUICK} {SHARE}")
    assert box.start("harvester upgrade --help").code == 2
    job = start_job(box)

    box.do("harvester backup copy; /mnt/kit/bin/harvester install --coordinator")
    assert "nothing was changed" in box.start("/mnt/kit/bin/harvester install").finish().err
    await_output(box, job, "start 1\nstart 2\n")
    box.do(f"harvester upgrade --help; harvester doctor; touch '/srv/a b%n/go'; cd job; harvester wait {job}")
    route = [(each["machine"], each["ended_by"]) for each in box.json(f"show {job}")["attempts"]]
    assert route == [("desk", "shutdown"), ("desk", "exit")]
