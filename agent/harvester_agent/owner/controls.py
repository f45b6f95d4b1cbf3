"""Carries out the owner's requests, and publishes the status that the owner sees."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.ipc import messages
from harvester_agent import clock
from harvester_agent.core import events
from harvester_agent.core.events import Event
from harvester_agent.owner.login_choices import LoginChoices
from harvester_agent.owner.pause import Pause, PauseFile, paused_for
from harvester_agent.owner.rule_monitor import RuleMonitor
from harvester_agent.owner.rules import OwnerRules
from harvester_agent.owner.status import AgentStatus
from harvester_agent.sensors import login


class Controls:
    """Turns requests from the local socket into events for the agent's core, and stores what must last."""

    def __init__(
        self,
        folder: Path,
        owner_rules: OwnerRules,
        post: Callable[[Event], None],
        status: Callable[[], AgentStatus],
    ) -> None:
        self.status = status
        """This returns the status once every event that has been posted has been handled."""
        self.followers = 0
        self._owner_rules = owner_rules
        self._post = post
        self._vetoes = RuleMonitor(owner_rules)
        self._veto: object = None
        self._pause_file = PauseFile(folder)
        self._status_changed = threading.Condition()
        self._latest: AgentStatus | None = None
        self._choosing = threading.Lock()
        self._logins = LoginChoices(folder)
        self._drop_ended_logins()
        if paused := self._pause_in_force():
            post(paused)
        if self._logins.rules:
            self._announce_lent()

    def review(self) -> None:
        """Ends what was chosen by logins that have ended, and checks whether a rule forbids lending now."""
        # Somebody else may be writing to a slow disk, and the samples must not wait for that.
        if self._logins.are_any and self._choosing.acquire(blocking=False):
            try:
                if self._drop_ended_logins():
                    self._announce_pause()
                    self._announce_lent()
            finally:
                self._choosing.release()
        self._apply_rules()

    def _apply_rules(self) -> None:
        with self._vetoes.lock:
            if (veto := self._vetoes.look()) != self._veto:
                self._veto = veto
                self._post(events.Vetoed(veto))

    def obey(self, request: messages.ToAgent, at_screen: login.Login | None = None) -> None:
        """Carries out a request. `at_screen` is the caller's login, if that is at the machine's screen."""
        with self._choosing:
            if isinstance(request, messages.Clear):
                self._post(events.EvictAllRequested())
            elif at_screen and self._owner_rules.settings.shared_desktop:
                self._choose_for_login(request, at_screen.identity)
            else:
                self._choose_for_good(request)

    def publish(self, status: AgentStatus) -> None:
        if status != self._latest:
            with self._status_changed:
                self._latest = status
                self._status_changed.notify_all()

    def follow(self) -> Iterator[AgentStatus]:
        with self._status_changed:
            self.followers += 1
        try:
            while True:
                yield (told := self.status())
                with self._status_changed:
                    if self._latest == told:
                        self._status_changed.wait(messages.FOLLOW_S)
        finally:
            with self._status_changed:
                self.followers -= 1

    def _choose_for_good(self, request: messages.ToAgent) -> None:
        match request:
            case messages.Pause(duration_s):
                self._post(paused_for(duration_s))  # Freeze first: the disk may be slow, or full.
                self._pause_file.remember(duration_s)
                self._announce_pause()
            case messages.Resume():
                self._pause_file.forget()
                self._logins.drop_pause()
                self._announce_pause()
            case messages.SetRule(name, value):
                self._owner_rules.choose(name, value)
                self._announce_rules()
            case messages.ResetRules():
                self._owner_rules.reset()
                self._logins.drop_rules(self._logins.rules)
                self._announce_rules()
        self._logins.save()

    def _choose_for_login(self, request: messages.ToAgent, chooser: str) -> None:
        match request:
            case messages.Pause(duration_s):
                self._logins.set_pause(chooser, Pause(time.time(), duration_s))
                self._announce_pause()
            case messages.Resume():
                if (lasting := self._pause_file.recall()) and lasting.until > clock.now():
                    raise HarvesterError(
                        "root has paused this shared desktop; `sudo harvester resume` ends that"
                    )
                self._logins.drop_pause()
                self._announce_pause()
            case messages.SetRule(name, value):
                self._logins.set_rule(chooser, self._owner_rules.check(name, value), value)
                self._announce_rules()
            case messages.ResetRules():
                self._logins.drop_rules(self._logins.rules)
                self._announce_rules()
        self._logins.save()

    def _drop_ended_logins(self) -> bool:
        present = login.logins() if self._logins.are_any else None
        if not self._logins.keep_only([each.identity for each in present or ()]):
            return False
        # If they stay in the file, they are dropped again after a restart.
        with contextlib.suppress(OSError):
            self._logins.save()
        return True

    def _pause_in_force(self) -> events.Paused | None:
        pauses = (self._pause_file.recall(), self._logins.pause.as_event() if self._logins.pause else None)
        return max(filter(None, pauses), key=lambda paused: paused.until, default=None)

    def _announce_pause(self) -> None:
        self._post(self._pause_in_force() or events.Resumed())

    def _announce_lent(self) -> None:
        self._owner_rules.overlay(self._logins.rules)
        lent = self._owner_rules.view
        self._post(events.Resized(lent.cpus, lent.memory_bytes))

    def _announce_rules(self) -> None:
        self._announce_lent()
        self._apply_rules()
