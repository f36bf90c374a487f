import pytest
from hypothesis import given
from hypothesis import strategies as st

from logit_loom.core import InvalidInput
from logit_loom.transforms.stops import Held, Stops

BYTES = st.lists(st.sampled_from(b"ab\0\xc3\xa9\xe2\x82\xac\xff"), max_size=4).map(bytes)


@given(st.lists(BYTES, max_size=12), st.lists(BYTES.filter(bool), max_size=3))
def test_streaming_equals_searching_the_whole_output(pieces, sequences):
    stops, held, data, shown = Stops(sequences), Held(), b"", ""
    for piece in pieces:
        data += piece
        text, held, stop = stops.feed(held, piece)
        shown += text
        if starts := [data.index(s) for s in sequences if s in data]:
            assert data.index(stop) == min(starts)
            assert shown == data[: min(starts)].decode(errors="replace")
            return
        assert stop is None
    assert shown + stops.flush(held)[0] == data.decode(errors="replace")


def feed(stops, *pieces, held=Held()):  # noqa: B008
    texts = []
    for piece in pieces:
        text, held, stop = stops.feed(held, piece)
        texts.append(text)
    return texts, held, stop


def test_text_is_held_no_longer_than_it_must_be():
    texts, _, _ = feed(Stops("END"), b"xE", b"N", b"t\xc3", b"\xa9")
    assert texts == ["x", "", "ENt", "é"]


def test_a_flush_keeps_a_match_possible_and_shows_nothing_twice():
    stops = Stops("END")
    rest, held, _ = stops.flush(feed(stops, b"xEN")[1])
    assert rest == "EN"
    assert feed(stops, b"D!", held=held)[::2] == ([""], b"END")
    assert feed(stops, b"t", held=held)[::2] == (["t"], None)


@pytest.mark.parametrize(
    "stop", ["", [b""], [3], 3, "\ud800", "x" * 5000], ids=lambda s: ascii(s)[:9]
)
def test_bad_stop_sequences(stop):
    with pytest.raises(InvalidInput):
        Stops(stop)
