"""`wait` and `cancel` with several jobs, and `wait` in a folder that is not the job's."""

import shutil

import pytest

pytestmark = pytest.mark.full


def test_wait_goes_on_past_a_bad_id_and_exits_as_the_first_that_failed(pool):
    jobs = [pool.admin.submit("sh", "-c", f"touch made{code}; exit {code}") for code in (0, 4, 3)]
    waited = pool.admin.harvester("wait", *jobs[:2], "nosuch", jobs[2]).finish(4)
    assert "you have no job 'nosuch'" in waited.err and f"job {jobs[2]} exited with 3" in waited.err
    assert sorted(path.name for path in pool.project.iterdir()) == ["made0", "made3", "made4"]
    pool.admin.harvester("wait", jobs[0], "nosuch", jobs[1]).finish(125)


def test_wait_only_adds_files_to_another_folder_unless_it_is_told_otherwise(pool):
    pool.write({"doomed": "data", "kept": "data"})
    job = pool.admin.submit("sh", "-c", "rm doomed; touch made; exit 3")
    editor = pool.admin.submit("sh", "-c", "echo edited >kept")
    twin = shutil.copytree(pool.project, pool.root / "twin")

    def wait_in(folder, *words, code=3):
        waited = pool.admin.harvester("wait", *words, cwd=folder).finish(code)
        assert "--here" in words or str(pool.project) in waited.err
        return sorted(path.name for path in folder.iterdir())

    assert wait_in(twin, job) == ["doomed", "kept", "made"]
    assert wait_in(twin, job, "--here") == ["kept", "made"]
    assert wait_in(twin, editor, code=0) == ["kept", f"kept.harvester-{editor}", "made"]
    assert (twin / "kept").read_text() == "data"
    (empty := pool.root / "empty").mkdir()
    assert wait_in(empty, job) == ["made"]
    renamed = pool.project.rename(pool.root / "renamed")
    assert wait_in(renamed, job) == ["kept", "made"]


def test_cancel_takes_many_jobs_or_a_user_and_reaches_no_other_users(lab):
    ada = lab.enrol("ada")
    eve = lab.enrol("eve")
    adas = [ada.submit("true") for _ in range(3)]
    eves = eve.submit("true")

    def states():
        return [lab.job(job).state for job in (*adas, eves)]

    assert "only the pool's admin" in eve.harvester("cancel", "--user", "ada").refusal()
    assert "you have no job" in ada.harvester("cancel", eves, adas[0]).finish(1).err
    assert states() == ["cancelled", "queued", "queued", "queued"]
    assert "no user 'adda'" in lab.admin.harvester("cancel", "--user", "adda").refusal()
    lab.admin.do("cancel", "--user", "ada")
    assert states() == ["cancelled", "cancelled", "cancelled", "queued"]
    eve.do("cancel", "--user", "eve")
    assert states() == ["cancelled"] * 4
