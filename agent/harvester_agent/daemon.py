"""The agent's loop: events from every thread go to the core, and its actions are carried out at once."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.redaction import redact
from harvester.host import paths, service
from harvester.ipc.messages import Status
from harvester.membership import address_book
from harvester.membership.member import MemberFolder
from harvester.model import AttemptKey, Availability, EndReason, MachineInfo, Site, home_id
from harvester.model.central_settings import SettingValues
from harvester.model.views import Finding, GuestView, StatusView
from harvester.protocol.messages import Checkup, StreamOffer
from harvester_agent import clock, power
from harvester_agent.control_connection import ControlConnection
from harvester_agent.core import actions, events
from harvester_agent.core.actions import Action
from harvester_agent.core.agent import Agent
from harvester_agent.core.events import Event
from harvester_agent.core.reasons import LendingStatus
from harvester_agent.doctor import checks, waking
from harvester_agent.doctor.monitor import CheckMonitor, findings_of
from harvester_agent.environments.source_monitor import SourceMonitor
from harvester_agent.isolation import detect
from harvester_agent.owner.central_settings import CentralSettings
from harvester_agent.owner.controls import Controls
from harvester_agent.owner.cpu_time_file import CpuTimeFile
from harvester_agent.owner.idle_history_file import IdleHistoryFile
from harvester_agent.owner.rules import OwnerRules, policy_of
from harvester_agent.owner.server import LocalServer
from harvester_agent.owner.status import AgentStatus
from harvester_agent.power.conditions import ConditionMonitor
from harvester_agent.power.worker import PowerWorker
from harvester_agent.processes.cpu_share import CpuShare
from harvester_agent.runner.attempt_runner import AgentContext, AttemptRunner
from harvester_agent.runner.attempt_store import AttemptStore
from harvester_agent.runner.cache.data_cache import DataCache
from harvester_agent.runner.host_config import HostConfig
from harvester_agent.runner.workspace import Workspace
from harvester_agent.sampler import Sampler
from harvester_agent.sampling_loop import SamplingLoop
from harvester_agent.sensors.manager import SensorManager
from harvester_agent.upgrade.folder import UpgradeFolder

_WAIT_S_MAX = 3.0
"""A wait leaves out the time that the machine sleeps, and on Windows no signal ends it."""
_RESTING_WAIT_S_MAX = 30.0
_CLEAR_UP_S = 5.0

_log = logging.getLogger(__name__)


class Daemon:
    """The agent's shell. Only its main thread calls the core, and other threads reach that through `post`."""

    def __init__(
        self,
        folder: MemberFolder,
        data: Path,
        machine: MachineInfo,
        host_config: HostConfig,
        owner_rules: OwnerRules,
        central: CentralSettings,
    ) -> None:
        settings = owner_rules.settings
        membership = folder.membership()
        self._membership = membership
        self._home = home_id(membership.coordinator_key)
        self._data = data
        self._sites = {site.id: site for site in address_book.read(data)}
        self._written_sites = list(self._sites.values())
        homes = {name: membership.endpoint_at(site) for name, site in self._sites.items()}
        homes[self._home] = membership.endpoint
        self._folder = folder
        self._rules = owner_rules
        self._cpu_time = CpuTimeFile(data)
        is_exposed = detect.is_exposed(machine.isolation, settings)
        self._barred = f"guests cannot be isolated here; {detect.CURE}" if is_exposed else ""
        rules = policy_of(settings, self._barred)
        self._central = central
        self._configuring: threading.Thread | None = None
        self._history_file = IdleHistoryFile(data)
        boot = os.urandom(8).hex()
        self._core = Agent(machine, rules, self._home, boot, clock.now(), self._history_file.record)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._cache = DataCache(
            data / "data",
            paths.WORKSPACES,
            settings.cache_size,
            settings.reserve_disk,
            lambda hints: self.post(events.CacheChanged(hints)),
        )
        self._context = AgentContext(machine, host_config, homes, self.post, self._cache)
        self._runners: dict[AttemptKey, AttemptRunner] = {}
        self._clearing: dict[threading.Thread, AttemptKey | None] = {}
        self._refusal: RequestError | None = None
        self._told: LendingStatus | None = None
        self._sensors = SensorManager(
            () if machine.dedicated else settings.sensors, settings.idle_after, self.post
        )
        self._cpu_share = CpuShare(host_config.cgroups)
        self._power = PowerWorker(power.of_this_system(self.post, self._sensors.ask_to_keep_awake))
        self._power_conditions = ConditionMonitor(owner_rules, self.post)
        self._sampler = Sampler(self._sensors, host_config.gpus, self._cache, settings.reserve_disk)
        self._sampling = SamplingLoop(self._sensors, self._sample, self._keep_records)
        _log.info("watching for the owner with: %s", ", ".join(self._sensors.working()) or "nothing")

        # The first report must know of the pause, the rules, and every attempt that outlived the last agent.
        self._controls = Controls(data, owner_rules, self.post, self._await_status)
        self._checks = CheckMonitor(partial(self._check_the_machine, in_detail=False), self.post)
        self.post(self._reconfigured())
        self._sample()
        self._recover()
        self._sources = SourceMonitor(
            host_config.environments, lambda sources: self.post(events.SourcesChecked(sources))
        )
        if not os.environ.get(service.PRIVATE_POOL):  # Its only submitter has the same sources.
            self._sources.start()
        server = LocalServer(self._controls, self._sensors, self._sampling.refresh, self._examine)
        server.open(paths.socket_of(folder.path), for_everyone=False)
        if settings.socket:
            server.open(settings.socket, for_everyone=True)
        if machine.allows_upgrades:
            self._follow_rollouts()
        self._connections = {self._home: self._connect(self._home)}

    def post(self, event: Event) -> None:
        """Hands an event to the core. Any thread or a signal handler may call it."""
        self._calls.put(partial(self._handle, event))

    def run(self) -> None:
        # An agent that cannot watch must not lend.
        self._sampling.start(on_failure=lambda: self.post(events.Stopping()))
        while not self._core.may_exit:
            wait_s = max(0.0, self._core.next_deadline() - clock.now())
            is_resting = self._sensors.is_resting and not self._runners and sys.platform != "win32"
            wait_s = min(wait_s, _RESTING_WAIT_S_MAX if is_resting else _WAIT_S_MAX)
            try:
                call = self._calls.get(timeout=wait_s)
            except queue.Empty:
                call = partial(self._handle, events.Tick())
            call()
        self._cpu_time.note(self._core.given_s, exactly=True)
        self._keep_addresses()
        self._await_clearing()
        self._cache.whole_files.close()
        self._power.close()
        if self._refusal:
            raise self._refusal
        _log.info("stopped")

    def _handle(self, event: Event) -> None:
        for action in self._core.handle(event, clock.now()):
            self._carry_out(action)
        if isinstance(event, events.EvictAllRequested):
            self._clear(self._cache.clear())
        if isinstance(event, events.Woke):
            self._sampling.sample_soon()
        self._sensors.watch_closely(self._core.needs_close_watch)
        self._cpu_share.set(self._core.priority)
        self._sampling.set_pace(has_guests=bool(self._runners), must_stay_alert=self._core.needs_close_watch)
        self._power.hold(keeps_awake=self._core.sleep.keeps_awake, delays_sleep=self._core.delays_sleep)
        if self._controls.followers:
            self._controls.publish(self._status())
        if isinstance(event, events.Ended) and event.ending.by is EndReason.FAULT:
            self._sources.check_soon()
        self._log_news(event)

    def _carry_out(self, action: Action) -> None:
        match action:
            case actions.Send(home, report):
                self._connections[home].send(report)
            case actions.Connect(site):
                self._call(site)
            case actions.Disconnect(home):
                self._connections.pop(home).close()
            case actions.Configure(values):
                self._configuring = threading.Thread(
                    target=self._configure, args=(values, self._configuring), name="settings"
                )
                self._configuring.start()
            case actions.Examine(checkup_id):
                threading.Thread(target=self._examine_for_admin, args=(checkup_id,), daemon=True).start()
            case actions.Suspend():
                self._power.suspend()
            case actions.WakeNeighbour(interface):
                self._power.wake(interface)
            case actions.Fetch(assignment, gpus):
                self._runners[assignment.key] = AttemptRunner(
                    assignment, self._context._replace(machine=self._core.machine), gpus
                )
                self._runners[assignment.key].fetch(after=self._clearing_of(assignment.key))
            case actions.Discard(key, but_its_chunks):
                if guest := self._runners.pop(key, None):
                    self._clear(guest.discard(but_its_chunks=but_its_chunks), key if but_its_chunks else None)
            case actions.AttemptAction(key):
                self._runners[key].carry_out(action)

    def _configure(self, values: SettingValues, earlier: threading.Thread | None) -> None:
        """Puts the coordinator's settings in force. It writes to the disk, so the main thread does not."""
        if earlier:
            earlier.join()
        self._central.change(values)
        settings = self._central.in_force
        self._rules.use_settings(settings)
        self._controls.review()
        self._sensors.set_idle_after(settings.idle_after)
        self._cache.resize(settings.cache_size, settings.reserve_disk)
        self._sampler.reserve_disk_bytes = settings.reserve_disk
        self._sampling.sample_soon()
        self._context = self._context._replace(host_config=self._context.host_config.with_limits(settings))
        self._calls.put(lambda: self._handle(self._reconfigured()))  # The owner may change a rule meanwhile.

    def _reconfigured(self) -> events.Reconfigured:
        settings = self._central.in_force
        lent = self._rules.view
        policy = policy_of(settings, self._barred)
        answers = self._central.answers
        return events.Reconfigured(policy, lent.cpus, lent.memory_bytes, not settings.no_gangs, answers)

    def _call(self, site: Site) -> None:
        """Connects to another home.

        Its address is stored, so that results which outlive this agent can reach it.
        """
        self._context.homes[site.id] = self._membership.endpoint_at(site)
        if old := self._connections.get(site.id):
            old.close()
        self._connections[site.id] = self._connect(site.id)
        self._sites[site.id] = site

    def _connect(self, home: str) -> ControlConnection:
        return ControlConnection(
            home, self._context.homes[home], self._post_from_home, self._refused, self._serve_stream
        )

    def _post_from_home(self, event: Event) -> None:
        """Posts what a connection has heard. An order to start a guest waits for a fresh sample."""
        if isinstance(event, events.Ordered) and event.orders.start and not self._sampling.refresh():
            self.post(events.SampleOverdue())
        self.post(event)

    def _serve_stream(self, home: str, offer: StreamOffer) -> None:
        """Serves a stream on a thread of its own. A home reaches only the attempts of its own jobs."""
        from harvester_agent.streams.server import SERVER

        runner = self._runners.get(offer.attempt) if offer.attempt.home == home else None
        SERVER.take_up(offer, self._context.homes[home], runner)

    def _follow_rollouts(self) -> None:
        from harvester_agent.upgrade.follower import Follower, Occupancy

        def occupancy() -> Occupancy:
            self._sampling.refresh()
            state = self._await_status().full.view.state
            is_free = state in (Availability.AVAILABLE, Availability.DRAINING)
            return Occupancy(is_free, has_guests=bool(self._core.attempts))

        follower = Follower(UpgradeFolder.of_this_program(), self._folder.path, self.post, occupancy)
        follower.start(lambda: self._context.homes[self._home])

    def _keep_addresses(self) -> None:
        if (sites := list(self._sites.values())) != self._written_sites:
            with contextlib.suppress(OSError):
                address_book.write(self._data, sites)
                self._written_sites = sites

    def _clear(self, clear_up: Callable[[], None], keeps_chunks_of: AttemptKey | None = None) -> None:
        (thread := threading.Thread(target=clear_up, name="clearing", daemon=True)).start()
        self._clearing = {each: key for each, key in self._clearing.items() if each.is_alive()}
        self._clearing[thread] = keeps_chunks_of

    def _clearing_of(self, new: AttemptKey) -> list[threading.Thread]:
        """Returns the threads that are putting the chunks of this attempt's task into the cache."""
        return [
            thread
            for thread, old in self._clearing.items()
            if old and (old.job, old.task) == (new.job, new.task)
        ]

    def _await_clearing(self) -> None:
        """Waits a little for the folders that are being deleted. The next start deletes what is left."""
        deadline = clock.now() + _CLEAR_UP_S
        for runner in self._runners.values():
            runner.await_deletion(deadline - clock.now())
        for thread in self._clearing:
            thread.join(deadline - clock.now())

    def _sample(self) -> events.Sampled:
        self._controls.review()
        self._power_conditions.look()
        sample = self._sampler.sample(self._core.machine, dict(self._runners))
        self._checks.note_sample(sample)
        self.post(sample)
        return sample

    def _keep_records(self) -> None:
        self._cpu_time.note(self._core.given_s)
        self._history_file.note(self._core.forecaster.record)
        self._keep_addresses()

    def _recover(self) -> None:
        for attempt_store in AttemptStore.all_in(self._context.host_config.attempts_folder):
            for aside in (False, True):
                with contextlib.suppress(OSError):
                    Workspace(attempt_store.key, aside=aside).remove()
            if attempt_store.key.home in self._context.homes and (recovery_record := attempt_store.recover()):
                self._runners[attempt_store.key] = AttemptRunner(recovery_record.assignment, self._context)
                self.post(events.Recovered(recovery_record, self._sites.get(attempt_store.key.home)))
            else:
                attempt_store.remove()

    def _refused(self, home: str, refusal: RequestError) -> bool:
        """Handles a home's refusal, and returns whether to try again.

        Another site may not know this machine yet.
        """
        if refusal.cause is ErrorCode.REVOKED:
            for each in list(self._connections) if home == self._home else [home]:
                self.post(events.Dismissed(each))
        if home == self._home:
            self._refusal = refusal
            self.post(events.Stopping())
        return home != self._home

    def _await_status(self) -> AgentStatus:
        """Returns the status to another thread, once the main one has worked it out."""
        answers: queue.SimpleQueue[AgentStatus] = queue.SimpleQueue()
        self.post(events.Tick())
        self._calls.put(lambda: answers.put(self._status()))
        return answers.get()

    def _status(self) -> AgentStatus:
        core = self._core
        owner_rules = self._rules
        runs = (run for run in core.attempts.values() if run.is_active)
        verdict = core.availability()
        view = StatusView(
            core.machine.name,
            verdict.state,
            verdict.full_reason,
            guests=[GuestView(run.key.job, run.assignment.user, run.spec.name, run.state) for run in runs],
            connected=self._connections[self._home].is_connected,
            connection=self._connections[self._home].condition,
            hours_given=self._cpu_time.hours(core.given_s),
            rules=owner_rules.view,
        )
        status = Status(
            view,
            core.is_paused,
            owner_rules.cpus,
            owner_rules.memory_bytes,
            owner_rules.chosen,
            owner_rules.limits,
        )
        return AgentStatus(status, verdict.public_reason)

    def _examine_for_admin(self, checkup_id: str) -> None:
        findings = findings_of(partial(self._examine, in_detail=False))
        self.post(events.Examined(Checkup(checkup_id, tuple(findings))))

    def _examine(self, in_detail: bool) -> list[Finding]:
        self._sampling.refresh()
        return [
            *self._check_the_machine(in_detail=in_detail),
            *checks.connection(self._folder, self._core.machine.name),
            *checks.sources(self._sources.check()),
        ]

    def _check_the_machine(self, *, in_detail: bool) -> list[Finding]:
        """Runs the checks that need no network."""
        settings = self._rules.settings
        machine = self._core.machine
        sleep = self._core.sleep
        is_known_to_refuse = in_detail and not sleep.conditions.may_keep_awake
        return [
            *checks.lending(self._rules, is_drained=self._core.is_drained),
            *checks.sensors(self._sensors, in_detail=in_detail),
            checks.isolation(machine.isolation, settings),
            *checks.saving(self._context.host_config.why_processes_are_not_saved),
            *checks.network(settings, is_offered=machine.network),
            *checks.gpus(self._context.host_config.gpus),
            *waking.check(is_wakeable=sleep.is_wakeable, is_known_to_refuse=is_known_to_refuse),
            *checks.disk(self._folder, settings),
        ]

    def _log_news(self, event: Event) -> None:
        verdict = self._core.availability()
        if self._rules.settings.socket:  # The log is then the admin's, who is not told what an owner does.
            verdict = verdict._replace(private_reason="")
        if verdict != self._told:
            self._told = verdict
            _log.info("%s: %s", verdict.state, verdict.full_reason)
        match event:
            case events.Fetched(key):
                _log.info("%s has arrived", self._describe(key))
            case events.SaveFailed(key, why) | events.UploadFailed(key, _, why):
                _log.warning("%s could not be saved: %s", self._describe(key), redact(why))
            case events.Ended(key, ending):
                _log.info("%s has ended: %s %s", self._describe(key), ending.by, redact(ending.detail))

    def _describe(self, key: AttemptKey) -> str:
        """Leaves out the job's name, which is often its command."""
        attempt = self._core.attempts.get(key)
        return f"job {key} of {attempt.assignment.user}" if attempt else f"job {key}"
