"""Shows what a DAG asks for, without a pool and without running or writing anything."""

import os
import shlex
from collections.abc import Iterator
from itertools import count

from harvester.batch_files.dagman.graph import InlineDescription, Node, Script, Subdag
from harvester.batch_files.dagman.progress import DagProgress, Step
from harvester.batch_files.dagman.reader import read_dag
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs.dag.driver import this_submitter
from harvester.client.batch_jobs.dag.files import DagFiles
from harvester.client.batch_jobs.dag.node_jobs import read_plans
from harvester.errors import HarvesterError
from harvester.formatting import units
from harvester.formatting.text import some_of
from harvester.host.terminal import notice, print_json, print_line


def show(file: str, *, as_json: bool) -> None:
    """Reads those submit files that exist already, and raises at the end if one would be refused."""
    submitter = this_submitter()
    dag = read_dag(file, submitter)
    rescue, done = DagFiles(file, submitter.folder).read_rescue(dag)
    progress = DagProgress(dag, done)
    numbers = count(1)
    notices = [
        *dag.notices,
        *([f"{rescue} lists {units.count(len(done), 'node')} as done"] if rescue else []),
    ]
    children = {name for each in dag.dependencies for name in each.children}
    refusals = []
    nodes: dict[str, dict[str, str]] = {}
    for node in dag.nodes.values():
        rows = dict(_rows_of(node, progress.states[node.name].step is Step.DONE))
        if _can_be_read_now(node) and "skipped" not in rows:
            variables = {**submitter.variables, **dag.variables}
            of_node = Submitter(node.folder, variables, awaits_inputs=node.name in children or bool(node.pre))
            try:
                plans = read_plans(node, progress, 0, of_node, numbers.__next__)
            except HarvesterError as error:
                refusals.append(f"node {node.name}: {error}")
            else:
                notices += (line for plan in plans for line in plan.notices)
                rows["command"] = _command_of(plans)
        nodes[node.name] = {name: value for name, value in rows.items() if value}
    notices = list(dict.fromkeys(notices))
    for line in notices:
        notice(line)
    if as_json:
        order = [{"parents": each.parents, "children": each.children} for each in dag.dependencies]
        print_json({"file": file, "kind": "dag", "nodes": nodes, "dependencies": order, "notices": notices})
    else:
        print_line(f"{file}: DAG of {units.count(len(nodes), 'node')}")
        for name, rows in nodes.items():
            print_line(f"node {name}")
            for heading, value in rows.items():
                print_line(f"  {heading:<15} {value}")
        for each in dag.dependencies:
            print_line(f"after {some_of(each.parents)}: {some_of(each.children)}")
    for line in refusals[:-1]:
        notice(line)
    if refusals:
        raise HarvesterError(refusals[-1])


def _can_be_read_now(node: Node) -> bool:
    if isinstance(node.work, InlineDescription):
        return True
    return not isinstance(node.work, Subdag) and (node.folder / node.work.name).exists()


def _command_of(plans: list[JobPlan]) -> str:
    others = sum(len(plan.tasks) for plan in plans) - 1
    return shlex.join(plans[0].tasks[0].command) + (
        f", and {units.count(others, 'more task')}" if others else ""
    )


def _rows_of(node: Node, is_done: bool) -> Iterator[tuple[str, str]]:
    if isinstance(node.work, InlineDescription):
        yield "description", str(node.work.line)
    else:
        later = "" if (node.folder / node.work.name).exists() else " (it does not exist yet)"
        yield "sub-DAG" if isinstance(node.work, Subdag) else "submit file", node.work.name + later
    if is_done or node.is_noop:
        yield "skipped", "it is done" if is_done else "its job is a NOOP"
    yield "folder", os.path.relpath(node.folder)
    yield "runs", "last, whatever happens" if node.is_final else ""
    macros = (node.prepended | node.appended).items()
    yield "variables", " ".join(f"{name}={shlex.quote(value)}" for name, value in macros)
    yield "PRE script", _line_of(node.pre)
    yield "POST script", _line_of(node.post)
    numbers = {
        "retries": node.retries or None,
        "unless exit": node.unless_exit,
        "PRE skips on": node.pre_skip_code,
        "aborts on": node.abort_code,
        "priority": node.priority or None,
    }
    yield from ((name, str(value)) for name, value in numbers.items() if value is not None)
    yield "category", node.category


def _line_of(script: Script | None) -> str:
    return " ".join((script.program, *script.arguments)) if script else ""
