"""How the PRE and POST scripts of a DAG are started."""

from harvester.batch_files.dagman.graph import Script
from harvester.batch_files.plan import Line
from harvester.client.batch_jobs.dag.scripts import RunningScript


def test_a_script_that_does_not_say_what_runs_it_fails_with_the_cure(tmp_path):
    (tmp_path / "post.sh").write_text("echo done\n")
    post = Script(line=Line("x.dag", 2), program="post.sh", arguments=())
    script = RunningScript(post, (), tmp_path, {}, tmp_path / "log")
    assert script.poll() == 127
    assert script.problem == "x.dag, line 2: cannot start post.sh: it needs a first line such as #!/bin/bash"
