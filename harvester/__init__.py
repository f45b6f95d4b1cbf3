"""Harvester runs jobs on a lab's idle desktops.

The names in `__all__`, `harvester.dask.Cluster` and `import harvester.joblib` are the whole public interface.
"""

from harvester.version import __version__ as __version__
from harvester_checkpoint.runtime import adapter, safepoint, state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from harvester.executor import Executor

__all__ = ["Executor", "adapter", "safepoint", "state"]


def __getattr__(name: str) -> object:
    """Imports the executor on its first use, so that a job loads no networking code."""
    if name != "Executor":
        raise AttributeError(f"module 'harvester' has no attribute {name!r}")
    from harvester.executor import Executor

    return Executor
