"""One round of asking, of a site's machines or of other sites, as the information policy calls for it."""

import math
from collections.abc import Iterable

from harvester_coordinator.policies import Information

_PATIENCE_S = 1.0


class Poll:
    def __init__(self, information: Information) -> None:
        self.unanswered: set[str] = set()
        self.need_is_new = False
        self._information = information
        self._begun_at = -math.inf

    def is_due(self, now: float, *, in_need: bool) -> bool:
        return not self.is_awaited(now) and self._information.polls(
            now - self._begun_at, in_need=in_need, need_is_new=self.need_is_new
        )

    def begin(self, asked: Iterable[str], now: float) -> None:
        self.unanswered, self._begun_at, self.need_is_new = set(asked), now, False

    def is_awaited(self, now: float) -> bool:
        """Whether decisions wait for more answers."""
        is_open = bool(self.unanswered) and now < self._begun_at + _PATIENCE_S
        return is_open and self._information.trusts_only_answers
