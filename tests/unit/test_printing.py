"""Output that is printed again after a job goes back to a checkpoint."""

from hypothesis import given
from hypothesis import strategies as st

from harvester.client.printing import Screen, _common_length, _spans


def replay(capfd, first, back_to, second):
    screen = Screen("stdout", 1)
    screen.show(first)
    screen.position = back_to
    for at in range(0, len(second), 3):
        screen.show(second[at : at + 3])
    screen.finish()
    return capfd.readouterr()


def test_lines_that_repeat_exactly_are_shown_once(capfd):
    assert replay(capfd, b"one\ntwo\nthr", 4, b"two\nthree\n") == ("one\ntwo\nthree\n", "")


def test_a_line_that_differs_is_shown_whole_with_a_notice(capfd):
    out, err = replay(capfd, b"one\nloss 0.5\nthr", 4, b"loss 0.7\nthree\n")
    assert out == "one\nloss 0.5\nthr\nloss 0.7\nthree\n" and "the last 2 line(s) of stdout" in err


def test_lines_that_never_came_again_are_disowned(capfd):
    out, err = replay(capfd, b"one\nerror\n", 0, b"one\n")
    assert out == "one\nerror\n" and "the last 1 line(s)" in err


pieces = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), unique_by=lambda piece: piece[0]).map(
    sorted
)


@given(pieces, pieces)
def test_what_is_kept_and_what_is_read_make_up_the_new_stream(before, after):
    def spell(stream):
        return [(attempt, at) for attempt, length in stream for at in range(length)]

    kept = _common_length(before, after)
    read = [
        (attempt, at) for attempt, start, length in _spans(after, kept) for at in range(start, start + length)
    ]
    assert spell(before)[:kept] + read == spell(after)
