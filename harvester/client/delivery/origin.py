"""Tells whether a folder is a job's own, since `harvester wait` replaces and deletes files only there."""

import os
from pathlib import Path

from harvester.protocol.messages import Progress
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer


def is_origin(root: Path, progress: Progress) -> bool:
    """Says whether the job came from this folder. One that has recorded no folder may be from any."""
    origin = progress.job.folder
    return origin is None or (os.path.isdir(origin) and root.samefile(origin))


def is_moved_origin(channel: RpcClient, root: Path, progress: Progress) -> bool:
    """Says whether the job's folder has been renamed to this one, or copied here from another machine.

    A folder of the same shape does not count while the job's own exists: that is another experiment's.
    """
    if os.path.isdir(progress.job.folder or root):
        return False
    inputs = Transfer(channel, job=progress.job.id).read_manifest(progress.inputs)
    names = [entry.path for entry in inputs.entries if b"/" not in entry.path]
    return bool(names) and all(os.path.lexists(root / os.fsdecode(name)) for name in names)
