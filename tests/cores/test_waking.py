"""The coordinator's decisions about waking machines, alone and then in the simulator."""

import itertools
from collections import Counter

import msgspec
import pytest

from cores.factories import coordinator
from harvester.model import Array, Availability, Gang, JobSpec, MachineInfo, Sweep
from harvester.model.power import WEEK_S, SleepNotice, WiredInterface
from harvester.protocol.messages import Report
from harvester_agent.core.sleep import SleepControl
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.agents import waking
from harvester_coordinator.scheduling.config import Resource, SchedulingConfig, User
from harvester_simulator import configurations, experiment
from harvester_simulator.guest import NOTHING
from harvester_simulator.invariants import InvariantViolation
from harvester_simulator.owners import DAY_S, HOUR_S
from harvester_simulator.power import PowerMode, interface_of
from harvester_simulator.power_faults import PowerFaultScenario

ANY_TIME = SleepNotice(((0, WEEK_S),), ready_in_s=120)


class Lab:
    def __init__(self, allowed=("*",), scheduling_config=None):
        self.core = coordinator(scheduling_config=scheduling_config)
        self.now = 0
        self.packets = []
        self.orders = {}
        self._allowed = allowed
        self._numbers = itertools.count(1)
        self._configure()

    def _configure(self):
        self.handle(events.WakingConfigured(self._allowed, (interface_of(0, 0),)))

    def handle(self, event):
        for action in self.core.handle(event, self.now):
            if isinstance(action, actions.Wake):
                self.packets.append((self.now, action.machine_name))
            elif isinstance(action, actions.Send):
                self.orders.setdefault(action.machine, []).append(action.orders)

    def report(self, number, state=Availability.ASLEEP, notice=ANY_TIME, cpus=2, subnet=0, host=None):
        info = MachineInfo(f"desk{number}", cpus, 1 << 30, "linux", "x86_64", "3.11", network=True)
        interface = interface_of(number, subnet)
        sleep = notice if state is Availability.ASLEEP else None
        report = Report(
            "b007b007",
            next(self._numbers),
            info,
            state,
            "",
            cpus,
            1 << 30,
            interfaces=(interface,),
            sleep=sleep,
        )
        self.handle(events.Reported(info.name, report, host or interface.address))

    def submit(self, times=1, **options):
        for _ in range(times):
            job = f"{next(self._numbers):08x}"
            self.handle(events.Submitted("ada", "ada", job, JobSpec(("job",), NOTHING, **options), 0))
        return job

    def wait(self, seconds, step_s=2):
        """Returns the machines that were sent a packet meanwhile."""
        before = len(self.packets)
        for _ in range(seconds // step_s):
            self.now += step_s
            self.handle(events.Tick())
        return sorted({name for _, name in self.packets[before:]})

    def restart(self):
        stored = (msgspec.json.decode(msgspec.json.encode(each), type=type(each)) for each in self.records())
        self.core = coordinator(list(stored))
        self._configure()

    def records(self):
        return self.core.state.records()

    def status(self, name):
        return self.core.state.status_of(self.core.state.machines[name])


def asleep(count, **options):
    lab = Lab(**options)
    for number in range(1, count + 1):
        lab.report(number)
    return lab


@pytest.mark.parametrize(
    ("allowed", "woken"), [((), []), (("desk2",), ["desk2"]), (("*",), ["desk1", "desk2"])]
)
def test_only_machines_that_the_admin_names_are_woken(allowed, woken):
    lab = asleep(2, allowed=allowed)
    lab.submit(9)
    assert lab.wait(20) == woken
    assert [name for name, orders in lab.orders.items() if orders[-1].is_wakeable] == woken


@pytest.mark.parametrize(
    ("times", "options", "machines"),
    [
        (0, {}, 0),
        (3, {}, 2),
        (3, {"cpus": 2}, 3),
        (1, {"cpus": 3}, 0),
        (1, {"gpus": 1}, 0),
        (1, {"kind": Gang(4), "network": True}, 4),
        (1, {"kind": Gang(9), "network": True}, 0),
        (1, {"kind": Array(Sweep(((1, 1000, 1),)))}, 1),
        (9, {"resources": {"licence": 1}}, 2),
        (20, {}, 5),
    ],
)
def test_no_more_machines_are_woken_than_the_work_could_use(times, options, machines):
    limits = SchedulingConfig(users={"ada": User(max_cpus=10)}, resources={"licence": Resource(count=3)})
    lab = asleep(8, scheduling_config=limits)
    if times:
        lab.submit(times, **options)
    assert len(lab.wait(100)) == machines


def test_an_array_of_long_tasks_wakes_machines_for_all_that_may_run_at_once():
    lab = asleep(8)
    job = lab.submit(kind=Array(Sweep(((1, 1000, 1),)), at_once=9))
    lab.core.state.ledgers[job].note_run_time(HOUR_S)
    assert len(lab.wait(20)) == 5


def test_a_machine_that_is_starting_counts_until_it_has_had_time_to_take_the_job():
    lab = asleep(2)
    lab.submit()
    assert lab.wait(20) == ["desk1"]
    lab.report(1, Availability.OWNER)
    assert lab.orders["desk1"][-1].was_woken
    assert lab.wait(140) == []
    assert lab.wait(20) == ["desk2"]


def test_hours_that_were_set_while_a_machine_slept_count_by_its_own_clock():
    lab = Lab()
    lab.report(1, notice=SleepNotice(((0, WEEK_S),), time_of_week_s=17 * HOUR_S))
    lab.handle(events.SettingChanged("hours", "Mon 18:00-08:00", None))
    lab.submit()
    assert lab.wait(59 * 60, step_s=60) == []
    assert lab.wait(120) == ["desk1"]


def test_a_sleeping_machine_is_not_woken_once_the_admin_has_turned_keep_awake_off():
    lab = asleep(1)
    lab.handle(events.SettingChanged("keep-awake", "false", None))
    lab.submit()
    assert lab.wait(60) == []
    lab.handle(events.SettingChanged("keep-awake", None, None))
    assert lab.wait(20) == ["desk1"]


def test_a_drained_reserved_or_unwilling_machine_is_never_woken():
    lab = asleep(2)
    lab.report(3, notice=SleepNotice())
    lab.handle(events.Drained("desk1", True))
    lab.handle(events.Reserved("r1", "bob", 0, DAY_S, 0, count=1))
    assert lab.core.state.reservations["r1"].machines == ["desk2"]
    lab.submit(9)
    assert lab.wait(3600, 60) == []
    lab.handle(events.Drained("desk1", False))
    assert lab.wait(10) == ["desk1"]


def test_a_machine_is_asleep_across_a_restart_and_is_woken_only_within_its_hours():
    lab = Lab()
    lab.report(1, notice=SleepNotice(((1000, 2000),)))
    lab.submit()
    lab.restart()
    assert lab.wait(990, 10) == []
    assert lab.status("desk1") == ("asleep", "asleep")
    assert lab.wait(10) == ["desk1"]
    lab.report(1, Availability.OWNER)
    lab.wait(200)
    assert lab.status("desk1").availability == "lost"


def test_a_machine_that_does_not_wake_is_tried_less_and_less_and_another_takes_its_place():
    lab = asleep(1)
    lab.submit()
    lab.wait(2200)
    times = [at - lab.packets[0][0] for at, _ in lab.packets]
    assert times == [first + later for first in (0, 300, 900, 2100) for later in (0, 30, 60)]
    lab.wait(100)
    assert "did not wake" in lab.status("desk1").reason
    lab.report(2)
    assert lab.wait(10) == ["desk2"]


def test_an_awake_neighbour_sends_the_packet_on_another_subnet():
    lab = Lab()
    lab.report(1, subnet=1)
    lab.report(2, Availability.OWNER, subnet=2)
    lab.submit()
    assert lab.wait(20) == []
    lab.report(3, Availability.OWNER, subnet=1)
    assert lab.wait(10) == ["desk1"]
    asked = {name: [each for orders in sent for each in orders.wake] for name, sent in lab.orders.items()}
    assert asked == {"desk1": [], "desk2": [], "desk3": [interface_of(1, 1)]}


def test_an_address_that_a_report_did_not_come_from_gets_no_packet():
    lab = Lab()
    lab.report(1, host="10.9.0.1")
    lab.submit()
    assert lab.wait(100) == []


@pytest.mark.parametrize("fields", [{"mac": "ff"}, {"address": "example.org"}, {"prefix_length": 32}])
def test_an_interface_that_makes_no_sense_is_refused(fields):
    sound = msgspec.to_builtins(interface_of(1, 0))
    assert msgspec.convert(sound, WiredInterface)
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(sound | fields, WiredInterface)


@pytest.mark.full
def test_waking_takes_less_energy_than_always_on_and_less_waiting_than_sleep():
    def week(mode):
        lab = experiment.Workload(
            machines={"office": 3}, load=0.2, job_s=HOUR_S, length_s=2 * DAY_S, power=mode
        )
        return experiment.run(lab, configurations.parse("default", round_s=60), seed=0)

    always_on, sleep, wake = map(week, (PowerMode.ALWAYS_ON, PowerMode.SLEEP, PowerMode.WAKE))
    assert always_on.asleep == 0 and wake.wake_ups > 0
    assert wake.energy_kwh < 0.8 * always_on.energy_kwh
    assert wake.unfinished < sleep.unfinished


@pytest.mark.full
def test_the_promises_hold_under_faults_while_machines_sleep():
    happened = Counter()
    for seed in range(40):
        scenario = PowerFaultScenario(seed, checks_every_step=seed % 10 == 0)
        scenario.run()
        for desktop in scenario.world.desktops.values():
            happened += desktop.power.happened
    assert set(happened) == {"slept", "woken", "kept awake", "put to sleep", "relayed"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (waking, "_is_due_a_packet", lambda *_: True, "packet after packet"),
        (waking, "_is_ready_to_be_woken", lambda _, machine: bool(machine.sleep), "was woken|packet after"),
        (waking, "review", lambda _: None, "never ended"),
        (SleepControl, "_sleep_at", property(lambda self: self._woke_at + 50), "put to sleep under"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, owner, name, fault, complaint):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(InvariantViolation, match=complaint):
        for seed in range(100):
            PowerFaultScenario(seed, checks_every_step=False).run()
