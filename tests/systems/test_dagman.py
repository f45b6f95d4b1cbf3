"""Runs the same DAGs through Debian's DAGMan and through Harvester, and compares what they do."""

import contextlib
import re
import shutil

import pytest

from harness.htcondor import HTCondor
from harness.lab import Lab

pytestmark = pytest.mark.full

CONFIG = "DAGMAN_USER_LOG_SCAN_INTERVAL = 1\nDAGMAN_USE_STRICT = 0\n"
"""A strict DAGMan refuses to work in /tmp."""
SUBMIT_FILE = """
    executable = {up}job.sh
    late = from-the-file
    early = from-the-file
    arguments = "$(code:0) $(JOB) $(RETRY) $(early) $(late) '$(text)'"
    should_transfer_files = YES
    output = $(JOB).$(RETRY).$(Process).job
    queue $(count:1)
"""
COMMON = {
    "job.sub": SUBMIT_FILE.format(up=""),
    "sub/job.sub": SUBMIT_FILE.format(up="../"),
    "job.sh": """\
        #!/bin/sh
        printf '[%s]' "$@"
        exit $1
    """,
    "note.sh": """\
        #!/bin/sh
        code=$1
        shift
        echo "$@" >> "$1.notes"
        exit $code
    """,
}
DAGS = {
    "splices, sub-DAGs and variables": {
        "x.dag": r"""
            Job A job.sub
            SPLICE S part.dag DIR sub
            SUBDAG EXTERNAL D part.dag DIR sub
            JOB N job.sub NOOP
            JOB X job.sub DONE
            PARENT A X CHILD S \
                N
            PARENT S CHILD D
            VARS ALL_NODES early="all" text="for $(JOB)"
            VARS A text="\"\"q\"\" back\\slash"
            VARS A count="2"
            VARS A APPEND late="appended"
            SCRIPT POST N note.sh 0 $JOB $RETURN $PRE_SCRIPT_RETURN
        """,
        "sub/part.dag": """
            JOB P job.sub
            VARS P text="$(JOB)"
            SCRIPT PRE P ../note.sh 0 $JOB $RETRY $MAX_RETRIES
        """,
    },
    "failures": {
        "x.dag": """
            JOB Retried job.sub
            VARS Retried code="3"
            RETRY Retried 1
            SCRIPT PRE Retried note.sh 0 $JOB $retry $MAX_RETRIES r=$RETRY
            JOB Saved job.sub
            VARS Saved code="9"
            SCRIPT PRE Saved note.sh 0 $JOB
            SCRIPT POST Saved note.sh 0 $JOB $RETURN $PRE_SCRIPT_RETURN
            JOB Skipped job.sub
            SCRIPT PRE Skipped note.sh 5 $JOB
            SCRIPT POST Skipped note.sh 1 $JOB post
            PRE_SKIP Skipped 5
            JOB Stopped job.sub
            SCRIPT PRE Stopped note.sh 6 $JOB
            SCRIPT POST Stopped note.sh 0 $JOB post
            RETRY Stopped 3 UNLESS-EXIT 6
            JOB Never job.sub
            PARENT Retried CHILD Never
            FINAL Last job.sub NOOP
            SCRIPT POST Last note.sh 1 $JOB $DAG_STATUS $FAILED_COUNT
        """,
    },
    "an abort, after an included node": {
        "x.dag": """
            JOB A job.sub
            JOB B job.sub
            JOB C job.sub
            PARENT A CHILD B
            PARENT B CHILD C
            VARS B code="7"
            RETRY B 2
            ABORT-DAG-ON B 7 RETURN 2
            INCLUDE more.inc
            PARENT I CHILD B
            VARS I text="included"
        """,
        "more.inc": "JOB I {\nexecutable = /bin/echo\narguments = inline $(text)\noutput = I.job\n}\n",
    },
}


@pytest.fixture(scope="module")
def condor(tmp_path_factory):
    root = tmp_path_factory.mktemp("dagman")
    with contextlib.closing(Lab(root)) as lab, HTCondor(lab, CONFIG).running() as pool:
        yield pool


def results_in(folder):
    made = (path for path in folder.rglob("*") if path.suffix in (".job", ".notes"))
    rescued = (re.findall(r"(?m)^DONE (\S+)", each.read_text()) for each in folder.glob("x.dag.rescue001"))
    return {str(path.relative_to(folder)): path.read_text() for path in made}, list(map(sorted, rescued))


@pytest.mark.parametrize("name", DAGS)
def test_a_dag_does_what_it_does_under_dagman(condor, pool, name):
    pool.write(COMMON | DAGS[name])
    theirs = condor.project / re.sub(r"\W", "", name)
    shutil.copytree(pool.project, theirs)
    condor.write({})
    condor.do(f"cd {theirs.name} && chmod +x *.sh && condor_submit_dag x.dag")
    ours = pool.admin.harvester("submit", "x.dag")
    condor.do(f"cd {theirs.name} && condor_wait -wait 170 x.dag.dagman.log")
    ours.finish(int(re.findall(r"EXITING WITH STATUS (\d+)", (theirs / "x.dag.dagman.out").read_text())[-1]))
    assert results_in(theirs)[0], (theirs / "x.dag.dagman.out").read_text()
    assert results_in(pool.project) == results_in(theirs)
