"""What the reader makes of DAGMan's files, and what it refuses."""

from pathlib import Path

import pytest

from harness.dags import SAMPLE, SAMPLE_PARTS, read
from harvester.batch_files.dagman.graph import Subdag, SubmitFile
from harvester.batch_files.dagman.rescue import format_rescue, read_rescue
from harvester.batch_files.plan import Refused


def edges(dag):
    return {(a, b) for each in dag.dependencies for a in each.parents for b in each.children}


@pytest.mark.parametrize("saved", [SAMPLE, "\ufeff" + SAMPLE.replace("\n", "\r\n")], ids=["plain", "Windows"])
def test_every_kind_of_line_is_read(saved):
    dag = read(saved, **SAMPLE_PARTS)
    a, b, c, x, y, d, final = dag.nodes.values()
    assert list(dag.nodes) == ["A", "B", "C", "S+X", "S+Y", "D", "F"]
    assert (a.work, a.folder, a.priority) == (SubmitFile("a.sub"), Path("/lab/left"), 3)
    assert (b.work.text.strip(), b.is_noop) == ("executable = /bin/true", True)
    assert c.work.text.strip() == "executable = /bin/echo"
    assert (x.folder, y.folder, d.work) == (Path("/lab/inner"), Path("/lab/inner/y"), Subdag("later.dag"))
    assert edges(dag) == {("A", "B"), ("A", "S+X"), ("S+X", "S+Y")} | {
        (parent, child) for parent in ("B", "S+Y") for child in "CD"
    }
    assert a.appended == {"name": "$(JOB)", "quoted": 'a "b" \\'}
    assert x.appended == final.appended == {}
    assert (a.pre.program, a.pre.arguments, a.pre.defer_code) == ("pre.sh", ("$JOB",), 3)
    assert (c.retries, c.unless_exit, c.abort_code, c.abort_return) == (2, 4, 9, 1)
    assert (dag.category_limits, dag.variables, dag.notices) == ({"small": 2}, {"A": "1", "B": "2"}, [])


def test_the_last_line_wins_whether_or_not_it_names_all_nodes():
    dag = read(
        'RETRY A 1\nRETRY ALL_NODES 2\nRETRY B 3\nVARS A APPEND v="1"\nVARS A v = "2"\nJOB A s\nJOB B s'
    )
    assert [node.retries for node in dag.nodes.values()] == [2, 3]
    assert (dag.nodes["A"].prepended, dag.nodes["A"].appended) == ({"v": "2"}, {})


def test_a_splice_has_its_own_categories_unless_they_begin_with_a_plus():
    part = "JOB A s\nJOB B s\nCATEGORY A own\nCATEGORY B +all\nMAXJOBS own 1\nMAXJOBS +all 9"
    dag = read("MAXJOBS +all 2\nSPLICE S part", part=part)
    assert [node.category for node in dag.nodes.values()] == ["S+own", "+all"]
    assert dag.category_limits == {"S+own": 1, "+all": 2}


def test_the_configuration_that_changes_results_is_honoured():
    settings = (
        "DAGMAN_ALWAYS_RUN_POST = true\ndagman_default_append_vars=True\nDAGMAN_MAX_JOBS_SUBMITTED=3\nA=1"
    )
    dag = read('JOB A s\nVARS A v="1"\nCONFIG c\nDOT a\nDOT b\nSCRIPT HOLD A h', c=settings)
    assert (dag.always_runs_post, dag.jobs_max, dag.nodes["A"].appended) == (True, 3, {"v": "1"})
    assert [each.partition(" is passed")[0] for each in dag.notices] == [
        "c, line 4: A",
        "x.dag, line 4: DOT",
        "x.dag, line 6: SCRIPT HOLD",
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("JOB A s", "A already"),
        ("JOB C", "ends too early; write JOB NAME FILE"),
        ("JOB C s # note", "a comment cannot follow"),
        ("JOB C {", "never ends"),
        ("JOB child s", "cannot be a name"),
        ("PARENT A CHILD b", "no node b"),
        ("PARENT A B", "ends too early"),
        ("PARENT B CHILD B", "B -> B"),
        ("PARENT B CHILD A\nPARENT A CHILD B", "A -> B -> A"),
        ("VARS A v=1", "double quotes"),
        ('VARS A queued="1"', "cannot begin with queue"),
        ("RETRY A many", "no whole number"),
        ("RETRY A -1", "less than 0"),
        ("RETRYY A 1", "did you mean"),
        ("SERVICE C s", "remote-run -d --service"),
        ("SPLICE S nowhere", "cannot read '/lab/nowhere'"),
        ("INCLUDE ./x.dag", "would contain itself"),
        ("RETRY S 1\nSPLICE S part", "make it a SUBDAG"),
        ("PARENT A CHILD F\nFINAL F s", "always runs last"),
        ("RETRY F 1\nFINAL F s", "cannot have RETRY"),
        ("SCRIPT POST A p $EXIT_CODES", "is not supported"),
        ("REJECT", "forbids"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(line, complaint):
    with pytest.raises(Refused, match=f"^x.dag, line 3: .*{complaint}"):
        read(f"JOB A s\nJOB B s\n{line}", part="JOB P s")


def test_runaway_nesting_is_refused():
    chain = {f"f{n}": f"INCLUDE f{n + 1}" for n in range(100)}
    with pytest.raises(Refused, match="nested more than"):
        read("INCLUDE f0", **chain)
    doubling = {f"f{n}": f"SPLICE a f{n + 1}\nSPLICE b f{n + 1}" for n in range(30)}
    with pytest.raises(Refused, match="files are spliced"):
        read("SPLICE s f0", **doubling, f30="JOB A s")


def test_many_parents_of_many_children_are_not_multiplied():
    parents, children = ([f"{side}{n}" for n in range(500)] for side in "pc")
    jobs = "".join(f"JOB {name} s\n" for name in parents + children)
    dag = read(f"{jobs}PARENT {' '.join(parents)} CHILD {' '.join(children)}")
    assert sum(len(each.parents) + len(each.children) for each in dag.dependencies) == 1000


def test_rescue_files_are_read_as_either_system_writes_them():
    dag = read("JOB A s\nJOB B s")
    assert read_rescue(format_rescue("x.dag", ["A"], ["B"]), "r", dag) == {"A"}
    assert read_rescue("# Rescue DAG file\n\nDONE B\nRETRY A 2\n", "r", dag) == {"B"}
    with pytest.raises(Refused, match="r, line 1: the DAG has no node C"):
        read_rescue("DONE C", "r", dag)
