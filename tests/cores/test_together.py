"""Seeded property tests of both cores. A failing seed repeats exactly."""

import pytest

from cores.simulation import World
from harvester.model import EndedBy, State
from harvester_coordinator.core import events, explain


def disturb(world, *, with_faults):
    desktop = world.random.choice(list(world.desktops.values()))
    job = world.random.choice([job for job in world.steps_due if job not in world.outcomes] or [None])
    match world.random.randrange(120):
        case 0 | 1 | 2:
            world.submit()
        case 3 | 4 | 5 | 6 | 7 | 8:
            desktop.touch()
        case 9 | 10 if job:
            world.ask(events.MoveAsked(job, None))
        case 11 if job and world.home and world.random.random() < 0.3:
            world.cancelled.add(job)
            world.ask(events.Cancelled(job))
        case 12:
            world.ask(events.Drained(desktop.name, world.random.random() < 0.4))
        case 13 if with_faults:
            desktop.boot()
        case 14 | 15 if with_faults:
            desktop.is_cut_off = not desktop.is_cut_off
        case 16 if with_faults:
            world.home = None
        case 17 | 18 | 19 if not world.home:
            world.start_home()


def settle(world):
    world.loss = 0
    if not world.home:
        world.start_home()
    for desktop in world.desktops.values():
        desktop.is_cut_off = False
        world.ask(events.Drained(desktop.name, False))
    for _ in range(100):
        world.run(10)
        if len(world.outcomes) == len(world.steps_due):
            break
    world.run(20)


def check_results(world):
    pool = world.home.pool
    assert pool.jobs.keys() == world.steps_due.keys() == world.outcomes.keys()
    for job, steps in world.steps_due.items():
        (task,) = pool.tasks[job]
        explain.why(pool, pool.jobs[job])
        if task.outcome is State.DONE:
            assert int(task.result.parcel.folder) == steps
            assert sum(part.output_bytes["stdout"] for part in task.output_up_to(task.result)) == steps
        elif task.outcome is State.CANCELLED:
            assert job in world.cancelled
        else:
            assert sum(attempt.ended_by is EndedBy.LOST for attempt in task.attempts) >= 5
        assert task.retries_used == 0
    assert (
        not pool.queue
        and not pool.sealed
        and not any(lease.tasks or lease.expected for lease in pool.leases.values())
    )
    assert not any(
        desktop.core.runs or desktop.lockers or desktop.guests or desktop.keepsakes
        for desktop in world.desktops.values()
    )


@pytest.mark.parametrize("seed", range(25))
def test_owners_and_moves_never_overlap_two_attempts_or_change_a_result(seed):
    world = World(seed)

    def each_step():
        disturb(world, with_faults=False)
        guests = [
            (key, guest) for desktop in world.desktops.values() for key, guest in desktop.guests.items()
        ]
        alive = [key.job for key, guest in guests if guest.started and not guest.ended]
        assert len(alive) == len(set(alive))

    world.run(150, each_step)
    settle(world)
    check_results(world)


@pytest.mark.parametrize("seed", range(50))
def test_crashes_and_a_bad_network_lose_no_job_and_leak_nothing(seed):
    world = World(seed)
    world.loss = 0.2
    world.run(150, lambda: disturb(world, with_faults=True))
    settle(world)
    check_results(world)


def test_the_disturbances_reach_every_kind_of_ending_and_both_ways():
    endings, ways = set(), set()
    for seed in range(10):
        world = World(seed)
        world.run(200, lambda world=world: disturb(world, with_faults=True))
        settle(world)
        endings |= {
            attempt.ended_by for (task,) in world.home.pool.tasks.values() for attempt in task.attempts
        }
        pool = world.home.pool
        ways |= {move.way for job in pool.jobs.values() for move in explain.job_view(pool, job).moves}
    assert ways == {"disk", "precopy"}
    assert endings >= {"exit", "cancel", "owner", "migrate", "drain", "lost"}
