"""The scheduler's view of the world: waiting requests, running allocations, and their nodes."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

Amounts = tuple[float, float, float]
"""These are cpus, bytes of memory and GPUs."""


class ResourceRequest(NamedTuple):
    """What a request needs. Requests with equal needs differ only in their age."""

    user: str
    queue: str
    cpus: int
    """The cpus, memory and GPUs are needed on each node."""
    memory_bytes: int = 0
    gpus: int = 0
    time_s: float | None = None
    nodes: int = 1
    priority: int = 0
    resources: tuple[tuple[str, int], ...] = ()
    can_be_saved: bool = False
    shape: Hashable = None
    """Requests of one shape suit the same nodes."""

    def amounts(self, times: float = 1) -> Amounts:
        return times * self.cpus, times * self.memory_bytes, times * self.gpus


class PendingRequest(NamedTuple):
    number: tuple[int, int]
    """This numbers requests in the order of their arrival."""
    queued_at: float
    key: Hashable
    needs: ResourceRequest


@dataclass(eq=False, slots=True)
class Allocation:
    """One node's part of a request that has started."""

    key: Hashable
    needs: ResourceRequest
    node: str
    began_at: float
    can_be_saved: bool = False
    preemptions: int = 0
    """Its task has been preempted this often before."""
    protected_until: float = 0.0
    is_leaving: bool = False
    predicted_s: float | None = None


@dataclass(eq=False)
class Node:
    id: str
    cpus: int
    """The cpus, memory and GPUs are those that are free."""
    memory_bytes: int
    gpus: int

    def has_room_for(self, needs: ResourceRequest) -> bool:
        return needs.cpus <= self.cpus and needs.memory_bytes <= self.memory_bytes and needs.gpus <= self.gpus


class Cluster(Protocol):
    """The owner of the machines.

    It tells the scheduler of every request and allocation that comes or goes.
    """

    @property
    def nodes(self) -> Mapping[str, Node]: ...

    @property
    def open_nodes(self) -> Collection[Node]:
        """Returns the nodes that have a cpu free."""

    @property
    def most_free_cpus(self) -> int:
        """Returns the largest number of cpus that are free on one open node."""

    def nodes_for(self, request: PendingRequest) -> Iterable[Node]:
        """Yields every node that suits the request, and perhaps others. Read no more than are needed."""

    def open_nodes_for(self, request: PendingRequest) -> Iterable[Node]:
        """Does the same for the open nodes, with the most promising first."""

    def suits(self, request: PendingRequest, node: Node) -> bool:
        """Says whether the request could run on the node, once enough others had left."""

    def start(self, request: PendingRequest, nodes: Iterable[Node]) -> Sequence[Node]:
        """Starts the request on some of these nodes, which have room. Returns those, or none if it cannot."""

    def evict(self, allocation: Allocation, why: str, *, by_force: bool) -> None:
        """Preempts an allocation. Without force, it leaves only once it is saved."""
