"""Hears of sleep and shutdown in time to save the guests, keeps the machine awake, and puts it to sleep."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # A watcher imports this package too, and must stay small.
    from harvester_agent.core.events import Event


class Power(Protocol):
    """One operating system's control of sleep. All calls but `close` come from one thread."""

    def keep_awake(self, is_wanted: bool) -> None:
        """Holds off the sleep that comes of idleness. This and the next are called again and again."""

    def delay_sleep(self, is_wanted: bool) -> None:
        """Has a sleep that has begun wait, for as long as the system allows."""

    def suspend(self) -> None:
        """Sees to it that the machine sleeps, or raises an `OSError` that says why not."""

    def close(self) -> None: ...


def of_this_system(post: Callable[["Event"], None], ask_logins: Callable[[bool], bool]) -> Power:
    """`ask_logins` tells each login whether to keep the machine awake, and returns whether one does."""
    if sys.platform == "win32":
        from harvester_agent.power.windows import WindowsPower

        return WindowsPower(post)
    if sys.platform == "darwin":
        from harvester_agent.power.macos import MacPower

        return MacPower()
    from harvester_agent.power.logind import Logind

    return Logind(post, ask_logins)
