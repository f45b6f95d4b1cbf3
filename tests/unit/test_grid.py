"""The rows that `--grid` makes, and what it refuses."""

import msgspec
import pytest

from harvester.client.grid import read_grid
from harvester.errors import HarvesterError


def rows_of(parsed):
    return [row for page in parsed.pages.values() for row in msgspec.msgpack.decode(page)]


def test_every_combination_is_a_row_whose_values_are_as_typed():
    parsed = read_grid(["rate=1e-3, 0.10", "id=007,a=b c"], ["fit", "--rate={rate}"], {"ID": "{id}"})
    assert (parsed.sweep.columns, parsed.sweep.variables, parsed.sweep.size) == (("rate", "id"), ("ID",), 4)
    assert rows_of(parsed) == [["1e-3", "007"], ["1e-3", "a=b c"], ["0.10", "007"], ["0.10", "a=b c"]]


def test_a_grid_runs_on_across_pages():
    values = ",".join(map(str, range(70)))
    parsed = read_grid([f"a={values}", f"b={values}"], ["{a}", "{b}"], {})
    assert list(parsed.pages) == ["rows/0", "rows/1"]
    assert rows_of(parsed) == [[str(a), str(b)] for a in range(70) for b in range(70)]


def test_braces_in_a_script_are_left_alone_and_a_range_is_pointed_out(capfd):
    parsed = read_grid(["a=1-9"], ["python", "-c", "d = {}; print(f'{d}', {a})"], {})
    assert rows_of(parsed) == [["1-9"]]
    assert "is one value" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "words", "complaint"),
    [
        (["a"], "{a}", "not a name with its values"),
        (["=1"], "{a}", "not a name with its values"),
        (["a="], "{a}", "a has an empty value"),
        (["a=1,,2"], "{a}", "a has an empty value"),
        (["a=1,2,1"], "{a}", "the value 1 twice"),
        (["a=1", "a=2"], "{a}", "a is given twice"),
        (["a=1", "b=2"], "{a}", "nothing uses b"),
        (["a=1"], "{a} {seed}", "{seed} is not among its names"),
        (["a=1"], "{a} {a:03d}", "{a:03d} is not among its names"),
        (["a=1"], "{a} {}", "{} is not among its names"),
        (
            [f"{name}=0,1,2,3,4,5,6,7,8,9" for name in "abcdefghi"],
            "{a}{b}{c}{d}{e}{f}{g}{h}{i}",
            "1,000,000,000",
        ),
        ([f"{name}={'x' * 999},1,2,3,4,5,6,7,8,9" for name in "abcdef"], "{a}{b}{c}{d}{e}{f}", "256 MiB"),
        ([f"a={'x' * 70_000}"], "{a} {a}", "128 KiB"),
    ],
)
def test_a_doubtful_grid_is_refused(options, words, complaint):
    with pytest.raises(HarvesterError) as refusal:
        read_grid(options, ["fit", *words.split()], {})
    assert complaint in str(refusal.value)
