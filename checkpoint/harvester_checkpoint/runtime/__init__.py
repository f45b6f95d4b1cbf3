"""Holds the functions that a job calls. Importing this loads nothing that Python has not loaded already."""

from __future__ import annotations

import sys
from types import SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from harvester_checkpoint.runtime.session import Session

_session: Session | None = None
adapters: dict[type | str, tuple[Callable[..., object], Callable[[Any], object]]] = {}
before_state: list[Callable[[], None]] = []


def state(**defaults: object) -> SimpleNamespace:
    """Declares the values that carry a job from one machine to the next.

    Returns an object with `defaults` as its attributes or, after a move, with the values that it had at the
    safe point where the job was saved. The script starts again from its top each time, so call this once,
    after imports and class definitions.
    """
    from harvester_checkpoint.runtime import agent_channel

    global _session
    values = SimpleNamespace(**defaults)
    if (to_agent := agent_channel.to_agent()) is None:
        return values
    if _session is not None:
        _session.refuse_from_now("harvester.state() was called twice; keep everything in one state")
        return values
    while before_state:
        before_state.pop()()

    from harvester_checkpoint.runtime.session import Session

    _session = Session(to_agent, sys._getframe(1), values)
    return _session.begin()


def safepoint() -> None:
    """Marks a place where the state is whole, so the job may be saved. Does nothing outside a pool."""
    if _session is not None and (_session.flag[0] or _session.is_counting):
        _session.pass_safepoint()


def check_python() -> None:
    """Raises under a Python that is too old to write a checkpoint, as that of a container image may be."""
    if sys.version_info < (3, 11):  # noqa: UP036
        raise RuntimeError("saving a script's variables takes Python 3.11 or later")


def adapter(target: type | str, save: Callable[..., object], restore: Callable[[Any], object]) -> None:
    """Lets a script that is saved by its frames carry something that it otherwise could not.

    For a class, `save(instance)` returns a value, and after a move `restore(value)` returns a new instance.
    For a package's name, `save()` returns all of that library's state, and `restore(value)` puts it back once
    the library has been imported again. If `save` raises, that checkpoint is refused with its message.
    """
    if not (isinstance(target, type | str) and callable(save) and callable(restore)):
        raise TypeError("harvester.adapter() takes a class or a package's name, and two functions")
    adapters[target] = save, restore
