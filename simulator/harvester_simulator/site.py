"""Runs a coordinator's core in a shell that has a fake disk and fake connections."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from harvester.config.coordinator import CoordinatorSettings
from harvester.model import MergedOutput, Site
from harvester.protocol.messages import Batch, GetBatch, Orders
from harvester_agent.core.events import Ordered
from harvester_coordinator.config import policy_loader
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.actions import Record
from harvester_coordinator.core.config import CoreConfig
from harvester_coordinator.core.coordinator import Coordinator
from harvester_coordinator.core.events import Event
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.gossip.gossiper import GossipConfig, Gossiper
from harvester_coordinator.gossip.packets import Packet
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_simulator.bandwidth import Hardware, Link, Replica
from harvester_simulator.event_loop import Timer
from harvester_simulator.power import interface_of

if TYPE_CHECKING:
    from harvester_simulator.desktop import Desktop
    from harvester_simulator.world import World

_LOOK_EVERY_S = 0.25
_LONG_POLL_S = 1.0
_NOTICING_S = 3.0
_INTERFACES = (interface_of(0, subnet=0),)


class SimulatedSite:
    """One simulated coordinator, which can crash or be replaced, and start again from what it had stored."""

    def __init__(
        self,
        world: "World",
        name: str,
        settings: CoordinatorSettings,
        scheduling_config: SchedulingConfig,
        sponsor: Site | None,
    ) -> None:
        self.name = name
        self.site = Site(world.rng.randbytes(32), name, name)
        self.core: Coordinator | None = None
        self.has_ever_run = False
        self.wakes: tuple[str, ...] = ()
        """Waiting jobs may wake the machines that these select."""
        self.link_in = Link(world.clock, world.hardware or Hardware())
        self.link_out = Link(world.clock, world.hardware or Hardware())
        self.replicas: dict[tuple[str, int], Replica] = {}
        """This says, for each job and task, how much of its memory has been uploaded."""
        self._world = world
        self._settings = settings
        self._scheduling_config = scheduling_config
        self._known = [sponsor] if sponsor else []
        self._disk: dict[tuple[type[Record], object], bytes] = {}
        self._epoch = 1
        self._unsent_orders: list[tuple[Desktop, Orders]] | None = None
        """While the leader is about to be paused, the orders that it has committed gather here."""
        self._deposed: Coordinator | None = None
        """This is a leader that has woken after a takeover, and has not noticed yet."""
        self._merging: set[tuple[str, int]] = set()
        self._alarm = Timer(world.clock, lambda: self.handle(events.Tick()))

    def start(self) -> None:
        settings = self._settings
        rng = self._world.rng
        now = self._world.clock.now
        records = [msgspec.json.decode(body, type=kind) for (kind, _), body in self._disk.items()]
        gossiper = Gossiper(
            self.site, self._known, now, GossipConfig(settings.gossip_every), rng, lambda _: False
        )
        config = CoreConfig(
            settings.lost_after,
            settings.keep_for,
            settings.restart_limit,
            settings.quota,
            self._scheduling_config,
            self._epoch,
        )
        self.core = Coordinator(
            self.site, records, now, config, policy_loader.assemble(settings, rng), gossiper
        )
        self.has_ever_run = True
        self._world.checker.site_has_started(self.core.state)
        if self.wakes:
            self.handle(events.WakingConfigured(self.wakes, _INTERFACES))
        for key in self._world.revoked:
            self.handle(events.Revoked(key))
        self._alarm.set(now + rng.random() * min(1, settings.gossip_every))

    def crash(self) -> None:
        if self.core:
            self._known = list(self.core.gossiper.peers.sites.values())
            self.core = None

    def pause_leader(self, stalls_s: float, takeover_s: float, wakes_s: float) -> None:
        """Has a standby take over from a leader that is paused between its commits and its sending.

        The leader commits for `stalls_s` more, and its successor starts `takeover_s` later. `wakes_s` after
        that the old leader sends its orders, and answers some reports until it notices that it is deposed.
        """
        if self.core is None or self._unsent_orders is not None:
            return
        paused = self.core
        clock = self._world.clock
        unsent: list[tuple[Desktop, Orders]] = []
        self._unsent_orders = unsent

        def pause() -> None:
            self._unsent_orders = None
            self.crash()
            self._epoch += 1
            clock.after(takeover_s, take_over)

        def take_over() -> None:
            if self.core is None:
                self.start()
            clock.after(wakes_s, wake)

        def wake() -> None:
            for desktop, orders in unsent:
                self._send_orders(desktop, orders)
            self._deposed = paused
            clock.after(_NOTICING_S, notice)

        def notice() -> None:
            self._deposed = None

        clock.after(stalls_s, pause)

    def handle(self, event: Event) -> None:
        """Gives an event to the core, and carries out its actions.

        A coordinator that is down hears nothing.
        """
        if (core := self.core) is None:
            return
        world = self._world
        if isinstance(event, events.Reported) and event.machine in world.revoked:
            return
        if self._deposed and isinstance(event, events.Reported) and world.rng.random() < 0.5:
            self._answer_as_deposed(self._deposed, event)
            return
        finished = []
        for action in core.handle(event, world.clock.now):
            match action:
                case actions.Store(record):
                    self._disk[_place(record)] = msgspec.json.encode(record)
                    world.note_stored(core.state, record)
                    if isinstance(record, Job) and record.finished_at and record.received_at is None:
                        finished.append(record.id)
                case actions.Erase(record):
                    self._disk.pop(_place(record), None)
                    world.checker.record_is_erased(record)
                case actions.StoreResults(job, outcomes):
                    world.checker.items_are_settled(job, outcomes)
                case actions.Send(machine, orders):
                    self._send_or_hold_back(world.desktops[machine], orders)
                case actions.Wake():
                    self._wake(core.state, action)
                case actions.SendGossip(site, packet):
                    other = world.sites[site.id]
                    world.network.carry(self.name, other.name, packet, partial(other.hear, self.site.id))
        world.checker.site_has_stepped(core.state)
        if world.checks_every_step:
            world.checker.state_is_checked(core.state, self._disk, self._encode(core.state))
        self._merge_outputs(core.state)
        self._alarm.set(min(core.gossiper.due_at, world.clock.now + self._settings.lost_after / 8))
        for job in finished:  # Simulated users fetch each result at once.
            self.handle(events.Received(job))

    def serve(self, machine: str, request: GetBatch, reply: Callable[[Batch], None]) -> None:
        """Takes a batch worker's results, and answers once there is a batch or the long poll is over."""
        if self.core and self.core.state.live_task(request.attempt, machine):
            self.handle(events.BatchReturned(request))
            if request.wants:
                self._look_for_batch(self.core, request, reply, self._world.clock.now + _LONG_POLL_S)

    def _look_for_batch(
        self, core: Coordinator, request: GetBatch, reply: Callable[[Batch], None], deadline: float
    ) -> None:
        if self.core is not core:
            return
        is_late = self._world.clock.now >= deadline
        if core.views.is_worth_asking_again(request, is_late):
            self.handle(events.BatchRequested(request.attempt, request.wants))
        if batch := core.views.batch_for(request.attempt, is_late):
            reply(batch)
        else:
            self._world.clock.after(
                _LOOK_EVERY_S, lambda: self._look_for_batch(core, request, reply, deadline)
            )

    def _merge_outputs(self, state: SiteState) -> None:
        def finish(job: str, round_number: int) -> None:
            self._merging.remove((job, round_number))
            self.handle(events.OutputsMerged(job, round_number, MergedOutput()))

        for due in state.unmerged.items():
            if due not in self._merging:
                self._merging.add(due)
                self._world.clock.after(self._world.transfer_s(), partial(finish, *due))

    @staticmethod
    def _encode(state: SiteState) -> dict[tuple[type[Record], object], bytes]:
        return {_place(record): msgspec.json.encode(record) for record in state.records()}

    def hear(self, site: str, packet: Packet) -> None:
        self.handle(events.GossipReceived(site, packet))

    def _answer_as_deposed(self, core: Coordinator, event: events.Reported) -> None:
        """Sends orders that need no commit. The first commit is refused, and ends the deposed leader."""
        decided = core.handle(event, core.views.now)
        if any(isinstance(each, actions.Store | actions.Erase | actions.StoreResults) for each in decided):
            self._deposed = None
            return
        for action in decided:
            if isinstance(action, actions.Send):
                self._send_orders(self._world.desktops[action.machine], action.orders)

    def _wake(self, state: SiteState, action: actions.Wake) -> None:
        world = self._world
        (sleeper,) = (each for each in world.desktops.values() if each.name == action.machine_name)
        world.checker.wake_is_sent(state, sleeper)
        if not action.is_relayed:
            world.broadcast(action.interface, _INTERFACES)

    def _send_or_hold_back(self, desktop: "Desktop", orders: Orders) -> None:
        if self._unsent_orders is None:
            self._send_orders(desktop, orders)
        else:
            self._unsent_orders.append((desktop, orders))

    def _send_orders(self, desktop: "Desktop", orders: Orders) -> None:
        deliver = partial(self._order, desktop)
        self._world.network.carry(self.name, desktop.name, orders, deliver, self.link_out.queue_s)

    def _order(self, desktop: "Desktop", orders: Orders) -> None:
        if desktop.links.get(self.site.id):
            desktop.handle(Ordered(self.site.id, orders))


def _place(record: Record) -> tuple[type[Record], object]:
    return type(record), (record.job, record.index) if isinstance(record, Task) else record.id
