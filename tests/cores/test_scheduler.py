"""The scheduler alone, with machines that only count their free room."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from harvester_coordinator.scheduling import start_estimate
from harvester_coordinator.scheduling.config import Group, Queue, Resource, SchedulingConfig, User
from harvester_coordinator.scheduling.model import Allocation, Node, PendingRequest, ResourceRequest
from harvester_coordinator.scheduling.reservations import NodeReservation
from harvester_coordinator.scheduling.scheduler import Scheduler

HOUR = 3600


class Hall:
    """Jobs run for ever, unless they are given a length or are ended."""

    def __init__(self, *sizes, **config):
        sizes = [size if isinstance(size, tuple) else (size, 0, 0) for size in sizes]
        self.nodes = {f"n{number}": Node(f"n{number}", *size) for number, size in enumerate(sizes)}
        self.scheduler, self.now = Scheduler(SchedulingConfig(**config)), 0
        self.scheduler.shares.total = tuple(map(sum, zip(*sizes, strict=True)))
        self.requests, self.lengths, self.began, self.evicted = {}, {}, {}, []
        self._numbers, self._leaving = itertools.count(), []

    @property
    def open_nodes(self):
        return [node for node in self.nodes.values() if node.cpus]

    @property
    def most_free_cpus(self):
        return max((node.cpus for node in self.nodes.values()), default=0)

    def nodes_for(self, request):
        return self.nodes.values()

    def open_nodes_for(self, request):
        return self.open_nodes

    def suits(self, request, node):
        return not self.scheduler.reservations.why_barred(request.needs, None, node.id, node.id, self.now)

    def start(self, request, nodes):
        if (
            len(nodes := [node for node in nodes if self.suits(request, node)][: request.needs.nodes])
            < request.needs.nodes
        ):
            return []
        self.scheduler.remove(request.key, self.now, has_started=True)
        self.began[request.key[0]] = self.now
        for rank, node in enumerate(nodes):
            hits = sum(key == request.key for key, _, _ in self.evicted)
            allocation = Allocation(
                (request.key[0], rank), request.needs, node.id, self.now, request.needs.can_be_saved, hits
            )
            self.scheduler.admit(allocation, self.now)
            self._worker(allocation, -1)
        return nodes

    def evict(self, allocation, why, *, by_force):
        self.evicted.append((allocation.key, by_force, why))
        self.scheduler.note_leaving(allocation, True, self.now)
        self._leaving.append(allocation)

    def submit(self, user, cpus=1, *more, count=1, lasts=None, queue="default", can_be_saved=True, **options):
        for number in itertools.islice(self._numbers, count):
            needs = ResourceRequest(user, queue, cpus, *more, can_be_saved=can_be_saved, **options)
            self.requests[number], self.lengths[number] = (
                PendingRequest((number, 0), self.now, (number, 0), needs),
                lasts,
            )
            self.scheduler.add(self.requests[number])
        return number

    def run(self, seconds=0, step=1):
        for now in range(self.now, self.now + seconds + 1, step):
            self.now = now
            for allocation in list(self.scheduler.allocations.values()):
                if (lasts := self.lengths[allocation.key[0]]) and now >= allocation.began_at + lasts:
                    self._end(allocation)
                    self.scheduler.note_run(allocation.needs.user, lasts)
            while self.scheduler.start_all(self, now):
                pass
            self.scheduler.review(self, now)
            while self._leaving:
                self._end(allocation := self._leaving.pop())
                self.scheduler.add(self.requests[allocation.key[0]])
            self.scheduler.start_all(self, now)
        return self

    def counts(self, by=lambda needs: needs.user):
        return dict(Counter(by(allocation.needs) for allocation in self.scheduler.allocations.values()))

    def _end(self, allocation):
        self.scheduler.release(allocation.key, self.now)
        self._worker(allocation, 1)

    def _worker(self, allocation, sign):
        node, (cpus, memory_bytes, gpus) = self.nodes[allocation.node], allocation.needs.amounts(sign)
        node.cpus, node.memory_bytes, node.gpus = (
            node.cpus + cpus,
            node.memory_bytes + memory_bytes,
            node.gpus + gpus,
        )


@pytest.mark.parametrize("head_start_s", [None, 5], ids=["together", "one first"])
@pytest.mark.parametrize(
    ("size", "a", "b", "tasks"),
    [((9, 18, 0), (1, 4), (3, 1), {"a": 3, "b": 2}), ((20, 0, 0), (1,), (2,), {"a": 10, "b": 5})],
)
def test_the_known_answers(size, a, b, tasks, head_start_s):
    hall = Hall(size)
    hall.submit("a", *a, count=30)
    if head_start_s:
        hall.run(head_start_s)
    hall.submit("b", *b, count=30)
    assert hall.run(20).counts() == tasks
    evictions = len(hall.evicted)
    assert hall.run(HOUR, 10).counts() == tasks and len(hall.evicted) == evictions


@pytest.mark.parametrize(
    ("way", "tasks"), [("max-min", {"a": 4, "b": 4}), ("fifo", {"a": 5}), ("drf", {"a": 3, "b": 5})]
)
def test_the_alternatives(way, tasks):
    hall = Hall((8, 15, 0), fair_share=way, scheduler="fcfs")
    hall.submit("a", 1, 3, count=20)
    hall.submit("b", 1, 0, count=20)
    assert hall.run(20).counts() == tasks


def test_groups_and_their_queues_converge_to_their_weights():
    groups = {
        name: Group(weight=weight, users=(f"{name}1", f"{name}2"))
        for name, weight in zip("abc", (1, 1, 2), strict=True)
    }
    hall = Hall(*[10] * 10, groups=groups, queues={"short": Queue(weight=40), "long": Queue(weight=60)})
    for user in (user for group in groups.values() for user in group.users):
        hall.submit(user, count=1000, queue="short", lasts=120)
        hall.submit(user, count=100, queue="long", lasts=1800)
        hall.run(10)
    shares = hall.run(HOUR, 20).counts(lambda needs: needs.user[0] + needs.queue[0])
    assert shares == pytest.approx({"as": 10, "al": 15, "bs": 10, "bl": 15, "cs": 20, "cl": 30}, abs=1)


def test_a_subgroup_shares_what_its_parent_gets():
    groups = {
        "top": Group(),
        "x": Group(parent="top", users=("x",)),
        "y": Group(parent="top", weight=3, users=("y",)),
    }
    hall = Hall(16, groups=groups)
    for user in "xyz":
        hall.submit(user, count=20)
    assert hall.run().counts() == {"x": 2, "y": 6, "z": 8}


NEEDS = some.lists(some.tuples(some.integers(1, 5), some.integers(1, 9)), min_size=2, max_size=4)
SIZES = some.tuples(some.integers(20, 60), some.integers(36, 90), some.just(0))


def tasks_of(size, needs):
    hall = Hall(size)
    for user, need in enumerate(needs):
        hall.submit(str(user), *need, count=70)
    counts = hall.run(4).counts()
    return [counts.get(str(user), 0) for user in range(len(needs))]


@settings(max_examples=40)
@given(SIZES, NEEDS)
def test_nobody_gets_less_than_an_equal_split_within_one_task(size, needs):
    for tasks, (cpus, memory) in zip(tasks_of(size, needs), needs, strict=True):
        assert tasks >= min(size[0] // len(needs) // cpus, size[1] // len(needs) // memory) - 1


@settings(max_examples=40)
@given(SIZES, NEEDS, some.integers(0, 3), some.integers(0, 5))
def test_overstating_a_need_gains_nothing_within_one_task(size, needs, more_cpus, more_memory):
    (cpus, memory), *others = needs
    assert (
        tasks_of(size, [(cpus + more_cpus, memory + more_memory), *others])[0] <= tasks_of(size, needs)[0] + 1
    )


def test_past_usage_counts_and_fades():
    def after_a_rest(rest_s):
        hall = Hall(100)
        hall.submit("old", count=100, lasts=7 * 24 * HOUR)
        hall.run(7 * 24 * HOUR + rest_s, 24 * HOUR)
        for user in ("old", "new"):
            hall.submit(user, count=100)
        return hall.run().counts()["old"]

    assert [after_a_rest(days * 24 * HOUR) for days in (0, 1, 10)] == pytest.approx([25, 37.5, 50], abs=1)


def test_what_can_be_saved_is_taken_first_and_the_rest_only_after_its_time():
    hall = Hall(4, preempt_after_s=1000)
    hall.submit("hog", count=3, can_be_saved=False)
    savable = hall.submit("hog")
    hall.run(5).submit("late", count=4)
    assert hall.run(900).evicted == [((savable, 0), False, "late is owed a fair share")]
    assert [by_force for _, by_force, _ in hall.run(200).evicted] == [False, True]
    assert hall.counts() == {"hog": 2, "late": 2}


@pytest.mark.parametrize(("waiting", "runs"), [(0, "hog"), (100, "late")])
def test_a_first_job_gets_the_only_slot_from_a_user_with_many_and_nothing_thrashes(waiting, runs):
    hall = Hall(1)
    hall.submit("hog", count=1 + waiting)
    hall.run(5).submit("late")
    assert hall.run(5).counts() == {runs: 1}
    hall.submit("late", count=waiting or 1)
    assert len(hall.run(5 * HOUR, 10).evicted) <= 10


def test_nobody_is_preempted_for_a_share_when_that_is_turned_off():
    hall = Hall(4, preempt=False)
    hall.submit("hog", count=9)
    hall.run(5).submit("late")
    assert not hall.run(60).evicted


@pytest.mark.parametrize("preempts", [False, True])
def test_a_higher_queue_goes_first_and_may_preempt(preempts):
    hall = Hall(2, queues={"urgent": Queue(priority=1, preempts=preempts)})
    hall.submit("ada", count=5, lasts=100)
    hall.run(5)
    urgent = hall.submit("ada", 2, queue="urgent")
    assert hall.run(200).began[urgent] == (7 if preempts else 100)


def test_order_within_a_share_follows_priority_age_and_size():
    hall = Hall(4)
    hall.submit("ada", 4, lasts=100, time_s=100)
    hall.run()
    old_large = hall.submit("ada", 4, lasts=10, time_s=10)
    hall.run(50)
    large, small = (hall.submit("ada", 4, lasts=10, time_s=time_s) for time_s in (9, 5))
    urgent = hall.submit("ada", 4, lasts=10, time_s=HOUR, priority=1)
    began = hall.run(200).began
    assert sorted((old_large, large, small, urgent), key=began.get) == [urgent, old_large, small, large]


def test_a_starving_job_gets_machines_held_against_a_stream_of_others():
    hall = Hall(4, queues={"default": Queue(starve_after=300)})
    hall.submit("ada", lasts=20)
    wide = hall.run().submit("ada", 4)
    for _ in range(40):
        hall.submit("ada", lasts=30, priority=1)
        hall.run(10)
    assert 300 < hall.began[wide] <= 330


def test_quotas_and_counted_resources_hold_jobs_back_and_say_why():
    groups = {"lab": Group(users=("ada", "bob"), max_cpus=5)}
    hall = Hall(
        20,
        groups=groups,
        users={"ada": User(max_cpus=2), "*": User(max_cpus=4)},
        resources={"matlab": Resource(count=3)},
    )
    jobs = [hall.submit(user, count=9) for user in ("ada", "bob", "cy")]
    jobs.append(hall.submit("di", count=9, resources=(("matlab", 2),)))
    assert hall.run().counts() == {"ada": 2, "bob": 3, "cy": 4, "di": 1}
    told = [hall.scheduler.why_blocked(hall.requests[each].needs) for each in jobs]
    assert ["ada past" in told[0], "lab past" in told[1], "4 cpus" in told[2], "1 free" in told[3]] == [
        True
    ] * 4


def test_a_command_that_counts_a_resource_is_believed_less_what_has_just_begun():
    hall = Hall(9, resources={"matlab": Resource(command=("count",))})
    hall.submit("ada", count=9, resources=(("matlab", 1),))
    assert not hall.run().counts()
    for now, said, running in ((1, 2, 2), (10, 2, 2), (60, 0, 2), (70, "it exited with 1", 2), (80, 1, 3)):
        hall.now, hall.scheduler.consumables.counts["matlab"] = now, (said, now)
        assert hall.run().counts() == {"ada": running}


@pytest.mark.parametrize(
    ("scheduler", "started"), [("fcfs", []), ("easy", [3]), ("lookahead", [2, 2]), ("default", [2, 2])]
)
def test_backfill_fills_the_hole_and_delays_nobody(scheduler, started):
    hall = Hall(10, scheduler=scheduler)
    hall.submit("ada", 6, lasts=100, time_s=100)
    hall.run()
    wide = hall.submit("ada", 10, time_s=1, lasts=1)
    small = [
        hall.submit("ada", cpus, lasts=time_s, time_s=time_s)
        for cpus, time_s in ((1, 500), (3, 90), (2, 90), (2, 90))
    ]
    hall.run()
    assert [hall.requests[each].needs.cpus for each in small if each in hall.began] == started
    assert hall.run(200).began[wide] == 100


@pytest.mark.parametrize(("nodes", "is_backfilled"), [(1, True), (2, False)])
def test_learned_times_let_a_job_in_before_a_wide_one_but_never_before_a_gang(nodes, is_backfilled):
    hall = Hall(*[4 // nodes] * nodes)
    hall.submit("quick", lasts=10)
    hall.run(20).submit("slow", time_s=1000, lasts=1000)
    hall.run().submit("wide", 4 // nodes, nodes=nodes)
    known, unknown = hall.run().submit("quick"), hall.submit("slow")
    assert (known in hall.run().began, unknown in hall.began) == (is_backfilled, False)


def test_only_short_jobs_go_before_a_reservation_and_only_its_holder_in_it():
    hall = Hall(3, groups={"lab": Group(users=("ada",))})
    early = hall.submit("bob", can_be_saved=True)
    hall.run().scheduler.reservations.replace([NodeReservation("lab", ("n0",), 600, 900)])
    short, long = (
        hall.submit("bob", time_s=time_s, lasts=time_s, can_be_saved=False) for time_s in (590, 700)
    )
    assert (short in hall.run().began, long in hall.began) == (True, False)
    theirs = hall.run(599).submit("ada", 3, lasts=100)
    assert hall.evicted == [((early, 0), False, "it is reserved for lab")]
    assert [hall.run(400).began[each] for each in (theirs, long)] == [599, 900]


@pytest.mark.parametrize("need", [{"gpus": 1}, {"queue": "own"}])
def test_one_users_misfits_do_not_hide_anothers_job(need):
    hall = Hall(*[1] * 1000, queues={"own": Queue(machines=("gone",))})
    for time_s in range(1, 500):
        hall.submit("ada", time_s=time_s, **need)
    assert hall.submit("bob") in hall.run().began


def test_a_job_that_waits_for_the_owners_gpu_holds_no_machine():
    hall = Hall(4)
    hall.submit("ada", 4, 0, 1)
    assert hall.run().submit("bob") in hall.run().began


def test_jobs_that_fit_nowhere_do_not_keep_others_from_their_share():
    hall = Hall(4, queues={"own": Queue(machines=("gone",))})
    hall.submit("hog", count=9)
    hall.run(5)
    for user in range(12):
        hall.submit(str(user), queue="own")
    hall.submit("11", 99, priority=1)
    assert hall.submit("11") in hall.run(5).began


def test_nobody_is_preempted_for_a_job_that_would_lack_its_licence():
    hall = Hall(16, resources={"matlab": Resource(count=1)})
    hall.submit("hog", count=99)
    hall.run(5).submit("bob", count=8, resources=(("matlab", 1),))
    assert hall.run(20).counts() == {"hog": 15, "bob": 1} and len(hall.evicted) == 1


@pytest.mark.parametrize("scarce", ["licence", "quota"])
def test_a_starving_job_has_licences_and_its_groups_quota_kept_for_it(scarce):
    rules = {"queues": {"default": Queue(starve_after=300)}, "resources": {"matlab": Resource(count=2)}}
    hall = Hall(
        9, groups={"lab": Group(users=("ada", "bob"), max_cpus=2 if scarce == "quota" else 9)}, **rules
    )

    def submit(user, count):
        return hall.submit(user, count, lasts=25, resources=(("matlab", count),) * (scarce == "licence"))

    submit("ada", 1)
    wide = hall.run(10) and submit("bob", 2)
    for _ in range(30):
        submit("ada", 1)
        hall.run(15)
    assert 310 < hall.began[wide] <= 340


def test_a_queue_keeps_its_own_machines():
    hall = Hall(1, 2, queues={"own": Queue(machines=("n1",))})
    for queue in ("default", "own"):
        hall.submit("ada", count=5, queue=queue)
    assert hall.run().counts(lambda needs: needs.queue) == {"default": 1, "own": 2}


def test_the_outlook_gives_the_place_and_the_start():
    hall = Hall(1, scheduler="easy", preempt=False)
    hall.submit("ada", time_s=100, lasts=100)
    mine = hall.run(10).submit("ada", count=3, time_s=100, lasts=100)
    theirs, unknown = hall.submit("bob", time_s=50, lasts=50), hall.submit("ada")
    seen = [
        start_estimate.estimate_start(hall.scheduler, hall.requests[each], hall, 10)
        for each in (theirs, mine, unknown)
    ]
    assert seen == [(1, 90), (4, 340), (5, 440)]
    assert [hall.run(500).began[each] - 10 for each in (theirs, mine, unknown)] == [90, 340, 440]
