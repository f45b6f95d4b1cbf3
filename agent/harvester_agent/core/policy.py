"""The settings by which the agent's core decides."""

from msgspec import Struct


class AgentPolicy(Struct, frozen=True):
    """The limits and times that the admin has set. `docs/pool.md` describes each."""

    idle_after_s: float
    max_load: float
    save_after_s: float
    save_limit_s: float
    grace_s: float
    processes_max: int
    disk_bytes_max: int
    stop_within_s: float = 75.0
    sleep_after_s: float = 300.0
    precopy_bytes_per_s: int = 50 << 20
    """This limits pre-copy while the owner is here. At zero, no guest runs on then to be copied."""
    barred: str = ""
    """If the machine must not lend at all, this says why."""
    sample_every_s: float = 2.0
    """Samples come at least this often while there are guests."""
