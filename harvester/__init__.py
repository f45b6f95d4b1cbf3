"""Harvester runs jobs on a lab's idle desktops.

The names in `__all__` are the whole public Python interface. Every submodule is internal.
"""

from harvester.version import __version__ as __version__
from harvester_checkpoint.runtime import adapter, safepoint, state

__all__ = ["adapter", "safepoint", "state"]
