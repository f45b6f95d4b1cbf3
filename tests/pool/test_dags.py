"""DAGs through `harvester submit`, with real agents and a real follower."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.waiting import until

NODE = {
    "node.sub": """
        executable = node.sh
        arguments = $(JOB) $(how)
        transfer_input_files = $(inputs)
        should_transfer_files = YES
        output = $(JOB).out
        queue
    """,
    "node.sh": """\
        #!/bin/sh
        [ "$2" != gate ] || until [ -e /tmp/go ]; do sleep 0.05; done
        [ "$2" != fail ] || exit 3
        cat ./*.txt 2>/dev/null | sed "s/$/ $1/" > new; echo "$1" >> new; mv new "$1.txt"
    """,
}
CHAIN = """
    JOB A node.sub
    JOB B node.sub
    JOB C node.sub
    PARENT A CHILD B
    PARENT B CHILD C
    VARS B inputs="A.txt" how="{how}"
    VARS C inputs="B.txt"
"""


def names_of_jobs(lab):
    return sorted(job["name"] for job in lab.admin.json("jobs"))


def await_gate(lab):
    until(lambda: "B" in names_of_jobs(lab) and lab.guests(), "node B to run")


def open_gate(lab):
    def touch():
        for guest in lab.guests():
            with suppress(OSError, psutil.Error):
                if guest.name() == "node.sh":
                    Path(f"/proc/{guest.pid}/root/tmp/go").touch()
        return (lab.project / "B.txt").exists()

    until(touch, "node B to end")


@pytest.mark.full
def test_a_failed_dag_skips_what_is_done_and_a_finished_one_runs_afresh(pool):
    pool.write(NODE | {"x.dag": CHAIN.format(how="fail") + "RETRY B 1"})
    failed = pool.admin.harvester("submit", "x.dag").finish(1)
    assert "node B has failed, since its job returned 3" in failed.err
    assert names_of_jobs(pool) == ["A", "B", "B"] and "DONE A\n" in pool.read("x.dag.rescue001")
    pool.write({"x.dag": CHAIN.format(how="well")})
    assert "skipping 1 node" in pool.admin.harvester("submit", "x.dag").finish().err
    assert names_of_jobs(pool) == ["A", "B", "B", "B", "C"]
    assert pool.read("C.txt") == "A B C\nB C\nC\n"
    pool.write({"node.sh": NODE["node.sh"].replace('echo "$1"', 'echo "$1!"')})
    pool.admin.do("submit", "x.dag")
    assert pool.read("C.txt") == "A! B C\nB! C\nC!\n"
    left = {each.name for each in pool.project.glob("x.dag.*")}
    assert left == {"x.dag.dagman.out", "x.dag.rescue001.old"}


def test_with_no_pool_scripts_write_what_later_nodes_read(bare_lab):
    dag = """
        JOB A made.sub DIR left
        SCRIPT DEFER 4 0 DEBUG pre.log STDOUT PRE A ../write.sh $JOB
        SUBDAG EXTERNAL S inner.dag DIR left
        PARENT A CHILD S
    """
    script = (
        "\ufeff#!/bin/sh\r\necho $1\r\n[ -e tried ] || { touch tried; exit 4; }\r\n"
        "printf 'executable=/bin/echo\\narguments=JOB I made.sub\\noutput=$(JOB).out\\nqueue' > made.sub\r\n"
        "ln -s A.out inner.dag\r\n"
    )
    bare_lab.write({"x.dag": dag, "write.sh": script, "left/keep": ""})
    shown = json.loads(bare_lab.admin.do("submit", "--dry-run", "--json", "x.dag"))
    assert shown["nodes"]["A"]["submit file"] == "made.sub (it does not exist yet)"
    bare_lab.admin.do("submit", "x.dag")
    assert (bare_lab.read("left/pre.log"), bare_lab.read("left/I.out")) == ("A\nA\n", "JOB I made.sub\n")


@pytest.mark.full
def test_a_killed_driver_goes_on_without_submitting_twice_and_a_second_is_refused(pool):
    pool.write(NODE | {"x.dag": CHAIN.format(how="gate")})
    first = pool.admin.harvester("submit", "x.dag")
    await_gate(pool)
    for flags in ((), ("-d",)):
        assert "is being run already" in pool.admin.harvester("submit", *flags, "x.dag").finish(125).err
    first.stop(signal.SIGKILL)
    second = pool.admin.harvester("submit", "x.dag")
    until(lambda: "goes on where it was" in second.err, "the DAG to go on")
    open_gate(pool)
    second.finish()
    assert names_of_jobs(pool) == ["A", "B", "C"] and pool.read("C.txt") == "A B C\nB C\nC\n"


@pytest.mark.full
def test_a_detached_dag_goes_on_after_its_processes_were_killed(pool):
    pool.write(NODE | {"x.dag": CHAIN.format(how="gate")})
    name = pool.admin.do("submit", "-d", "x.dag").strip()
    await_gate(pool)
    assert len(pool.followers()) == 2
    pool.kill_followers()
    waiting = pool.admin.harvester("wait", name)
    open_gate(pool)
    assert "3 of 3 nodes done" in waiting.finish().err
    assert names_of_jobs(pool) == ["A", "B", "C"] and pool.read("C.txt") == "A B C\nB C\nC\n"


@pytest.mark.full
@pytest.mark.parametrize("is_detached", [False, True], ids=["Ctrl-C", "harvester cancel"])
def test_cancelling_ends_the_jobs_of_a_subdag_and_leaves_rescue_files(pool, is_detached):
    outer = "SUBDAG EXTERNAL S x.dag\nFINAL F node.sub NOOP\nSCRIPT POST F /bin/touch $DAG_STATUS"
    pool.write(NODE | {"x.dag": CHAIN.format(how="gate"), "outer.dag": outer})
    run = pool.admin.harvester("submit", *(["-d"] if is_detached else []), "outer.dag")
    until(lambda: "S/B" in names_of_jobs(pool) and pool.guests(), "node B to run")
    if is_detached:
        name = run.finish().out.strip()
        pool.admin.do("cancel", name)
        pool.admin.harvester("wait", name).finish(137)
    else:
        assert run.stop(signal.SIGINT) == 130
    assert [job["state"] for job in pool.admin.json("jobs")] == ["done", "cancelled"]
    assert "\nDONE A" in pool.read("x.dag.rescue001") and "\nDONE" not in pool.read("outer.dag.rescue001")
    assert (pool.project / "4").exists(), "the FINAL node has not run"
