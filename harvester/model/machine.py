"""What a machine is, and whether it takes guests."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.fields import Amount, Cpus, Gpus, LongText, ShortText

LABELS_MAX = 32

Capability = tuple[ShortText, ShortText]
"""A capability is a name and a value, such as `("Python", "3.12")`. Coordinators only compare them."""
Capabilities = Annotated[tuple[Capability, ...], Meta(max_length=128)]
SAVES_PROCESSES: Capability = ("checkpoint method", "process")
"""A machine that has this capability can save any program, with all of its processes."""
RUNS_IMAGES: Capability = ("environment", "image")
"""A machine that has this capability can give a job a container image as its root."""
HAS_LMOD: Capability = ("environment", "Lmod")
"""A job on a machine that has this capability can load the machine's modules."""


class Availability(StrEnum):
    """Says whether a machine takes guests and, if it does not, the kind of reason."""

    AVAILABLE = "available"
    OWNER = "owner"
    PAUSED = "paused"
    DRAINING = "draining"
    ASLEEP = "asleep"
    LOST = "lost"

    @property
    def is_away(self) -> bool:
        """Says whether no agent is expected to answer there."""
        return self in (Availability.ASLEEP, Availability.LOST)


PYTHON_INDEX = "python"
"""This is the kind of source that Python packages come from."""


class PackageSources(Struct, frozen=True, omit_defaults=True):
    """What a machine can get for itself. Submitters send the rest with their jobs."""

    unreachable: Annotated[tuple[ShortText, ...], Meta(max_length=16)] = ()
    """The machine cannot use its sources of these kinds."""
    python_index: ShortText = ""
    """This is the digest of the address of its index of Python packages."""
    own_packages: ShortText = ""
    """This is the digest of the agent's own packages, which it lends to a job that needs exactly those."""
    conda_mirrors: Annotated[tuple[ShortText, ...], Meta(max_length=16)] = ()
    """These are the digests of the addresses that its settings give to conda's public channels."""


class MachineInfo(Struct, frozen=True):
    """What an agent tells the pool about its machine. The amounts are those that it lends."""

    name: ShortText
    cpus: Cpus
    memory_bytes: Amount
    os: ShortText
    arch: ShortText
    python: ShortText
    dedicated: bool = False
    isolation: ShortText = "none"
    network: bool = False
    gpus: Gpus = 0
    shares: Annotated[tuple[LongText, ...], Meta(max_length=100)] = ()
    """These are the machine's folders that guests see in place."""
    version: ShortText = ""
    """This is the version of Harvester that the agent runs."""
    takes_gangs: bool = True
    capabilities: Capabilities = ()
    """A snapshot can be resumed here only if all that it requires is among these."""
    sources: PackageSources = PackageSources()
    labels: Annotated[tuple[ShortText, ...], Meta(max_length=LABELS_MAX)] = ()
    """The admin gives these. The machine's own coordinator keeps them, and the agent only passes them on."""
    allows_upgrades: bool = False
    """The agent was installed to take signed releases."""
    failing_checks: Annotated[tuple[ShortText, ...], Meta(max_length=32)] = ()
    """These checks of `harvester doctor` failed when the agent last ran them."""

    @property
    def platform(self) -> str:
        return f"{self.os}-{self.arch}"
