"""Reads and writes DAGMan's rescue file, which lists the nodes that a failed run has done."""

from collections.abc import Iterable

from harvester.batch_files.dagman.graph import Dag
from harvester.batch_files.dagman.statements import Words, split_statements
from harvester.batch_files.plan import Refused
from harvester.formatting.text import clip


def read_rescue(text: str, file: str, dag: Dag) -> set[str]:
    """Returns the nodes that are done. As in DAGMan, each run has all of its retries again."""
    done = set()
    for statement in split_statements(text, file):
        if statement.keyword == "RETRY":
            continue
        if statement.keyword != "DONE":
            raise Refused(statement.line, "a rescue file holds only DONE and RETRY lines; remove this one")
        words = Words(statement, "NODE")
        name = words.take()
        words.end()
        if name not in dag.nodes or dag.nodes[name].is_final:
            raise Refused(
                statement.line,
                f"the DAG has no node {clip(name, 80)} to skip; remove this line, or the file to run it all",
            )
        done.add(name)
    return done


def format_rescue(dag_file: str, done: Iterable[str], failed: Iterable[str]) -> str:
    lines = [
        f"# Rescue file of {dag_file!r}. The next run skips the nodes that are DONE.",
        *(f"# Failed: {name}" for name in failed),
        *(f"DONE {name}" for name in done),
    ]
    return "\n".join(lines) + "\n"
