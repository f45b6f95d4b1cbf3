"""A login may lend less than the admin's settings say, and never more."""

import json

import pytest

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester_agent.owner import rules

CONFIG = """
hours = "18:00-08:00, Sat-Sun"
cpus = 4
memory = "256M"
on-battery = false
keep-awake = false
busy-programs = ["matlab"]
"""
MONDAY, SATURDAY = 0, 5
NOON, NIGHT = 12 * 60, 23 * 60


@pytest.fixture
def open_book(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "usable_cores", lambda: list(range(8)))

    def open_with(config, **stored):
        if stored:
            choices = {name.replace("_", "-"): text for name, text in stored.items()}
            (tmp_path / "rules.json").write_text(json.dumps({"format": 1, "rules": choices}))
        (tmp_path / "config.toml").write_text(config)
        chosen = settings.resolve("agent", {}, tmp_path / "config.toml")
        return rules.OwnerRules(tmp_path, AgentSettings(**chosen))

    return open_with


@pytest.mark.parametrize(
    ("rule", "more", "less"),
    [
        ("hours", "always", "Sat-Sun"),
        ("hours", "17:59-08:00", "Sun 18:00-08:00"),
        ("cpus", "5", "4"),
        ("memory", "257M", "128M"),
        ("on-battery", "true", "false"),
        ("keep_awake", "TRUE", "false"),
    ],
)
def test_more_is_refused_only_where_the_admin_set_a_limit(open_book, rule, more, less):
    book = open_book(CONFIG)
    before = book.view
    with pytest.raises(HarvesterError, match="the admin's limit is"):
        book.choose(rule, more)
    assert book.view == open_book(CONFIG).view == before
    book.choose(rule, less)
    assert book.chosen == (rule.replace("_", "-"),)
    open_book("").choose(rule, more)


def test_the_admins_busy_programs_cannot_be_dropped(open_book):
    book = open_book(CONFIG)
    book.choose("busy-programs", "blender")
    assert book.view.busy_programs == ("matlab", "blender")
    book.choose("busy-programs", "")
    assert book.view.busy_programs == ("matlab",)


def test_stored_choices_beyond_the_limits_open_and_are_held_to_them(open_book):
    admins = open_book(CONFIG).view
    book = open_book(CONFIG, hours="always", cpus="8", memory="512M", on_battery="true", keep_awake="true")
    assert (book.damage, book.view, book.chosen) == ("", admins, ())
    assert not book.lends_at(MONDAY, NOON)
    assert open_book("").view.memory_bytes == 512 << 20


def test_stored_hours_that_overlap_the_admins_lend_only_when_both_allow(open_book):
    book = open_book(CONFIG, hours="Mon-Fri")
    assert book.lends_at(MONDAY, NIGHT)
    assert not book.lends_at(MONDAY, NOON)
    assert not book.lends_at(SATURDAY, NOON)
    assert book.view.hours == "Mon-Fri, but only within 18:00-08:00, Sat-Sun"
