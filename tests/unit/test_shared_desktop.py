"""How long a pause and a rule last, at a personal desktop and at a shared one."""

import pytest

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester.ipc import messages
from harvester_agent.core import events
from harvester_agent.owner.controls import Controls
from harvester_agent.owner.rules import OwnerRules
from harvester_agent.sensors import login


class Desktop:
    """An agent's controls, beside a folder of logins as logind keeps it."""

    def __init__(self, folder, *, is_shared):
        self._folder = folder
        flags = {"shared_desktop": True} if is_shared else {}
        self._settings = AgentSettings(**settings.resolve("agent", flags, None))
        self.restart()

    def restart(self):
        self._events = []
        self.rules = OwnerRules(self._folder, self._settings)
        self.controls = Controls(self._folder, self.rules, self._events.append, lambda: None)

    def log_in(self, session, began=1):
        (login.SESSIONS / session).write_text(
            f"UID=1000\nCLASS=user\nSEAT=seat0\nACTIVE=1\nREALTIME={began}\n"
        )
        return next(each for each in login.logins() if each.id == session)

    def log_out(self, session):
        (login.SESSIONS / session).write_text("UID=1000\nCLASS=user\nSTATE=closing\n")
        self.controls.review()

    def choose(self, at_screen, memory="100M"):
        self.controls.obey(messages.Pause(None), at_screen)
        self.controls.obey(messages.SetRule("memory", memory), at_screen)

    @property
    def in_force(self):
        told = [each for each in self._events if isinstance(each, events.Paused | events.Resumed)]
        is_paused = bool(told) and isinstance(told[-1], events.Paused)
        return is_paused, self.rules.view.memory_bytes >> 20 if self.rules.chosen else None


@pytest.fixture(autouse=True)
def sessions(tmp_path, monkeypatch):
    monkeypatch.setattr(login, "SESSIONS", tmp_path / "sessions")
    login.SESSIONS.mkdir()


def test_an_owners_choices_outlast_their_login_and_a_restart(tmp_path):
    desk = Desktop(tmp_path, is_shared=False)
    desk.choose(desk.log_in("1"))
    desk.log_out("1")
    assert desk.in_force == (True, 100)
    desk.restart()
    assert desk.in_force == (True, 100)


def test_a_students_choices_last_exactly_as_long_as_their_login(tmp_path):
    desk = Desktop(tmp_path, is_shared=True)
    desk.choose(desk.log_in("1"))
    desk.log_in("2")
    desk.log_out("2")
    desk.restart()
    assert desk.in_force == (True, 100)
    desk.log_out("1")
    assert desk.in_force == (False, None)
    assert not (tmp_path / "logins.json").exists()


def test_a_login_with_the_same_id_after_a_reboot_inherits_nothing(tmp_path):
    desk = Desktop(tmp_path, is_shared=True)
    desk.choose(desk.log_in("1"))
    desk.log_in("1", began=2)
    desk.restart()
    assert desk.in_force == (False, None)


def test_what_root_has_chosen_survives_whatever_a_student_does(tmp_path):
    desk = Desktop(tmp_path, is_shared=True)
    desk.choose(None, "200M")
    student = desk.log_in("1")
    desk.controls.obey(messages.ResetRules(), student)
    desk.choose(student)
    with pytest.raises(HarvesterError, match="root has paused"):
        desk.controls.obey(messages.Resume(), student)
    assert desk.in_force == (True, 100)
    desk.log_out("1")
    assert desk.in_force == (True, 200)
