"""Tries one safe point after another, until a snapshot is taken or it is time to say why none can be."""

import contextlib
import math
import sys
import time
from types import FrameType
from typing import TYPE_CHECKING

from harvester_checkpoint import control
from harvester_checkpoint.frames import snapshot
from harvester_checkpoint.frames.refusal import Lasting, NotHere, Unsavable
from harvester_checkpoint.frames.stack.folds import InTheCopy

if TYPE_CHECKING:
    from harvester_checkpoint.frames.job import Job

_TRIES_WANTED = 15
_PATIENCE_S = 1.0
"""After `_TRIES_WANTED` refusals, the search ends once the job itself has run for this long."""
_PATIENCE_S_MAX = 10.0
"""After fewer refusals, it ends once the job itself has run for this long."""
_SHARE_OF_LIMIT = 0.9
_PAUSE_S_MIN = 0.02
_GAP_S_MAX = 2.0
"""A longer gap between two lines is not counted, since the job was probably frozen."""

Outcome = tuple[str, str, float]
"""The message for the agent, its reason, and the time for which the job was kept from its work."""


class SafePointSearch:
    """The search for a safe point that answers one request for a checkpoint."""

    def __init__(self, job: "Job") -> None:
        self.reason = ""
        self._job = job
        self._seen_at = time.monotonic()
        self._tries = 0
        self._trying_s = 0.0
        self._ran_s = 0.0
        self._present_try_s = 0.0
        """The present try has taken this long by the clock, up to `_looked_at`."""
        self._looked_at = 0.0
        self._again_at: dict[tuple[object, int], float] = {}

    def try_at(self, frame: FrameType) -> Outcome | None:
        """Tries to save at this frame's line. Returns the message for the agent, or None to keep trying."""
        with contextlib.suppress(InTheCopy):
            return self._try_at(frame)
        return None

    def _try_at(self, frame: FrameType) -> Outcome | None:
        place = (frame.f_code.co_filename, frame.f_lineno)
        now = time.monotonic()
        self._ran_s = self._ran_s + min(now - self._seen_at, _GAP_S_MAX)
        self._seen_at = now
        if now < self._again_at.get(place, -math.inf):
            return None
        began = time.process_time()
        refusal = self._try(frame, force=False)
        if not isinstance(refusal, Unsavable):
            return *refusal, self._trying_s + time.monotonic() - now
        self._trying_s = self._trying_s + time.process_time() - began
        self._seen_at = time.monotonic()
        self._again_at[place] = self._seen_at + max(_PAUSE_S_MIN, self._trying_s)
        is_only_late = isinstance(refusal, NotHere)
        if refusal.what and not (is_only_late and self._tries):
            self.reason = f"at {place[0].removeprefix(self._job.folders[0])} line {place[1]}, {refusal}"
        if not is_only_late:
            self._tries += 1
        return self._give_up(frame) if isinstance(refusal, Lasting) or self._has_tried_enough else None

    def _give_up(self, frame: FrameType) -> Outcome | None:
        if self._job.channel.config.frames == control.FORCED_FRAMES and self._time_left_s() > 0:
            if not isinstance(forced := self._try(frame, force=True), Unsavable):
                return *forced, self._trying_s + time.monotonic() - self._seen_at
            if isinstance(forced, NotHere) and not self._is_out_of_time:
                return None
            if not isinstance(forced, NotHere) and forced.what not in self.reason:
                self.reason = f"{self.reason.partition(';')[0]}, and {forced}"
        return control.REFUSED, self.reason or "it reached no safe point", self._trying_s

    @property
    def _has_tried_enough(self) -> bool:
        patience_s = _PATIENCE_S if self._tries >= _TRIES_WANTED else _PATIENCE_S_MAX
        return self._is_out_of_time or (self._tries > 0 and self._ran_s >= patience_s)

    @property
    def _is_out_of_time(self) -> bool:
        return self._ran_s + self._trying_s >= _SHARE_OF_LIMIT * self._job.channel.config.save_limit_s

    def _time_left_s(self) -> float:
        """Returns how long the present try may go on, if the agent is to hear its outcome in time."""
        now = time.monotonic()
        self._present_try_s += min(now - self._looked_at, _GAP_S_MAX)
        self._looked_at = now
        return _SHARE_OF_LIMIT * self._job.channel.config.save_limit_s - self._present_try_s

    def _try(self, frame: FrameType, *, force: bool) -> tuple[str, str] | Unsavable:
        self._present_try_s = 0.0
        self._looked_at = time.monotonic()
        try:
            with self._job.imports.for_ourselves() as circumstances:
                return snapshot.take(
                    self._job,
                    frame,
                    circumstances,
                    force=force,
                    is_doubtful=self._tries > 0,
                    time_left=self._time_left_s,
                )
        except Unsavable as refusal:
            # The frames of these exceptions hold the job's objects.
            refusal.__context__ = None
            refusal.__cause__ = None
            return refusal.with_traceback(None)
        except RecursionError:
            return NotHere(f"it is near its recursion limit of {sys.getrecursionlimit()}", "raise that")
        except Exception as error:  # Whatever goes wrong here, the job runs on.
            return Unsavable(f"saving failed with {error!r}")
