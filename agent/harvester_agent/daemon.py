"""The agent's loop: events from every thread go to the core, and its actions are carried out at once."""

import contextlib
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harvester.errors import Cause, Refusal
from harvester.member import Membership, home_id
from harvester.model import MachineInfo, RunKey
from harvester.settings import AgentSettings
from harvester.views import GuestView, StatusView
from harvester_agent import clock
from harvester_agent.core import events
from harvester_agent.core.agent import Agent
from harvester_agent.core.desk import Rules
from harvester_agent.core.events import Action, Event
from harvester_agent.guests import workspace
from harvester_agent.guests.guest import Guest, Host
from harvester_agent.guests.locker import Locker
from harvester_agent.guests.premises import Premises
from harvester_agent.guests.workspace import Workspace
from harvester_agent.link import Link
from harvester_agent.pause import PauseFile
from harvester_agent.reception import Reception
from harvester_agent.sensors import choice, load, space
from harvester_agent.sensors.sensor import SensorThread

_SAMPLE_S = 1.0
_CLOSE_SAMPLE_S = 0.25
_WAIT_S_MAX = 3.0
_CLEAR_UP_S = 5.0

_log = logging.getLogger(__name__)


class Daemon:
    def __init__(
        self,
        data: Path,
        membership: Membership,
        machine: MachineInfo,
        premises: Premises,
        settings: AgentSettings,
    ) -> None:
        rules = _rules(settings, machine)
        self._reserve_disk_bytes = settings.reserve_disk
        homes = {home_id(membership.coordinator_key): membership.endpoint}
        self._core = Agent(machine, rules, homes, boot=os.urandom(8).hex(), now=clock.now())
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._host = Host(machine, premises, homes, self.post)
        self._guests: dict[RunKey, Guest] = {}
        self._clearing: list[threading.Thread] = []
        self._refusal: Refusal | None = None
        self._told: tuple[str, str] | None = None
        self._load = load.LoadMeter()
        period_s = min(_SAMPLE_S, max(0.05, rules.idle_after_s / 2))
        chosen = [] if machine.dedicated else choice.choose(settings.sensors, self.post)
        self._sensors = [SensorThread(sensor, period_s) for sensor in chosen]
        _log.info("watching for the owner with: %s", ", ".join(sensor.name for sensor in chosen) or "nothing")
        for sensor in self._sensors:
            sensor.has_looked.wait(_SAMPLE_S)

        # The first report must know of the pause, and of every run that outlived the last agent.
        pause_file = PauseFile(data)
        if paused := pause_file.recall():
            self.post(paused)
        self._sample()
        self._recover()
        self._links = {
            home: Link(home, endpoint, self.post, self._refused) for home, endpoint in homes.items()
        }
        Reception(data, pause_file, self._ask)

    def post(self, event: Event) -> None:
        """From any thread, or a signal handler."""
        self._calls.put(partial(self._handle, event))

    def run(self) -> None:
        threading.Thread(target=self._keep_sampling, name="sampler", daemon=True).start()
        while not self._core.may_exit:
            wait_s = min(max(0.0, self._core.next_deadline() - clock.now()), _WAIT_S_MAX)
            try:
                call = self._calls.get(timeout=wait_s)
            except queue.Empty:
                call = partial(self._handle, events.Tick())
            call()
        for thread in self._clearing:
            thread.join(_CLEAR_UP_S)
        if self._refusal:
            raise self._refusal
        _log.info("stopped")

    def _handle(self, event: Event) -> None:
        for action in self._core.handle(event, clock.now()):
            self._carry_out(action)
        for sensor in self._sensors:
            sensor.watch_closely(self._core.needs_close_watch)
        self._log_news(event)

    def _carry_out(self, action: Action) -> None:
        match action:
            case events.Send(home, report):
                self._links[home].send(report)
            case events.Fetch(assignment, gpus):
                self._guests[assignment.key] = Guest(assignment, self._host, gpus)
                self._guests[assignment.key].fetch()
            case events.Discard(key):
                if guest := self._guests.pop(key, None):
                    self._clearing = [*filter(threading.Thread.is_alive, self._clearing), guest.discard()]
            case events.RunAction(key):
                self._guests[key].carry_out(action)

    def _keep_sampling(self) -> None:
        """On a thread of its own, because measuring a large guest is slow and a freeze must not wait."""
        try:
            while True:
                time.sleep(_CLOSE_SAMPLE_S if self._guests else _SAMPLE_S)
                self._sample()
        finally:
            self.post(events.Stopping())  # An agent that cannot watch must not lend.

    def _sample(self) -> None:
        guests = dict(self._guests)
        disk_is_short = space.is_short(workspace.ROOT, self._reserve_disk_bytes)
        tended = {key: guest.tend((), disk_is_short=disk_is_short) for key, guest in guests.items()}
        lent_gpus = {index for guest in guests.values() for index in guest.gpus}
        sample = events.Sampled(
            sensors=tuple(sensor.health for sensor in self._sensors),
            foreign_cores=self._load.foreign_cores(math.fsum(cpu_s for cpu_s, _ in tended.values())),
            memory_is_short=load.memory_is_short(self._host.machine.memory_bytes),
            disk_is_short=disk_is_short,
            owners_gpus=self._host.premises.gpus.in_the_owners_use(lent_gpus),
            usage={key: usage for key, (_, usage) in tended.items()},
        )
        self.post(sample)

    def _recover(self) -> None:
        for locker in Locker.all_in(self._host.premises.lockers):
            with contextlib.suppress(OSError):
                Workspace(locker.key).remove()
            if locker.key.home in self._host.homes and (legacy := locker.recall()):
                self._guests[locker.key] = Guest(legacy.assignment, self._host)
                self.post(events.Recovered(legacy))
            else:
                locker.remove()

    def _refused(self, home: str, refusal: Refusal) -> None:
        self._refusal = refusal
        if refusal.cause is Cause.REVOKED:
            self.post(events.Dismissed(home))
        self.post(events.Stopping())

    def _ask(self, event: Event) -> StatusView:
        """From another thread: the status once an event has been dealt with."""
        answers: queue.SimpleQueue[StatusView] = queue.SimpleQueue()
        self.post(event)
        self._calls.put(lambda: answers.put(self._status()))
        return answers.get()

    def _status(self) -> StatusView:
        runs = (run for run in self._core.runs.values() if run.is_active)
        return StatusView(
            self._core.machine.name,
            *self._core.availability(),
            guests=[GuestView(run.key.job, run.assignment.user, run.spec.name, run.state) for run in runs],
            connected=all(link.is_connected for link in self._links.values()),
            connection="; ".join(link.condition for link in self._links.values()),
        )

    def _log_news(self, event: Event) -> None:
        if (availability := self._core.availability()) != self._told:
            self._told = availability
            _log.info("%s: %s", *availability)
        match event:
            case events.Fetched(key):
                _log.info("job %s has arrived", key)
            case events.SaveFailed(key, why) | events.Unshippable(key, _, why):
                _log.warning("job %s could not be saved: %s", key, why)
            case events.Ended(key, ending):
                _log.info("job %s has ended: %s %s", key, ending.by, ending.detail)


def _rules(settings: AgentSettings, machine: MachineInfo) -> Rules:
    is_exposed = machine.isolation == "none" and settings.isolation != "none" and not machine.dedicated
    return Rules(
        idle_after_s=settings.idle_after,
        max_load=settings.max_load,
        save_after_s=settings.save_after,
        save_limit_s=settings.save_limit,
        grace_s=settings.grace,
        processes_max=settings.max_processes,
        disk_bytes_max=settings.max_disk,
        barred="guests cannot be isolated here; install bubblewrap, or set --isolation none"
        if is_exposed
        else "",
    )
