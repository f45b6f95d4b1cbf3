"""Gives the macros that a node's scripts and submit description may use."""

import re
from itertools import islice

from harvester.batch_files.dagman.graph import Node, Script
from harvester.batch_files.dagman.progress import DagProgress, Step

_PARENT_NAMES_MAX = 200
"""As in DAGMan, a node with very many parents is told of none."""
_NODE_MACRO = re.compile(r"\$\((JOB|NODE_NAME|RETRY)\)", re.IGNORECASE)


def script_arguments(script: Script, node: Node, progress: DagProgress, dag_number: int) -> list[str]:
    """Replaces each argument that is a macro and nothing else, in any case."""
    state = progress.states[node.name]
    counts = progress.counts
    values: dict[str, object] = {
        "$JOB": node.name,
        "$NODE": node.name,
        "$RETRY": state.retry,
        "$MAX_RETRIES": node.retries,
        "$DAG_STATUS": progress.status.value,
        "$DAGID": dag_number,
        "$FAILED_COUNT": counts[Step.FAILED],
        "$DONE_COUNT": counts[Step.DONE],
        "$QUEUED_COUNT": counts[Step.JOB],
        "$NODE_COUNT": len(progress.states),
    }
    if state.step is Step.POST:
        cluster, last_task = (state.numbers[0], state.task_count - 1) if state.task_count else (-1, -1)
        values |= {
            "$RETURN": state.job_return,
            "$PRE_SCRIPT_RETURN": state.pre_return,
            "$JOBID": f"{cluster}.{last_task}",
            "$CLUSTERID": cluster,
            "$JOB_COUNT": state.task_count,
            "$SUCCESS": state.job_return == 0,
        }
    return [str(values.get(word.upper(), word)) for word in script.arguments]


def submit_macros(
    node: Node, progress: DagProgress, dag_number: int
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the macros that precede the submit description, and those that override it."""
    dependencies = progress.countdown.dependencies_of(node.name)
    parents = list(islice((name for each in dependencies for name in each.parents), _PARENT_NAMES_MAX + 1))
    given = {
        "JOB": node.name,
        "NODE_NAME": node.name,
        "DAG_NODE_NAME": node.name,
        "RETRY": str(progress.states[node.name].retry),
        "MAX_RETRIES": str(node.retries),
        "DAG_STATUS": str(progress.status.value),
        "FAILED_COUNT": str(progress.counts[Step.FAILED]),
        "DAGManJobId": str(dag_number),
        "DAG_PARENT_NAMES": "" if len(parents) > _PARENT_NAMES_MAX else ",".join(dict.fromkeys(parents)),
    }

    def filled(macros: dict[str, str]) -> dict[str, str]:
        """Macros have no case, so without this `retry="$(RETRY)"` would refer to itself."""
        return {
            name: _NODE_MACRO.sub(lambda found: given[found[1].upper()], value)
            for name, value in macros.items()
        }

    return given | filled(node.prepended), filled(node.appended)
