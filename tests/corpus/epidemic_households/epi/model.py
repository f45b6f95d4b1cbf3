import logging
import random

from .params import Health

log = logging.getLogger(__name__)


class Person:
    def __init__(self, uid, home):
        self.uid, self.home, self.health = uid, home, Health.SUSCEPTIBLE
        home.append(self)


class Town:
    def __init__(self, params, seed):
        self.p, self.rng, self.people = params, random.Random(seed), []
        for _ in range(params.homes):
            home = []
            for _ in range(self.rng.randint(1, 5)):
                self.people.append(Person(len(self.people), home))
        self.sick = set()
        for person in self.rng.sample(self.people, 5):
            self.expose(person, 1.0)

    def expose(self, person, p):
        if person.health is Health.SUSCEPTIBLE and self.rng.random() < p:
            person.health = Health.INFECTIOUS
            self.sick.add(person)

    def run(self):
        while self.sick:
            yield len(self.sick)
            for case in sorted(self.sick, key=lambda x: x.uid):
                for other in case.home:
                    self.expose(other, self.p.p_home)
                for other in self.rng.sample(self.people, self.p.contacts):
                    self.expose(other, self.p.p_community)
                if self.rng.random() < self.p.p_recover:
                    case.health = Health.RECOVERED
                    self.sick.remove(case)
            log.debug("%d infectious", len(self.sick))
