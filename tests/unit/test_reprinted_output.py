"""Output that is printed again after a job goes back to a checkpoint."""

from hypothesis import given
from hypothesis import strategies as st

from harvester.client.logs import Screen, _common_length, _spans_from


def replay(first, back_to, second, *, is_a_file=False):
    """Shows one attempt, and then a second one that went on from a checkpoint, three bytes at a time."""
    shown = bytearray()

    def take_back(count):
        if is_a_file:
            del shown[-count:]
        return is_a_file

    def read(attempt, offset, length):
        return (first, second)[attempt - 1][offset : offset + length]

    screen = Screen("stdout", shown.extend, take_back)
    screen.show([(1, len(first))], read, is_final=False)
    for length in range(0, len(second), 3):
        screen.show([(1, back_to), (2, length)], read, is_final=False)
    screen.show([(1, back_to), (2, len(second))], read, is_final=True)
    return bytes(shown), screen.has_stale_lines


def test_lines_that_repeat_exactly_are_shown_once(capfd):
    assert replay(b"one\ntwo\nthr", 4, b"two\nthree\n") == (b"one\ntwo\nthree\n", False)
    assert capfd.readouterr().err == ""


def test_a_line_that_differs_is_shown_whole_with_a_notice(capfd):
    shown = replay(b"one\nloss 0.5\nthr", 4, b"loss 0.7\nthree\n")
    assert shown == (b"one\nloss 0.5\nthr\nloss 0.7\nthree\n", True)
    assert "the last 2 line(s) of stdout" in capfd.readouterr().err


def test_lines_that_never_came_again_are_disowned(capfd):
    assert replay(b"one\nerror\n", 0, b"one\n") == (b"one\nerror\n", True)
    assert "the last 1 line(s)" in capfd.readouterr().err


texts = st.text("ab\n", max_size=12).map(str.encode)


@given(texts, texts, texts)
def test_a_file_ends_up_with_only_the_output_that_counted(saved, lost, again):
    assert replay(saved + lost, len(saved), again, is_a_file=True) == (saved + again, False)


pieces = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), unique_by=lambda piece: piece[0]).map(
    sorted
)


@given(pieces, pieces)
def test_what_is_kept_and_what_is_read_make_up_the_new_stream(before, after):
    def spell(stream):
        return [(attempt, at) for attempt, length in stream for at in range(length)]

    kept = _common_length(before, after)
    read = [
        (attempt, at)
        for attempt, start, length in _spans_from(after, kept)
        for at in range(start, start + length)
    ]
    assert spell(before)[:kept] + read == spell(after)
