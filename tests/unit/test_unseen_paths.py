"""The full paths in a Slurm script that the user is told of, since the job will not find them."""

from harvester.client.batch_jobs.reading import BatchFile
from harvester.client.batch_jobs.unseen_paths import unseen_paths


def test_only_data_that_stays_behind_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("run/in", "data/x", "other/y", "old/z", "env/pyvenv.cfg", "env/bin/activate", ".bashrc"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    script = f"""#!/bin/sh
        source ~/.bashrc; source ~/env/bin/activate; cd ~/run; sed s/a/b/ /etc/passwd > /dev/null  # ~/old
        cat {tmp_path}/run/in "{tmp_path}/data/x" $ROOT/data; ls $HOME/other; mkdir ~/new /tmp/$USER
        WORK=/scratch/$USER
    """
    (tmp_path / "run/job.sh").write_text(script)
    monkeypatch.chdir(tmp_path / "run")
    (plan,) = BatchFile("job.sh", ()).plans()
    assert unseen_paths(plan) == [f"{tmp_path}/data/x", f"{tmp_path}/other", "/scratch"]
