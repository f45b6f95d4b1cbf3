"""What the reader is told of the submitter and of the pool, since it looks at neither itself."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from harvester.model.modules import Module


@dataclass(frozen=True, kw_only=True)
class Submitter:
    folder: Path
    """This is the current folder, as an absolute path."""
    user: str
    user_id: int
    group_id: int
    host: str
    variables: Mapping[str, str]
    now: float


@dataclass(frozen=True, kw_only=True)
class Pool:
    """What the pool has of the things that a script may name. The default has none of them."""

    queues: Collection[str] = ("default",)
    resources: Collection[str] = ()
    machines: Collection[str] = ()
    modules: Mapping[str, Module] = field(default_factory=dict)
    has_lmod: bool = False
    """Some machine may have Lmod."""
    allows_mail: bool = False
    """The admin has allowed notices to the job's `mail_url`."""
    namesakes: Collection[str] = ()
    """A singleton waits for these, which are its user's unfinished jobs of the same name."""
