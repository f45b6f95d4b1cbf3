"""The settings for sharing a site: its groups, users, queues and counted resources."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from harvester.errors import RequestError
from harvester.formatting.text import suggestion
from harvester.formatting.units import format_duration, format_size
from harvester.model import JobSpec

DEFAULT_QUEUE = "default"
NO_GROUP = ""


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_cpus: float = math.inf
    max_memory: float = math.inf
    max_gpus: float = math.inf

    def exceeded_by(self, cpus: float, memory_bytes: float, gpus: float) -> str | None:
        """Describes the limit that these amounts exceed, if there is one."""
        if cpus > self.max_cpus:
            return f"{self.max_cpus:g} cpus"
        if gpus > self.max_gpus:
            return f"{self.max_gpus:g} GPUs"
        return f"{format_size(int(self.max_memory))} of memory" if memory_bytes > self.max_memory else None


@dataclass(frozen=True, kw_only=True)
class User(Limits):
    weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Group(Limits):
    weight: float = 1.0
    parent: str | None = None
    users: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Queue(Limits):
    """A queue's settings. Its limits apply to each job, and not to the queue's total."""

    weight: float = 1.0
    priority: int = 0
    preempts: bool = False
    max_time: float | None = None
    starve_after: float = 2 * 86400.0
    groups: tuple[str, ...] | None = None
    machines: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Resource:
    count: int | None = None
    command: tuple[str, ...] = ()
    """This command prints how many are free."""


@dataclass(frozen=True, kw_only=True)
class SchedulingConfig:
    """All of a site's settings for scheduling. The admin can reload them while the coordinator runs."""

    scheduler: str = "default"
    fair_share: str = "drf"
    half_life_s: float = 86400.0
    preempt: bool = True
    preempt_after_s: float = 7200.0
    groups: dict[str, Group] = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)
    queues: dict[str, Queue] = field(default_factory=dict)
    resources: dict[str, Resource] = field(default_factory=dict)

    @cached_property
    def queue_by_machine(self) -> dict[str, str]:
        """Maps the name of each machine that belongs to a queue to that queue."""
        return {machine: name for name, queue in self.queues.items() for machine in queue.machines}

    @cached_property
    def _group_by_user(self) -> dict[str, str]:
        return {user: name for name, group in self.groups.items() for user in group.users}

    def queue(self, name: str) -> Queue:
        """Returns a queue's settings.

        A queue that has been removed serves its remaining jobs as a plain one.
        """
        return self.queues.get(name, _PLAIN_QUEUE)

    def user(self, name: str) -> User:
        return self.users.get(name) or self.users.get("*", _PLAIN_USER)

    def group_of(self, user: str) -> str | None:
        return self._group_by_user.get(user)

    def groups_of(self, user: str) -> list[str]:
        """Returns the user's group and the groups above it, outermost first."""
        groups = []
        group = self._group_by_user.get(user)
        while group is not None:
            groups.append(group)
            group = self.groups[group].parent
        return groups[::-1]

    def limits_on(self, user: str, queue: str) -> dict[str, Limits]:
        """Returns the limits on a user's job, each under the words that introduce it in a message."""
        own: dict[str, Limits] = {
            f"the queue {queue} allows a job": self.queue(queue),
            "your quota is": self.user(user),
        }
        return own | {f"the quota of {group} is": self.groups[group] for group in self.groups_of(user)}

    def check(self, user: str, spec: JobSpec) -> None:
        """Refuses a job that these rules would never let start."""
        name = spec.queue
        queue = self.queue(spec.queue)
        groups = self.groups_of(user)
        if name != DEFAULT_QUEUE and name not in self.queues:
            raise RequestError(
                f"there is no queue {name!r}; {suggestion(name, {DEFAULT_QUEUE, *self.queues})}"
            )
        if queue.groups is not None and set(groups).isdisjoint(queue.groups):
            raise RequestError(
                f"the queue {name} is only for {', '.join(queue.groups) or 'nobody'}; choose another"
            )
        if queue.max_time and spec.time_s and spec.time_s > queue.max_time:
            raise RequestError(f"the queue {name} allows {format_duration(queue.max_time)}; lower --time")
        for whose, each in self.limits_on(user, name).items():
            if limit := each.exceeded_by(
                *(spec.nodes * one for one in (spec.cpus, spec.memory_bytes, spec.gpus))
            ):
                raise RequestError(f"{whose} {limit}, and this one needs more")
        for resource, count in spec.resources.items():
            if resource not in self.resources:
                hint = suggestion(resource, self.resources) if self.resources else "this pool counts none"
                raise RequestError(f"there is no resource {resource!r}; {hint}")
            if (most := self.resources[resource].count) is not None and count > most:
                raise RequestError(f"the pool has {most} of {resource}, and the job asks for {count}")


_PLAIN_QUEUE = Queue()
_PLAIN_USER = User()
