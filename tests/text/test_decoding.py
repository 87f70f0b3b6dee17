"""Incremental decoding and stop strings, against the same done on whole texts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_serve.text.detokenizing import IncrementalDecoder, StopMatcher

PIECES = st.binary(min_size=1, max_size=3) | st.sampled_from(
    [b"\xf0\x9f", b"\x99\x82", b"\xc3", b"\xa9", b"a"]
)


@given(st.lists(PIECES))
def test_pieces_join_to_the_whole_decoding(pieces):
    decoder = IncrementalDecoder()
    text = "".join(decoder.push(piece)[1] for piece in pieces) + decoder.flush()
    assert text == b"".join(pieces).decode(errors="replace")


@given(st.text(min_size=1), st.integers(1, 5))
def test_an_offset_is_that_of_the_character_that_a_piece_begins_in(text, size):
    data, decoder = text.encode(), IncrementalDecoder()
    owners = [i for i, character in enumerate(text) for _ in character.encode()]
    for start in range(0, len(data), size):
        assert decoder.push(data[start : start + size])[0] == owners[start]


def test_an_offset_counts_the_replacement_of_an_abandoned_character():
    decoder = IncrementalDecoder()
    assert [decoder.push(piece) for piece in (b"\xf0\x9f", b"ab")] == [(0, ""), (1, "\ufffdab")]


def release(stops, pieces):
    matcher, released = StopMatcher(tuple(stops)), []
    for piece in pieces:
        released.append(matcher.push(piece))
        if matcher.stopped:
            break
    return [*released, matcher.flush()]


@pytest.mark.parametrize(
    ("stops", "pieces", "released"),
    [
        (["Pari"], ["in", " Paris", "!"], ["in", " ", ""]),
        (["\n\n"], ["a", "\n\n", "b"], ["a", "", ""]),
        (["\n\n"], ["a", "\n", "\n", "b"], ["a", "", "", ""]),
        (["\n\n"], ["a", "\n", "b", "\n"], ["a", "", "\nb", "", "\n"]),
        (["ris", "Par"], [" Paris"], [" ", ""]),
    ],
)
def test_no_part_of_a_stop_leaks_and_a_held_tail_is_released(stops, pieces, released):
    assert release(stops, pieces) == released


@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc", max_size=3)))
def test_the_text_ends_at_the_earliest_match_in_the_first_piece_that_has_one(stops, pieces):
    expected = ""
    for piece in pieces:
        expected += piece
        if starts := [expected.index(stop) for stop in stops if stop in expected]:
            expected = expected[: min(starts)]
            break
    assert "".join(release(stops, pieces)) == expected


def test_a_match_that_ended_too_early_to_count_is_not_found_later():
    matcher = StopMatcher(("a", "ab"))
    assert matcher.push("a", may_stop=False) + matcher.push("c") == "ac"
    assert not matcher.stopped
