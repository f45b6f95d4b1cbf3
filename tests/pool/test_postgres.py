"""A real pool whose coordinator keeps its records in PostgreSQL, or backs itself up."""

import shutil
import signal

import pytest

from harness import webhook
from harness.waiting import until
from harvester_checkpoint.store import disk

pytestmark = pytest.mark.full


def restore(lab, backup):
    lab.admin.daemon.stop(signal.SIGKILL)
    copy = shutil.copytree(backup, lab.root / "restored")
    disk.remove(lab.admin.folder.path)
    copy.rename(lab.admin.folder.path)
    lab.coordinator()


def test_a_pool_in_postgres_outlives_a_restart_of_the_server_and_is_restored(bare_lab, postgres):
    lab = bare_lab
    lab.coordinator("--database", postgres.new_database(), "--data", lab.root / "data")
    lab.server("a")
    lab.await_job(before := lab.admin.submit("--array", "1-2", "sh", "-c", "echo before"), "done")

    postgres.stop()
    try:
        attached = lab.admin.remote_run("sh", "-c", "echo during")
        until(lambda: "lost the database" in lab.admin.daemon.err, "the coordinator to notice")
    finally:
        postgres.start()
    assert attached.finish().out == "during\n"
    assert len(lab.admin.json("jobs")) == 2

    lab.admin.do("backup", lab.root / "copy")
    restore(lab, lab.root / "copy")
    assert lab.admin.do("logs", before) == "before\n" * 2
    assert not any(postgres.password in log.read_text() for log in (lab.root / "logs").iterdir())


def test_scheduled_backups_are_rotated_tell_of_failures_and_restore(bare_lab):
    lab = bare_lab
    (folder := lab.root / "backups").write_text("in the way")
    web = lab.cleanup.enter_context(webhook.serve())
    alerts = ("--lost-after", "8s", "--alert", f"http://{web.address}/hook")
    lab.coordinator("--backup-every", "1s", "--backup-keep", "2", "--backup-folder", folder, *alerts)
    daemon = lab.admin.daemon
    lab.write({"input": "kept\n"})
    job = lab.admin.submit("cat", "input")
    until(lambda: "the backup has failed" in str(web.posts), "an alert")
    assert "the scheduled backup failed" in daemon.err
    folder.unlink()
    until(lambda: daemon.err.count("made the backup") >= 3, "three backups")
    assert daemon.stop() == 0

    made = [line.rpartition(" ")[2] for line in daemon.err.splitlines() if "made the backup" in line]
    kept = sorted(map(str, folder.glob("site-*/2*")))
    assert made[0] not in kept and made[-1] in kept
    restore(lab, made[-1])
    lab.server("a")
    lab.await_job(job, "done")
    assert lab.admin.do("logs", job) == "kept\n"
