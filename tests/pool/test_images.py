"""Jobs in container images, in a real pool."""

import contextlib
import sqlite3
import subprocess
from pathlib import Path

import pytest

from harness import images
from harness.images import Image, Registry, file, hard_link, link, tar
from harness.lab import BIN
from harness.namespaces import as_a_real_ordinary_account
from harness.systems import DEBIAN, SYSTEMS, harvester_in_debian

SHELL_JOB = """
began_on=$HARVESTER_MACHINE
exec 3< /etc/os-release
echo waiting
while read -r machine < "$HARVESTER_MACHINE_FILE"; [ "$machine" = first ]; do sleep 0.05; done
read -r system <&3
echo "from $began_on to $machine in $system"
"""
PYTHON_JOB = """
import os, sys, time
from pathlib import Path

began_on = os.environ["HARVESTER_MACHINE"]
log = open("log", "w")
inode = os.stat("log").st_ino
print("waiting")
while Path(os.environ["HARVESTER_MACHINE_FILE"]).read_text() == "first":
    time.sleep(0.05)
import decimal, sqlite3  # These load more of the image's libraries.
print(began_on, sys.version_info[:2], os.confstr("CS_GNU_LIBC_VERSION"), inode == os.stat("log").st_ino)
"""
C_JOB = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void *await_move(void *machine) {
    struct timespec now;
    do {
        FILE *file = fopen(getenv("HARVESTER_MACHINE_FILE"), "r");
        if (!fgets(machine, 64, file) || clock_gettime(CLOCK_MONOTONIC, &now)) exit(1);
        fclose(file);
        usleep(20000);
    } while (!strcmp(machine, "first"));
    return NULL;
}

int main(void) {
    char machine[64];
    pthread_t thread;
    pthread_create(&thread, NULL, await_move, machine);
    puts("waiting");
    fflush(stdout);
    pthread_join(thread, NULL);
    printf("from %s to %s\n", getenv("HARVESTER_MACHINE"), machine);
}
"""
RELEASE = tar(file("etc/os-release", "the image\n"))


def shell_image(*more_layers, **options):
    return Image(images.programs("sh", "sleep", "cat", "ls"), RELEASE, *more_layers, **options)


def busybox():
    program = SYSTEMS / "virtual-machine/bin/busybox"  # This one is linked statically.
    names = ("sh", "sleep", "cat", "ls", "id", "touch", "grep", "env", "hostname")
    return tar(
        file("bin/busybox", program.read_bytes()),
        *(hard_link(f"bin/{name}", "bin/busybox") for name in names),
    )


def musl_layer(lab, linking):
    (lab.root / "job.c").write_text(C_JOB)
    subprocess.run(["musl-gcc", linking, "-o", "job", "job.c"], cwd=lab.root, check=True)
    loader = "lib/ld-musl-x86_64.so.1"
    return tar(file("job", (lab.root / "job").read_bytes()), file(loader, Path("/", loader).read_bytes()))


def save(lab, image):
    (path := lab.root / "image.tar").write_bytes(image.oci_archive())
    return path


def move(lab, *arguments, second=(BIN / "harvester",)):
    """Moves a job from the agent `first`, which must be running, to a new one. Returns its last line."""
    job = lab.admin.submit(*arguments)
    lab.await_output(job, "waiting")
    lab.server("second", program=second)
    lab.agents["first"].do("pause")
    lab.admin.do("wait", job)
    logs = lab.admin.harvester("logs", job).finish()
    assert not logs.err
    assert [machine for machine, _ in lab.route(job)] == ["first", "second"]
    assert lab.admin.json("show", job)["checkpoint_method"] == "process"
    return logs.out.splitlines()[-1]


def test_a_job_runs_in_an_image_from_an_archive_in_its_folder(lab):
    tool = tar(
        file("opt/tool/bin/greet", "#!/bin/sh\necho $GREETING from $(cat /etc/os-release) > out\nls\n")
    )
    image = shell_image(tool, Env=["PATH=/opt/tool/bin:/bin", "GREETING=hello"])
    lab.write({"tool.tar": image.docker_archive(), "data": ""})
    lab.server("first")
    run = lab.admin.remote_run("--image", "tool.tar", "greet").finish()
    assert run.out.split() == ["data", "out"]
    assert lab.read("out") == "hello from the image\n"
    assert (lab.project / "tool.tar").exists()


@pytest.mark.full
def test_an_image_from_a_registry_is_pinned_and_moves_from_debian_12_to_debian_13(lab):
    registry = Registry(lab)
    reference = registry.push("lab/tool:1", shell_image().oci_archive(), "--format", "v2s2")
    missing = lab.admin.remote_run("--image", f"{reference}.1", "true")
    assert missing.code != 0 and "manifest unknown" in missing.err and not lab.admin.json("jobs")
    lab.write({"job.sh": SHELL_JOB})
    lab.server("first")
    job = lab.admin.submit("--image", reference, "sh", "job.sh")
    lab.await_output(job, "waiting")
    registry.push("lab/tool:1", Image(tar(file("other"))).oci_archive())
    registry.daemon.stop()
    lab.server("second", program=harvester_in_debian(lab))
    lab.agents["first"].do("pause")
    lab.await_job(job, "done")
    assert lab.admin.do("logs", job) == "waiting\nfrom first to second in the image\n"


@pytest.mark.full
def test_python_with_a_newer_c_library_moves_from_debian_13_to_debian_12(lab):
    parts = (
        "bin",
        "lib",
        "lib64",
        "usr/bin/python3",
        "usr/bin/python3.13",
        "usr/lib64",
        "usr/lib/python3.13",
    )
    names = ("ld-linux*", "libc.so*", "libm.so*", "libz.so*", "libexpat.so*", "libsqlite3.so*")
    libraries = [
        each.relative_to(DEBIAN) for name in names for each in DEBIAN.glob(f"usr/lib/x86_64*/{name}")
    ]
    image = Image(images.layer_of(DEBIAN, *parts, *libraries))
    lab.write({"job.py": PYTHON_JOB})
    lab.server("first", program=harvester_in_debian(lab))
    assert move(lab, "--image", save(lab, image), "job.py") == "first (3, 13) glibc 2.41 True"


@pytest.mark.full
def test_an_old_python_on_an_old_c_library_moves_and_says_what_a_notebook_lacks(lab):
    old = SYSTEMS / "old-system"
    system = old / "x86_64-conda-linux-gnu/sysroot"
    libraries = images.layer_of(system, *(each.relative_to(system) for each in system.glob("lib64/*.so*")))
    parts = (f"old-system/{part}" for part in ("bin/python3", "bin/python3.7", "lib"))
    python = images.layer_of(SYSTEMS, *parts, without=("*.a", "*.pyc", "test", "site-packages", "lib*san.*"))
    lab.write({"job.py": PYTHON_JOB})
    lab.server("first")
    image = save(lab, Image(libraries, python, compress=bytes, Env=["PATH=/old-system/bin"]))
    last_line = move(lab, "--image", image, "job.py", second=harvester_in_debian(lab))
    assert last_line == "first (3, 7) glibc 2.17 True"

    lab.write({"empty.ipynb": '{"cells": []}'})
    assert (
        "takes nbclient and ipykernel" in lab.admin.remote_run("--image", image, "empty.ipynb").finish(1).err
    )


@pytest.mark.full
@pytest.mark.parametrize("linking", ["-static", "-pie"])
def test_a_program_for_musl_moves_in_an_image_that_has_no_shell(lab, linking):
    lab.server("first")
    assert move(lab, "--image", save(lab, Image(musl_layer(lab, linking))), "/job") == "from first to second"


@pytest.mark.full
def test_a_program_for_musl_that_has_a_database_open_is_refused_and_runs_on(lab):
    with contextlib.closing(sqlite3.connect(lab.project / "results.db")) as database:
        database.execute("create table results (value)")
    lab.server("first")
    image = save(lab, Image(busybox(), musl_layer(lab, "-pie")))
    job = lab.admin.submit("--image", image, "sh", "-c", "exec /job 3<> results.db")
    lab.await_output(job, "waiting")
    lab.server("second")
    refused = lab.admin.harvester("migrate", job, "--to", "second", "--wait")
    assert refused.code != 0 and "has the SQLite database results.db open" in refused.err
    assert lab.job(job).state == "running" and len(lab.route(job)) == 1


@pytest.mark.full
def test_a_static_busybox_moves_under_an_agent_that_is_not_root(lab):
    lab.write({"job.sh": SHELL_JOB})
    agent = lab.enrol("first", "agent")
    program = (*as_a_real_ordinary_account(lab, agent), BIN / "harvester")
    lab.run_agent(agent, "--dedicated", "--save-after", "0", program=program)
    image = save(lab, Image(busybox(), RELEASE))
    assert move(lab, "--image", image, "sh", "job.sh") == "from first to second in the image"


@pytest.mark.full
@pytest.mark.parametrize("saving", ["auto", "off"])
def test_the_image_is_a_read_only_root_with_the_usual_folders_and_nothing_of_the_machine(lab, saving):
    shared = lab.shared_folder()
    lab.server("first", "--share", f"{shared}:rw", "--allow-network")
    image = save(lab, Image(busybox(), Env=["HOME=/root", "LD_LIBRARY_PATH=/nowhere", "A=image", "B=image"]))
    script = f"""
        for place in / /etc /bin /harvester /dev; do touch $place/new 2> /dev/null && echo wrote $place; done
        ls -d /usr /proc/1/root/usr /../usr 2> /dev/null
        touch ~/new /tmp/new /dev/shm/new {shared}/new new
        pwd; echo $A $B $LD_LIBRARY_PATH ${{LANG-none}}; id -un; grep CapPrm /proc/self/status
        grep -c nameserver /etc/resolv.conf; grep -q localhost /etc/hosts
    """
    flags = ("--image", image, "--checkpoint", saving, "--network", "--env", "B=user")
    run = lab.admin.remote_run(*flags, "sh", "-c", script, env={"LANG": "C.UTF-8"}).finish()
    expected = [str(lab.project), "image user /nowhere none", "nobody", f"CapPrm:\t{16 * '0'}", "1"]
    assert run.out.splitlines() == expected
    assert (shared / "new").exists() and (lab.project / "new").exists()
    missing = lab.admin.remote_run(*flags, "python", "-V").finish(127)
    assert "python: not found in the image" in missing.err


@pytest.mark.full
def test_an_agent_that_cannot_save_processes_runs_images(lab):
    lab.server("first", program=("unshare", "--user", "--map-root-user", BIN / "harvester"))
    assert "does not let processes be saved" in lab.agents["first"].daemon.err
    run = lab.admin.remote_run("--image", save(lab, shell_image()), "cat", "/etc/os-release").finish()
    assert run.out == "the image\n"


@pytest.mark.full
def test_an_array_needs_neither_python_nor_a_shell_in_its_image(lab):
    lab.server("first")
    image = save(lab, Image(images.programs("cp"), RELEASE))
    lab.admin.remote_run("--image", image, "--array", "1-20", "cp", "/etc/os-release", "copy-{}").finish()
    assert [lab.read(f"copy-{number}") for number in range(1, 21)] == 20 * ["the image\n"]
    missing = lab.admin.remote_run("--image", image, "--array", "1-5", "nothing")
    assert missing.code != 0 and "nothing" in missing.err


@pytest.mark.full
def test_each_job_of_a_chain_has_its_own_image_and_each_image_is_unpacked_once(lab):
    lab.server("first")
    image = shell_image()
    lab.write({"image.tar": image.oci_archive()})
    note = ("sh", "-c", "{ cat /etc/os-release; ls -i /bin/sh; } >> notes")
    first = lab.admin.submit("--image", "image.tar", *note)
    assert f"in the image {image.descriptor['digest']}" in lab.admin.do("show", first)
    other = save(lab, shell_image(tar(file("etc/os-release", "another\n"))))
    second = lab.admin.submit("--after", first, "--image", other, *note)
    lab.admin.remote_run("--after", second, "--image", "image.tar", *note).finish()
    notes = lab.read("notes").splitlines()
    assert notes[::2] == ["the image", "another", "the image"]
    assert notes[1] == notes[5] != notes[3]


@pytest.mark.full
def test_links_at_mount_points_redirect_no_mount_and_reveal_nothing(lab):
    (outside := lab.root / "outside").mkdir(mode=0o777)
    (outside / "secret").write_text("secret:x:1:\n")
    targets = (outside, f"/oldroot{outside}", f"../../../../../..{outside}")
    shared = Path("/var/tmp", f"harvester-share-{lab.root.name}")
    shared.mkdir()
    lab.cleanup.callback(shared.rmdir)
    lab.write({"data": "mine\n"})
    lab.server("first", "--share", shared)
    for target in targets:
        folders = (link(name, target) for name in ("harvester", "proc", "dev", "sys", "tmp", "var", "home"))
        files = (
            link(f"etc/{name}", f"{target}/secret") for name in ("passwd", "group", "hosts", "resolv.conf")
        )
        image = save(lab, Image(busybox(), tar(*folders, *files, link("peek", target))))
        script = f"cat data; cat /etc/* /peek/* /home/* /var/* | grep secret; ls -d /proc/self {shared}"
        run = lab.admin.remote_run("--image", image, "sh", "-c", script).finish()
        assert run.out == f"mine\n/proc/self\n{shared}\n"
    assert [each.name for each in outside.iterdir()] == ["secret"]


@pytest.mark.full
def test_an_image_that_cannot_be_unpacked_fails_its_job_once(lab):
    lab.server("first", "--max-disk", "20M")
    lab.server("second", "--max-disk", "20M")
    reasons = {
        "leads out of the image": tar(file("../../outside")),
        "the machine's max-disk": tar(file("zeros", bytes(30 << 20))),
    }
    for reason, layer in reasons.items():
        run = lab.admin.remote_run("--image", save(lab, shell_image(layer)), "ls")
        assert run.code != 0 and reason in run.err
        assert sum(agent.daemon.err.count(reason) for agent in lab.agents.values()) == 1


@pytest.mark.full
def test_why_names_the_machines_that_cannot_run_an_image(lab):
    lab.server("bare", "--isolation", "none")
    job = lab.admin.submit("--image", save(lab, shell_image()), "ls")
    lab.await_refusal(job, "bare", "needs bubblewrap")
    job = lab.admin.submit("--image", save(lab, shell_image(architecture="arm64")), "ls")
    lab.await_refusal(job, "bare", "the job's image is for linux-aarch64, and this is linux-x86_64")
