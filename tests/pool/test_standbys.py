"""A site with a standby, on real PostgreSQL. Each test checks the answers, and that the fault happened."""

import shutil
import signal
from contextlib import closing

import pytest

from harness.lab import Member
from harness.standbys import Coordinators, Trial
from harness.waiting import until
from harvester.config.database_url import DatabaseUrl
from harvester_coordinator.leadership.lease_table import IS_CURRENT_EPOCH, LeaseTable
from harvester_coordinator.storage.errors import CommitRefused
from harvester_coordinator.storage.postgres import PostgresDatabase
from harvester_coordinator.storage.postgres_connection import connect

pytestmark = pytest.mark.full


@pytest.fixture
def site(bare_lab, postgres):
    return Coordinators(bare_lab, postgres)


def test_the_standby_takes_over_from_a_killed_leader(bare_lab, site):
    epoch = site.epoch()
    with Trial(bare_lab).under_load():
        assert site.first.daemon.stop(signal.SIGKILL) == -signal.SIGKILL
    assert site.terms(site.second) == 1 and site.epoch() > epoch
    site.first.start_daemon()
    site.await_standby(site.first)


def test_a_paused_leader_wakes_after_the_takeover_and_becomes_a_standby(bare_lab, site):
    with Trial(bare_lab).under_load():
        site.first.daemon.send(signal.SIGSTOP)
        site.await_terms(site.second, 1)
        for agent in bare_lab.agents.values():
            found = f"connected to the coordinator at {site.addresses[1]}"
            until(lambda: found in agent.daemon.err, "an agent to leave the paused leader")  # noqa: B023
        epoch = site.epoch()
        site.first.daemon.send(signal.SIGCONT)
        site.await_standby(site.first)
    assert "no longer leading" in site.first.daemon.err
    assert (site.terms(site.first), site.epoch()) == (1, epoch)

    site.second.daemon.stop()
    site.await_terms(site.first, 2)
    assert site.second.remote_run("echo", "back").finish().out == "back\n"


def test_a_leader_that_is_cut_off_from_the_database_gives_way(bare_lab, site):
    with Trial(bare_lab).under_load():
        site.relay.cut()
        site.await_terms(site.second, 1)
        site.await_standby(site.first)
        site.relay.mend()
    assert "cannot renew the lease" in site.first.daemon.err and "has lapsed" in site.first.daemon.err
    assert (site.terms(site.first), site.terms(site.second)) == (1, 1)


@pytest.mark.parametrize("outlasts_the_lease", [False, True])
def test_the_site_goes_on_after_a_crash_of_the_database(bare_lab, site, postgres, outlasts_the_lease):
    started_at = postgres.ask("SELECT pg_postmaster_start_time()")
    with Trial(bare_lab).under_load():
        postgres.stop()
        try:
            until(lambda: "cannot renew the lease" in site.first.daemon.err, "the leader to notice")
            if outlasts_the_lease:
                site.await_standby(site.first)
        finally:
            postgres.start()
    assert postgres.ask("SELECT pg_postmaster_start_time()") > started_at
    assert site.terms(site.first) + site.terms(site.second) > outlasts_the_lease


def test_a_clean_stop_releases_the_lease_and_an_open_transaction_holds_nobody_up(site, postgres):
    site.second.daemon.stop()
    assert site.first.daemon.stop() == 0
    assert postgres.ask("SELECT expires_at = '-infinity' FROM lease", site.url) == [(True,)]
    with closing(connect(DatabaseUrl.parse(site.url), 60, "harvester paused")) as paused:
        paused.execute("BEGIN; UPDATE site SET body = body; UPDATE harvester SET commits = commits + 1")
        site.second.start_daemon()
        site.await_terms(site.second, 1)
        assert site.second.do("invite", "--role", "user").startswith("hv1_")
        names = postgres.ask("SELECT application_name FROM pg_stat_activity")
        assert ("harvester paused",) not in names


def test_a_standby_takes_over_with_the_settings_that_its_file_has_by_then(site):
    (site.second.folder.path / "config.toml").write_text('quota = "7GiB"\n')
    site.first.daemon.stop()
    site.await_terms(site.second, 1)
    starts = [each for each in site.second.json("audit") if each["action"] == "coordinator start"]
    assert ["quota 7" in each["detail"] for each in starts] == [False, True]


def test_a_standby_that_has_only_a_copy_of_the_files_is_refused(bare_lab, postgres):
    bare_lab.coordinator("--database", postgres.new_database())
    copy = Member(bare_lab, "copy")
    shutil.copytree(bare_lab.admin.folder.path, copy.folder.path)
    copy.start_daemon(*bare_lab.admin.daemon_argv)
    assert copy.daemon.code != 0
    assert "must share its files" in copy.daemon.err


def test_a_commit_is_refused_as_soon_as_the_epoch_has_risen(site, postgres):
    site.second.daemon.stop()
    site.first.daemon.stop()
    url = DatabaseUrl.parse(site.url)
    with closing(LeaseTable(url)) as table, closing(PostgresDatabase(url)) as database:
        epoch = table.acquire()
        assert table.acquire() is None and table.renew(epoch) == epoch
        database.guard_commits(IS_CURRENT_EPOCH, epoch)
        record = database.load()[0]
        database.store(record)
        database.commit()

        table.release(epoch)
        assert table.acquire() > epoch and table.renew(epoch) is None
        record.advertise = "deposed:1"
        database.store(record)
        with pytest.raises(CommitRefused):
            database.commit()
    assert "deposed" not in str(postgres.ask("SELECT body FROM site", site.url))
