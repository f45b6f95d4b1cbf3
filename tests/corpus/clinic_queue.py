"""Process-based simulation of a walk-in clinic (M/G/c)."""

import heapq
import itertools
import random
from collections import deque
from statistics import mean, quantiles


class Env:
    def __init__(self):
        self.now = 0.0
        self.events = []
        self.ids = itertools.count()

    def schedule(self, proc, delay=0.0):
        heapq.heappush(self.events, (self.now + delay, next(self.ids), proc))

    def run(self, until):
        while self.events and self.events[0][0] < until:
            self.now, _, proc = heapq.heappop(self.events)
            try:
                request = next(proc)
            except StopIteration:
                continue
            if isinstance(request, Resource):
                request.acquire(proc)
            else:
                self.schedule(proc, request)


class Resource:
    def __init__(self, env, capacity):
        self.env, self.free, self.waiting = env, capacity, deque()

    def acquire(self, proc):
        if self.free:
            self.free -= 1
            self.env.schedule(proc)
        else:
            self.waiting.append(proc)

    def release(self):
        if self.waiting:
            self.env.schedule(self.waiting.popleft())
        else:
            self.free += 1


def visit(resource, duration):
    yield resource
    yield duration
    resource.release()


def patient(env, desk, doctors, stays):
    arrived = env.now
    yield from visit(desk, random.uniform(1, 3))
    yield from visit(doctors, random.lognormvariate(2.2, 0.5))
    stays.append(env.now - arrived)


def arrivals(env, *args):
    while True:
        yield random.expovariate(1 / 4)
        env.schedule(patient(env, *args))


for c in (3, 4, 5):
    random.seed(100)
    env, stays = Env(), []
    env.schedule(arrivals(env, Resource(env, 1), Resource(env, c), stays))
    env.run(until=20000)
    print(f"{c} doctors: n={len(stays)} mean={mean(stays):.3f} p95={quantiles(stays, n=20)[-1]:.3f}")
