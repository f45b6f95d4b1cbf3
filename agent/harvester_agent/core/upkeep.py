"""Follows what the machine's own coordinator asks beside running guests: its settings, and checkups."""

from harvester.model.central_settings import SettingAnswer, SettingValues
from harvester.protocol.messages import Checkup, Orders
from harvester_agent.core.actions import Action, Configure, Examine


class Upkeep:
    """Orders repeat each wish until it has been met, and this turns it into an action only once."""

    def __init__(self) -> None:
        self.answers: tuple[SettingAnswer, ...] = ()
        self.checkup: Checkup | None = None
        self._values: SettingValues = ()
        self._has_recalled = False
        self._is_examining = False

    def obey(self, orders: Orders) -> list[Action]:
        actions: list[Action] = []
        if orders.settings != self._values:
            self._values = orders.settings
            actions.append(Configure(orders.settings))
        if self.checkup and self.checkup.id != orders.checkup:
            self.checkup = None
        if orders.checkup and not (self.checkup or self._is_examining):
            self._is_examining = True
            actions.append(Examine(orders.checkup))
        return actions

    def note_answers(self, answers: tuple[SettingAnswer, ...]) -> None:
        self.answers = answers
        if not self._has_recalled:  # The first answers are to the settings that the last agent stored.
            self._has_recalled = True
            self._values = tuple((answer.name, answer.value) for answer in answers)

    def note_checkup(self, checkup: Checkup) -> None:
        self.checkup = checkup
        self._is_examining = False
