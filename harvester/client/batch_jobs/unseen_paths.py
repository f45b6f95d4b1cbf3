"""Tells the user of the full paths in a Slurm script that lead nowhere in the job.

On a cluster, such a path works on every node. Here a script would go on after its `cd` had failed.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs.layout import Layout, is_within
from harvester.client.batch_jobs.mentioned_paths import is_in_an_environment, without_comments
from harvester.formatting.text import some_of
from harvester.host.terminal import notice
from harvester.protocol.messages import ListMachines, Machines
from harvester.protocol.rpc import RpcClient

_FULL_PATH = re.compile(r"(?<![^\s=<>(])[\"']?(~|\$HOME|\$\{HOME\})?(/[\w./+@-]+)")
_IN_EVERY_JOB = ("usr", "bin", "sbin", "lib", "lib64", "opt", "etc", "dev", "proc", "sys", "run", "var")
_CLUSTER_SCRATCH = "/scratch"
"""Scripts make their own folders below this one, so it counts even if this machine lacks it."""
_PATHS_MAX = 1000


def tell_of_unseen_paths(channel: RpcClient, plan: JobPlan) -> None:
    if not (paths := unseen_paths(plan)):
        return
    shares = {share for each in channel.call(ListMachines(), Machines).machines for share in each.shares}
    if unshared := [path for path in paths if not any(is_within(path, share) for share in shares)]:
        notice(
            f"the job neither takes {some_of(unshared)} along, nor finds that shared on any machine; "
            "write a path from the job's folder, such as ../data, or use $TMPDIR for scratch files"
        )


def unseen_paths(plan: JobPlan) -> list[str]:
    """Lists the data that a script names by a full path, and that does not travel."""
    if plan.folder is None:  # Such a job sees only its listed inputs, as its author knows.
        return []
    named = dict.fromkeys(path for content in plan.rewritten.values() for path in _full_paths_in(content))
    paths = [
        path for path in list(named)[:_PATHS_MAX] if is_within(path, _CLUSTER_SCRATCH) or _is_data(Path(path))
    ]
    if not paths:
        return []
    layout = Layout(plan)
    sent = [layout.folder, *layout.inputs, *layout.mentioned, *layout.rewritten]
    return [path for path in paths if not any(is_within(os.path.realpath(path), top) for top in sent)]


def _full_paths_in(content: bytes) -> Iterator[str]:
    for home, rest in _FULL_PATH.findall(without_comments(content.decode(errors="replace"))):
        yield os.path.normpath(f"{Path.home()}{rest}" if home else rest)


def _is_data(path: Path) -> bool:
    """Programs, environments and settings have rules and notices of their own."""
    if len(path.parts) < 3 or path.parts[1] in _IN_EVERY_JOB or not os.path.exists(path):
        return False
    is_a_program = path.name == "bin" or (os.path.isfile(path) and os.access(path, os.X_OK))
    is_hidden = any(part.startswith(".") for part in path.parts)
    return not (is_a_program or is_hidden or path == Path.home() or is_in_an_environment(path))
