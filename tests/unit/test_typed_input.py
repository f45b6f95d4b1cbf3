"""What people type: durations, sizes, requirements, tokens and `config.toml`."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harvester.config import settings
from harvester.config.hours import Hours
from harvester.errors import HarvesterError
from harvester.formatting.units import parse_duration, parse_size
from harvester.jobs import requirement
from harvester.membership.tokens import Token
from harvester.model import MachineInfo, Role
from harvester.protocol.address import Addresses

MACHINE = MachineInfo("lab-2G", 8, 16 << 30, "linux", "x86_64", "3.11")
TOKEN = Token(b"p" * 32, b"c" * 32, b"s" * 32, Role.AGENT, Addresses.parse("[::1]:7461,spare:7462"))


def test_durations_and_sizes():
    durations = {
        "500ms": 0.5,
        "30s": 30,
        "10m": 600,
        "2H": 7200,
        "1d": 86400,
        "1h30m": 5400,
        " 1.5 s": 1.5,
        "0": 0,
    }
    assert {text: parse_duration(text) for text in durations} == durations
    sizes = {"512M": 512 << 20, "2G": 2 << 30, "2GiB": 2 << 30, "2 gb": 2 << 30, "1.5K": 1536}
    assert {text: parse_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("parse", [parse_duration, parse_size])
@pytest.mark.parametrize("text", ["", "10", "-1m", "1,5m", "1e3m", "nanm", "9" * 400 + "m", "1m x"])
def test_an_ambiguous_amount_is_refused(parse, text):
    with pytest.raises(HarvesterError, match="write it like"):
        parse(text)


@pytest.mark.parametrize(
    ("expression", "is_met"),
    [
        ("memory >= 16G and os == 'linux'", True),
        ("memory > 16GiB or dedicated", False),
        ("name == 'lab-2G' and not dedicated", True),
        ("4 < cpus <= 8 and python in ('3.11', '3.12')", True),
    ],
)
def test_requirements(expression, is_met):
    assert requirement.is_met(expression, MACHINE) is is_met


@pytest.mark.parametrize(
    "expression",
    ["9**9**9 > 1", "name.upper()", "python >= '3.9'", "python == 3.11", "os == linux", "cpus", "(" * 299],
)
def test_a_requirement_that_could_mislead_or_run_long_is_refused(expression):
    with pytest.raises(HarvesterError):
        requirement.parse(expression)


@given(st.integers(0, len(str(TOKEN)) - 1), st.characters())
def test_a_token_with_any_character_changed_is_refused(at, character):
    text = str(TOKEN)
    assert Token.parse(text) == TOKEN
    if character != text[at]:
        with pytest.raises(HarvesterError, match="token"):
            Token.parse(text[:at] + character + text[at + 1 :])


def resolve(tmp_path, data, **flags):
    (tmp_path / "config.toml").write_bytes(data)
    return settings.resolve("agent", flags, tmp_path / "config.toml")


def test_a_flag_beats_the_daemons_table_which_beats_the_top_of_the_file(tmp_path):
    data = b'\xef\xbb\xbfgrace = "1m"\r\ncpus = 1\r\nlost_after = "1m"\r\nmax_load = 2\r\n'
    data += b'[agent]\r\ncpus = 3\r\nsensors = ["x11", "tty"]\r\ndedicated = true\r\n'
    chosen = resolve(tmp_path, data, grace="5s")
    expected = {
        "grace": 5,
        "cpus": 3,
        "max_load": 2,
        "sensors": ("x11", "tty"),
        "dedicated": True,
        "idle_after": 120,
    }
    assert chosen.items() >= expected.items()


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (b'idle-afer = "2m"', "did you mean idle-after"),
        (b"idle-after = 2m", "line 1"),
        (b"idle-after = 120", "not a duration"),
        (b'idle-after = "1m"\nidle_after = "2m"', "exactly one value"),
        (b'dedicated = "no"', "neither true nor false"),
        (b"[agnet]\ncpus = 1", "no setting 'agnet'"),
        ("cpus = 1".encode("utf-16"), "save it again as UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, data, told):
    with pytest.raises(HarvesterError, match=f"config.toml.*{told}"):
        resolve(tmp_path, data)


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("always", "Mon 0:00", None),
        ("Mon-Fri 18:00-08:00", "Sat 7:59", "Mon 7:59"),
        ("18:00 \N{EN DASH} 8:00 , SAT-sunday", "Sun 12:00", "Fri 8:00"),
        ("Sun 6pm-12 am", "Sun 23:59", "Mon 0:00"),
        ("Sun 22:00-06:00", "Mon 5:00", "Sun 5:00"),
        ("Fri-Mon 12pm-24:00", "Mon 12:00", "Tue 12:00"),
    ],
)
def test_hours(text, inside, outside):
    def allows(moment):
        parsed = time.strptime(moment, "%a %H:%M")
        return Hours.parse(text).allow(parsed.tm_wday, 60 * parsed.tm_hour + parsed.tm_min)

    assert allows(inside) and not (outside and allows(outside))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "9-5",
        "Mon,Wed 18:00-22:00",
        "Mon 9:00-12:00, 14:00-16:00",
        "8:00-8:00",
        "25:00-1:00",
        "0pm-1pm",
        "Mo",
        "Sat," * 100,
    ],
)
def test_unclear_hours_are_refused(text):
    with pytest.raises(HarvesterError):
        Hours.parse(text)


def test_a_folder_in_the_home_of_an_unknown_user_is_refused_with_its_setting():
    with pytest.raises(HarvesterError, match="--share: '~no-such-user/data' is not the full path"):
        settings.resolve("agent", {"share": "~no-such-user/data"}, None)
