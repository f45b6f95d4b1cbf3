"""Runs a small pool through the usual faults, on desktops that sleep and are woken."""

import math

from msgspec.structs import replace

from harvester_simulator.fault_injection import FaultScenario
from harvester_simulator.power import interface_of

_OWN_IDLE_S = (8.0, 15.0, 400.0)
_RESUME_S = 2.0


class PowerFaultScenario(FaultScenario):
    """One seed's run. In a pool of one site on one subnet, every job must end with no help from an owner."""

    def __init__(self, seed: int, *, checks_every_step: bool = True) -> None:
        super().__init__(seed, checks_every_step=checks_every_step)
        rng = self._rng
        self._can_wake_all = len(self._sites) == 1 and rng.random() < 0.7
        for site in self._sites:
            site.wakes = ("*",)
        for number, desktop in enumerate(self._desktops, 1):
            is_ordinary = self._can_wake_all or rng.random() < 0.5
            power = desktop.power
            power.card_wakes = is_ordinary or rng.random() < 0.7
            desktop.set_power_conditions(
                replace(
                    power.conditions,
                    may_keep_awake=is_ordinary or rng.random() < 0.7,
                    interfaces=(interface_of(number, 0 if self._can_wake_all else rng.randint(0, 1)),),
                )
            )
            power.sleep_when_idle_for(rng.choice(_OWN_IDLE_S[1:] if is_ordinary else _OWN_IDLE_S), _RESUME_S)

    def _disturb(self) -> None:
        super()._disturb()
        if self._rng.random() < 0.1:  # An owner asks for sleep.
            self._rng.choice(self._desktops).power.begin_to_sleep()

    def _settle(self) -> None:
        for desktop in self._desktops:
            # A machine whose word of its sleep was lost cannot be woken, so its owner comes once more.
            if not (self._can_wake_all and self._is_known_to_be_wakeable(desktop.key, desktop.home)):
                desktop.power.sleep_when_idle_for(math.inf)
                desktop.visit(0)
        super()._settle()

    def _is_known_to_be_wakeable(self, machine: str, home: str) -> bool:
        core = self.world.sites[home].core
        known = core.state.machines.get(machine) if core else None
        return bool(known and known.sleep and known.sleep.notice.windows)

    def _wind_down(self) -> None:
        for desktop in self._desktops:
            desktop.power.sleep_when_idle_for(math.inf)
            desktop.visit(0)
        super()._wind_down()
