"""The part of Harvester that runs inside a job. Importing it loads nothing that Python has not already."""

import os
import sys
from types import SimpleNamespace

from harvester_checkpoint import control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from harvester_checkpoint.runtime.session import Session

_session: "Session | None" = None


def state(**defaults: object) -> SimpleNamespace:
    """Declares the values that carry a job from one machine to the next.

    Returns an object with `defaults` as its attributes or, after a move, with the values that it had at the
    safe point where the job was saved. The script starts again from its top each time, so call this once,
    after imports and class definitions.
    """
    global _session
    values = SimpleNamespace(**defaults)
    process, _, where = os.environ.get(control.VARIABLE, "").partition(":")
    if process != str(os.getppid() if sys.platform == "win32" else os.getpid()):
        return values
    if _session is not None:
        _session.refuse_from_now("harvester.state() was called twice; keep everything in one state")
        return values

    from harvester_checkpoint.runtime.session import Session

    hearing, speaking, folder = where.split(":", 2)
    _session = Session((int(hearing), int(speaking)), folder, sys._getframe(1), values)
    return _session.begin()


def safepoint() -> None:
    """Marks a place where the state is whole, so the job may be saved. Does nothing outside a pool."""
    if _session is not None and (_session.flag[0] or _session.at_start):
        _session.pass_safepoint()
