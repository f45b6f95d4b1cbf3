"""The order in which a DAG's steps run, and what their exit codes decide."""

import pytest

from harness.dags import read
from harvester.batch_files.dagman.macros import script_arguments, submit_macros
from harvester.batch_files.dagman.progress import DagProgress, Step

DIAMOND = "JOB A s\nJOB B s\nJOB C s\nJOB D s\nPARENT A CHILD B C\nPARENT B C CHILD D\n"
SCRIPTS = "JOB A s\nSCRIPT PRE A p\nSCRIPT POST A p\n"


def ready(progress):
    return [node.name for node in iter(progress.take_ready, None)]


def run(progress, codes=None):
    """Ends each step at once, with its next code or else 0, and returns the steps in order."""
    steps = []
    codes = {step: list(each) for step, each in (codes or {}).items()}
    while node := progress.take_ready():
        assert progress.exit_code is None
        steps.append(f"{node.name}.{progress.states[node.name].step.name.lower()}")
        progress.end_step(node.name, (codes.get(steps[-1]) or [0]).pop(0))
    return " ".join(steps)


@pytest.mark.parametrize(
    ("text", "codes", "steps", "exit_code"),
    [
        (DIAMOND, {}, "A.job B.job C.job D.job", 0),
        (DIAMOND, {"B.job": [3]}, "A.job B.job C.job", 1),
        (DIAMOND + "PRIORITY C 1\nDONE A", {}, "C.job B.job D.job", 0),
        (DIAMOND + "ABORT-DAG-ON B 7\nRETRY B 2", {"B.job": [7]}, "A.job B.job", 7),
        (DIAMOND + "ABORT-DAG-ON A 7 RETURN 0", {"A.job": [7]}, "A.job", 0),
        (DIAMOND + "FINAL F s", {"A.job": [1]}, "A.job F.job", 0),
        (DIAMOND + "FINAL F s\nABORT-DAG-ON B 2", {"B.job": [2], "F.job": [5]}, "A.job B.job F.job", 1),
        (SCRIPTS, {"A.job": [1]}, "A.pre A.job A.post", 0),
        (SCRIPTS, {"A.post": [1]}, "A.pre A.job A.post", 1),
        (SCRIPTS, {"A.pre": [1]}, "A.pre", 1),
        (SCRIPTS + "CONFIG always", {"A.pre": [1]}, "A.pre A.post", 0),
        (SCRIPTS + "PRE_SKIP A 4", {"A.pre": [4]}, "A.pre", 0),
        (SCRIPTS + "ABORT-DAG-ON A 4", {"A.job": [4]}, "A.pre A.job A.post", 0),
        (SCRIPTS + "RETRY A 2", {"A.pre": [1], "A.post": [1, 1]}, "A.pre" + " A.pre A.job A.post" * 2, 1),
        ("JOB A s\nRETRY A 5 UNLESS-EXIT 2", {"A.job": [1, 2]}, "A.job A.job", 1),
        ("", {}, "", 0),
    ],
)
def test_exit_codes_decide_what_runs(text, codes, steps, exit_code):
    progress = DagProgress(read(text, always="DAGMAN_ALWAYS_RUN_POST = True"))
    assert (run(progress, codes), progress.exit_code) == (steps, exit_code)


def test_a_category_limits_its_jobs_and_takes_them_by_priority():
    text = "JOB A s\nJOB B s\nJOB C s\nJOB O s\nCATEGORY ALL_NODES c\nCATEGORY O o\nMAXJOBS c 1\nPRIORITY C 5"
    progress = DagProgress(read(text))
    assert ready(progress) == ["C", "O"]
    progress.end_step("C", 1)
    assert ready(progress) == ["A"]


def test_a_run_that_is_built_from_stored_changes_goes_on_where_it_was():
    dag = read(DIAMOND + "RETRY B 1\nSCRIPT POST C p")
    first = DagProgress(dag)
    for name, code in (("A", 0), ("B", 1), ("C", 5)):
        ready(first)
        first.end_step(name, code)
    first.set_jobs("B", (42,))
    second = DagProgress(dag, stored=first.take_changes())
    assert second.states == first.states
    assert run(second, {"B.job": [1]}) == "C.post B.job"
    assert (second.exit_code, second.names_at(Step.DONE)) == (1, ["A", "C"])


def test_after_cancelling_only_the_final_node_runs_and_only_once_the_others_have_ended():
    progress = DagProgress(read(DIAMOND + "FINAL F s\nRETRY A 1"))
    assert ready(progress) == ["A"]
    progress.cancel(130)
    assert ready(progress) == []
    progress.end_step("A", -9)
    assert submit_macros(progress.dag.nodes["F"], progress, 1)[0]["DAG_STATUS"] == "4"
    assert (run(progress), progress.exit_code) == ("F.job", 130)


def test_macros_are_whole_arguments_of_scripts_and_any_part_of_a_variable():
    text = "JOB A s\nRETRY A 3\nSCRIPT POST A p $job $RETURN $RETRY $JOBID r=$RETURN\n"
    progress = DagProgress(read(text + 'VARS A job="$(JOB).$(RETRY)"'))
    node = progress.take_ready()
    progress.set_jobs("A", (12,), 3)
    progress.end_step("A", -9)
    assert script_arguments(node.post, node, progress, 1) == ["A", "-9", "0", "12.2", "r=$RETURN"]
    assert submit_macros(node, progress, 1)[0]["job"] == "A.0"
