"""Tells the reader of Slurm scripts about this machine and the pool."""

import getpass
import os
import socket
import sys
import time
from pathlib import Path

from harvester.batch_files.slurm.context import Pool, Submitter
from harvester.batch_files.slurm.reader import BatchJob
from harvester.client.job_list import list_jobs
from harvester.model import State
from harvester.protocol.messages import AskOffer, ListJobs, Offer
from harvester.protocol.rpc import RpcClient


def this_submitter() -> Submitter:
    user_id = group_id = 0
    if sys.platform != "win32":
        user_id = os.getuid()
        group_id = os.getgid()
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # An account in a container may have no name.
        user = str(user_id)
    return Submitter(
        folder=Path.cwd(),
        user=user,
        user_id=user_id,
        group_id=group_id,
        host=socket.gethostname(),
        variables=dict(os.environ),
        now=time.time(),
    )


def pool_for(job: BatchJob, channel: RpcClient, member_name: str) -> Pool:
    """Asks the coordinator about the things that a script may name."""
    offer = channel.call(AskOffer(job.mail_url), Offer)
    namesakes = []
    if job.dependencies.is_singleton:
        unfinished = list_jobs(channel, ListJobs(tuple(state for state in State if not state.is_final))).jobs
        namesakes = [view.id for view in unfinished if (view.name, view.user) == (job.name, member_name)]
    return Pool(
        queues=offer.queues,
        resources=offer.resources,
        machines=offer.machines,
        modules=offer.modules,
        has_lmod=offer.has_lmod or os.access(os.environ.get("LMOD_CMD", ""), os.X_OK),
        allows_mail=offer.may_notify,
        namesakes=namesakes,
    )
