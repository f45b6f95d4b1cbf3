"""`audit`, `history` and `report`, as the admin and a user type them."""

import csv
import io
import re

import pytest

from harness.lab import BIN, WITH_OWN_MOUNTS
from harness.waiting import until
from harvester.protocol import messages

pytestmark = pytest.mark.full


def test_the_records_tell_who_ran_what_and_outlast_a_crash(pool):
    ada = pool.enrol("ada")
    pool.write({"job.sh": "#!/bin/sh\n#SBATCH --time=5\necho $1\n"})
    pool.write({"job.sub": "executable = /bin/echo\narguments = --token hunter2\nqueue\n"})
    script = "API_KEY=hunter2 sleep 600"
    job = ada.submit("--env", "PLAIN=hunter2", "sh", "-c", script)
    pool.await_job(job, "running")
    ada.do("exec", job, "--", "echo", "--token=hunter2")
    until(lambda: ada.json("report")["total"]["cpu_hours"] > 0, "the running job to count")
    ada.do("cancel", job)
    pool.await_job(job, "cancelled")
    ada.do("forget", job)
    ada.do("submit", "job.sh", "first", "--password", "hunter2")
    ada.do("submit", "job.sub")
    array = pool.admin.submit("--array", "1-30", "true")
    pool.await_job(array, "done")
    with (pool.admin.folder.path / "config.toml").open("a") as config:
        config.write('[coordinator]\nwake = ["room"]\n[groups.physics]\nusers = ["ada"]\n')
    pool.admin.do("reload")
    logs = pool.admin.daemon.err, pool.agents["a"].daemon.err
    pool.admin.daemon.stop(9)
    pool.restart_coordinator()

    entries = pool.admin.json("audit", "--since", "1h")
    assert {tuple(each) for each in entries} == {("at", "actor", "action", "subject", "detail")}
    deeds = [(each["actor"], each["action"], each["detail"]) for each in entries]
    for deed in (
        ("ada", "submit", "sh -c 'API_KEY=REDACTED sleep 600'"),
        ("ada", "exec", "echo --token=REDACTED"),
        ("ada", "attempt end", "attempt 1 on a: cancelled"),
        ("ada", "forget", ""),
        ("ada", "submit", "job.sh first --password REDACTED"),
        ("ada", "submit", "job.sub /bin/echo --token REDACTED"),
        ("admin", "reload", "changed groups, wake"),
    ):
        assert deed in deeds
    of_the_array = pool.admin.do("audit", "--job", array)
    ranges = re.findall(r"(?:tasks |of task |,)(\d+)(?:-(\d+))?", of_the_array)
    assert {n for first, last in ranges for n in range(int(first), int(last or first) + 1)} == set(
        range(1, 31)
    )
    assert array not in ada.do("audit") + ada.do("history")
    assert [each["state"] for each in ada.json("history")] == ["cancelled", "done", "done"]
    for text in (*logs, pool.admin.do("audit"), pool.admin.do("history", "--json")):
        assert "hunter2" not in text and job in text and "ada" in text

    rows = list(csv.DictReader(io.StringIO(pool.admin.do("report", "--since", "2020-01-01", "--csv"))))
    assert {row["name"] for row in rows if float(row["cpu_hours"])} == {
        "ada",
        "admin",
        "physics",
        "(none)",
        "a",
    }
    assert "the period is empty" in ada.harvester("report", "--since", "1h", "--until", "2h").refusal()
    assert "assumes 10 W" in ada.do("report")


def test_the_audit_record_has_a_retention_of_its_own(bare_lab):
    bare_lab.coordinator("--keep-audit-for", "1s")
    admin = bare_lab.admin
    job = admin.submit("true")
    admin.do("cancel", job)
    until(lambda: admin.json("audit") == admin.json("history") == [], "the records to expire")
    assert bare_lab.job(job).state == "cancelled"


def test_an_agent_that_can_read_rapl_reports_measured_energy(lab):
    """A folder of files stands in for the counters, in a mount namespace of the agent's own."""
    zone = lab.root / "class/powercap/intel-rapl:0"
    zone.mkdir(parents=True)
    for name, text in {"name": "package-0", "max_energy_range_uj": 10**18, "energy_uj": 0}.items():
        (zone / name).write_text(f"{text}\n")
    mount = 'mount --bind "$0" /sys/class && exec "$@"'
    lab.server("a", program=(*WITH_OWN_MOUNTS, "sh", "-c", mount, lab.root / "class", BIN / "harvester"))
    job = lab.admin.submit("sh", "-c", "while :; do :; done")
    lab.await_job(job, "running")
    spent_kwh = 0

    def is_measured():
        nonlocal spent_kwh
        spent_kwh += 1
        (zone / "next").write_text(f"{spent_kwh * 36 * 10**11}\n")
        (zone / "next").replace(zone / "energy_uj")
        return lab.admin.ask(messages.AskUsageReport(), messages.UsageReport).report.total.measured_kwh

    until(is_measured, "the job's energy to be reported")
    lab.admin.do("cancel", job)
    lab.await_job(job, "cancelled")
    total = lab.admin.json("report")["total"]
    assert total["energy_basis"] == "measured" and 0 < total["energy_kwh"] <= spent_kwh
