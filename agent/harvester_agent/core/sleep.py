"""Decides when guests keep the machine awake, when it may be woken, and when it goes back to sleep.

The agent puts a machine to sleep only if it would be asleep but for the pool: the pool has woken it, or
guests have kept it awake for longer than it takes to fall asleep by itself. Any input from the owner ends
that, and leaves the matter to the desktop's own timer.
"""

import math
from collections.abc import Sequence
from itertools import groupby

from harvester.config.hours import Hours
from harvester.model.fields import SECONDS_MAX
from harvester.model.power import WEEK_S, WINDOWS_MAX, SleepNotice
from harvester_agent.core import events
from harvester_agent.core.availability import AvailabilityTracker
from harvester_agent.core.policy import AgentPolicy

_NEXT_GUEST_S = 5.0
"""The machine stays awake this long for the next guest, since a desktop's timer may be overdue."""
_INPUT_OF_WAKING_S = 3.0
"""Desktops reset their idle counters on waking, so input this soon after it is not the owner's."""
_OWN_IDLE_S_MIN = 300.0
"""A sleep that comes sooner than this after the last input is taken to be the owner's own doing."""
_OWN_IDLE_SLACK_S = 120.0


class SleepControl:
    def __init__(self, policy: AgentPolicy, tracker: AvailabilityTracker, now: float) -> None:
        self.conditions = events.PowerConditions()
        self.is_wakeable = False
        """The coordinator may wake this machine. Only then is it told when the machine lends."""
        self.keeps_awake = False
        self.notice: SleepNotice | None = None
        """This is set while the machine sleeps, or is about to."""
        self._policy = policy
        self._tracker = tracker
        self._local_offset_s = 0.0
        self._agreed_to_be_woken = False
        """The machine's last sleep began with an offer to be woken. No other is ended by the pool."""
        self._woke_at = now
        self._needed_until = -math.inf
        self._held_at = -math.inf
        self._waits_since = -math.inf
        self._last_quiet_s = math.inf
        self._own_idle_s = math.inf
        """The machine has been seen to fall asleep by itself after this long without input."""
        self._awake_for_the_pool_since: float | None = None
        self._has_guests = False

    def set_policy(self, policy: AgentPolicy) -> None:
        self._policy = policy

    def set_clock(self, local_s: float, now: float) -> None:
        self._local_offset_s = local_s - now

    def note_sleeping(self, now: float) -> None:
        quiet_s = now - self._last_input_at
        if quiet_s >= _OWN_IDLE_S_MIN and not self._has_interfered:
            # One sleep may have been a closed lid, but a timer takes the same time again.
            if abs(quiet_s - self._last_quiet_s) <= _OWN_IDLE_SLACK_S:
                self._own_idle_s = max(quiet_s, self._last_quiet_s)
            self._last_quiet_s = quiet_s
        self._awake_for_the_pool_since = None
        self.notice = self._notice_at(now)
        self._agreed_to_be_woken = bool(self.notice.windows)

    def note_woke(self, now: float) -> None:
        self.notice = None
        self._woke_at = now

    def note_woken_by_the_pool(self) -> None:
        settled_at = self._woke_at + _INPUT_OF_WAKING_S
        is_news = self._awake_for_the_pool_since is None and not self.notice
        if is_news and self._agreed_to_be_woken and self._last_input_at <= settled_at:
            self._awake_for_the_pool_since = settled_at
            # Some systems go back to sleep within two minutes if nobody is there.
            ready_at = self._woke_at + self._policy.idle_after_s
            self._needed_until = max(self._needed_until, ready_at + _NEXT_GUEST_S)

    def review(self, now: float, *, has_guests: bool, is_working: bool) -> bool:
        """Brings `keeps_awake` up to date, and returns whether the machine must be put to sleep now."""
        since = self._awake_for_the_pool_since
        if since is not None and self._last_input_at > since:
            self._awake_for_the_pool_since = None
            self._needed_until = -math.inf
        if is_working:
            self._needed_until = math.inf
        elif has_guests or (self._needed_until == math.inf and not self._tracker.is_available(now)):
            self._needed_until = -math.inf
        elif self._needed_until == math.inf:
            self._needed_until = now + _NEXT_GUEST_S
        elif self._awake_for_the_pool_since is None and not self._tracker.is_available(now):
            self._needed_until = -math.inf
        self._review_own_idle_time(now)
        if self._has_guests or self.keeps_awake or self.conditions.has_busy_program:
            self._waits_since = now
        self._has_guests = has_guests
        self.keeps_awake = self.conditions.may_keep_awake and not self.notice and now < self._needed_until
        if now < self._sleep_at:
            return False
        self._waits_since = now  # If the system declines, it is asked again after as long a wait.
        return True

    @property
    def plans_to_sleep(self) -> bool:
        return self._sleep_at < math.inf

    def deadlines(self) -> list[float]:
        return [self._needed_until, self._sleep_at]

    @property
    def _sleep_at(self) -> float:
        if self._awake_for_the_pool_since is None or self._has_guests or self.keeps_awake:
            return math.inf
        quiet_since = max(self._tracker.last_use_at, self._woke_at, self._waits_since)
        return quiet_since + self._policy.sleep_after_s

    @property
    def _last_input_at(self) -> float:
        return max(self._tracker.last_input_at, self._woke_at)

    @property
    def _has_interfered(self) -> bool:
        """Says whether the agent has had a hand in the machine's sleep since the last input."""
        return self._awake_for_the_pool_since is not None or self._held_at > self._last_input_at

    def _review_own_idle_time(self, now: float) -> None:
        overdue_s = now - self._last_input_at - self._own_idle_s
        if self.keeps_awake:
            self._held_at = now
            if overdue_s >= 0 and self._awake_for_the_pool_since is None and not self.notice:
                self._awake_for_the_pool_since = now
        elif overdue_s > _OWN_IDLE_SLACK_S and not (self._has_interfered or self.notice):
            self._own_idle_s = math.inf  # Its timer has been changed.

    def _notice_at(self, now: float) -> SleepNotice:
        paused_for_s = max(0.0, self._tracker.paused_until - now)
        is_barred = self._tracker.is_barred or self.conditions.has_busy_program
        is_willing = self.conditions.may_keep_awake and not is_barred
        if not (self.is_wakeable and is_willing and paused_for_s <= SECONDS_MAX):
            return SleepNotice()
        local_s = now + self._local_offset_s
        windows = _coming_week(self.conditions.hours, local_s)
        return SleepNotice(windows[:WINDOWS_MAX], paused_for_s, self._policy.idle_after_s, local_s % WEEK_S)


def _coming_week(hours: Sequence[Hours], local_s: float) -> tuple[tuple[float, float], ...]:
    """Returns the times in the next seven days that all of these hours allow, in seconds from now."""
    week_min = WEEK_S // 60
    allowed = set(range(week_min))
    for each in hours:
        allowed &= {
            minute % week_min for start, length in each.spans for minute in range(start, start + length)
        }
    this_minute, past_s = divmod(int(local_s), 60)
    windows = []
    for is_allowed, run in groupby(range(week_min + 1), lambda n: (this_minute + n) % week_min in allowed):
        if is_allowed:
            minutes = list(run)
            windows.append((max(0.0, 60.0 * minutes[0] - past_s), 60.0 * (minutes[-1] + 1) - past_s))
    return tuple(windows)
