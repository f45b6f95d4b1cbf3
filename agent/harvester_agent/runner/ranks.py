"""Tells a rank of a parallel job about its peers, and says where it or a Dask worker listens for them."""

import contextlib
from collections.abc import Iterator

from harvester.model import Gang
from harvester.protocol.address import Address
from harvester.protocol.messages import Assignment
from harvester.sandbox.port_offers import SCHEDULER_VARIABLE, group_of
from harvester_agent.isolation import network_devices
from harvester_agent.isolation.sandbox import Listening
from harvester_agent.supervisor import ports


@contextlib.contextmanager
def reserved_port(assignment: Assignment) -> Iterator[int]:
    """Yields the port that a rank's peers will be told of, or 0. No other rank here gets it meanwhile."""
    if not isinstance(assignment.spec.kind, Gang):
        yield 0
        return
    with ports.reserve() as holder:
        yield holder.getsockname()[1]


def listening(assignment: Assignment) -> Listening | None:
    """Says where a guest takes connections from its peers, if it is a rank or a Dask worker."""
    key = assignment.key
    if assignment.peers:
        host, port = assignment.peers[key.task]
        return Listening(host, port, f"{key.home}-{key.job}")
    if assignment.spec.listens and (scheduler := assignment.spec.env.get(SCHEDULER_VARIABLE)):
        return Listening(Address.parse(scheduler).host, None, group_of(scheduler))
    return None


def variables(assignment: Assignment) -> dict[str, str]:
    """Returns Harvester's own variables for a rank, and those that `torch.distributed` reads."""
    if not (peers := assignment.peers):
        return {}
    rank = assignment.key.task
    size = str(len(peers))
    told = {
        "HARVESTER_RANK": str(rank),
        "HARVESTER_SIZE": size,
        "HARVESTER_PEERS": ",".join(str(Address(*peer)) for peer in peers),
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": size,
        "MASTER_ADDR": peers[0][0],
        "MASTER_PORT": str(peers[0][1]),
    }
    # Left to itself gloo goes by the host's name, which on many desktops stands for a loopback address.
    if device := network_devices.device_with(peers[rank][0]):
        told["GLOO_SOCKET_IFNAME"] = device
    return told


def is_first(assignment: Assignment) -> bool:
    """Tells whether this is rank 0 of a parallel job, or a task of any other kind of job."""
    return not assignment.peers or assignment.key.task == 0
