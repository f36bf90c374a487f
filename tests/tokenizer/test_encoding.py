"""Encoding, counting and decoding one text."""

import array
import itertools
import pickle
import random
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logit_loom.core import InvalidInput
from logit_loom.tokenizer import Tokenizer
from logit_loom.tokenizer.kernel import MAX_PIECE_BYTES
from tests.tokenizer.support import BYTES, damaged, write_gguf
from xtask.bench import tokenizer_inputs as inputs

HELLO = [15496, 11, 995, 0]


def test_text_and_bytes_give_an_array(gpt2):
    for text in "Hello, world!", b"Hello, world!", bytearray(b"Hello, world!"):
        ids = gpt2.encode(text)
        assert (ids.dtype, ids.tolist()) == (np.int32, HELLO)
    assert (gpt2.encode("").tolist(), gpt2.count(""), gpt2.decode([])) == ([], 0, b"")
    assert (gpt2.size, dict(gpt2.special)) == (50257, {"<|endoftext|>": 50256})


@given(st.binary(max_size=200))
def test_any_bytes_round_trip(gpt2, data):
    assert gpt2.decode(gpt2.encode(data)) == data


def test_invalid_bytes_pass_through_normalising(normalising):
    ids = normalising.encode(b"\xffe\xcc\x81\xcc\xe4\xb8")
    assert normalising.decode(ids) == b"\xff\xc3\xa9\xcc\xe4\xb8"


def test_special_tokens_are_plain_text_unless_allowed(normalising):
    end, longer = normalising.special["<|end|>"], normalising.special["<|end|>K"]
    think, text = normalising.encode("<think>")[0], "<|end|>K<think><|end|>"

    def added(special):
        ids = normalising.encode(text, special=special).tolist()
        assert normalising.decode(ids) == text.encode()
        assert normalising.count(text, special=special) == len(ids)
        return [token for token in ids if token in (end, longer, think)]

    assert added(False) == added([]) == [think]
    assert added(True) == [longer, think, end]
    assert added({"<|end|>"}) == [end, think, end]
    assert longer not in normalising.encode("<|end|>\u212a", special=True)  # NFC makes it a K.
    assert normalising.encode("<think>" * 600).tolist() == [think] * 600
    for wrong, message in (["<|ned|>"], "did you mean"), ("<|end|>", "must be a list"), (1, "list"):
        with pytest.raises(InvalidInput, match=message):
            normalising.encode(text, special=wrong)


def test_offsets_are_of_each_tokens_bytes(gpt2, texts):
    chance = random.Random(0)
    for data in (damaged(text, chance) + b"<|endoftext|>" for text in texts[:50]):
        ids, offsets = gpt2.encode_with_offsets(data, special=True)
        spans = itertools.pairwise(offsets)
        assert [data[a:b] for a, b in spans] == [gpt2.decode([token]) for token in ids]


def test_offsets_are_into_the_text_as_it_was_given(normalising, texts):
    ids, offsets = normalising.encode_with_offsets("<think>e\u0301\u0958 \u212a")
    assert normalising.decode(ids).decode() == "<think>é\u0915\u093c K"
    assert sorted(set(offsets.tolist())) == [0, 7, 13, 14, 17]
    for text in texts:
        data = unicodedata.normalize("NFD", text).encode()
        ids, offsets = normalising.encode_with_offsets(data)
        assert (offsets[0], offsets[-1], len(offsets)) == (0, len(data), len(ids) + 1)
        assert np.all(np.diff(offsets) >= 0)


@pytest.mark.parametrize("kind", [np.uint16, np.int32, np.uint32, np.int64])
def test_encoding_into_a_buffer_touches_only_its_start(kind, gpt2):
    out = np.full(9, 7, kind)
    assert gpt2.encode_into("Hello, world!", out[1:]) == 4
    assert out.tolist() == [7, *HELLO, 7, 7, 7, 7]
    with pytest.raises(InvalidInput, match="has 5 tokens and the buffer holds only the first 1"):
        gpt2.encode_into("a b c d e", out[7:8])
    assert out[-1] == 7


def test_which_buffers_will_do(gpt2):
    assert gpt2.encode_into("Hello, world!", out := array.array("i", [0] * 4)) == 4
    assert list(out) == HELLO
    wrong = [np.zeros(9, kind) for kind in (np.int16, np.uint8, np.float32, ">i4", object, "M8[s]")]
    ids = np.zeros(8, np.int32)
    for out in *wrong, ids[::2], ids.reshape(2, 4), np.frombuffer(bytes(32), np.int32), [0], None:
        with pytest.raises(InvalidInput, match="out "):
            gpt2.encode_into("a", out)


def test_a_count_stops_just_over_its_limit(gpt2, normalising, texts):
    for tokenizer in gpt2, normalising:
        text = "".join(texts[:30])
        count = len(tokenizer.encode(text))
        assert tokenizer.count(text) == count
        for limit in 0, 1, 100, count - 1, count, count + 1, 2**62:
            assert tokenizer.count(text, limit=limit) == min(count, limit + 1)


@pytest.mark.parametrize("start", ["a word ", "a"])
def test_a_count_with_a_limit_reads_no_further(start, gpt2):
    assert gpt2.count(start * 100_000 + "\ud800", limit=10) == 11


def test_a_lone_surrogate_is_named_wherever_it_comes_in(gpt2):
    text = "ab " * 300 + "\udc80"
    for call in (
        gpt2.encode,
        gpt2.count,
        lambda text: gpt2.count(text, limit=305),
        lambda text: list(gpt2.chunk(text, 9)),
        lambda text: list(gpt2.encode_batch([text])),
        lambda text: list(gpt2.encode_stream([text])),
    ):
        with pytest.raises(InvalidInput, match=r"lone surrogate U\+DC80 at index 900"):
            call(text)


def test_a_byte_that_the_vocabulary_lacks(tmp_path):
    tokenizer = Tokenizer.from_file(write_gguf(tmp_path / "v.gguf", tokens=BYTES[5:]))
    text = "ab " * 100_000 + "\x04\x03"
    for call in (
        tokenizer.encode,
        tokenizer.count,
        lambda text: list(tokenizer.encode_stream([text])),
        lambda text: list(tokenizer.encode_batch(["first", text])),
        lambda text: list(tokenizer.chunk(text, 50_000)),
    ):
        with pytest.raises(InvalidInput, match="no token for the byte 0x04 at offset 300000"):
            call(text)
    assert tokenizer.decode(tokenizer.encode("ab")) == b"ab"


def test_a_piece_over_the_limit(gpt2):
    with pytest.raises(InvalidInput, match=f"over {MAX_PIECE_BYTES} bytes from offset 2"):
        gpt2.count(b"a\n" + b"a" * (MAX_PIECE_BYTES + 1))


def test_marks_in_the_worst_order_take_no_quadratic_time(normalising):
    ids = normalising.encode("1" + "\u0301\u0323" * 100_000)
    assert normalising.decode(ids).decode() == "1" + "\u0323" * 100_000 + "\u0301" * 100_000


def test_decoding(gpt2):
    ids = np.array(HELLO * 2, np.uint16)
    for given_ids in HELLO, iter(HELLO), ids[:4], np.repeat(HELLO, 2)[::2], list(ids[:4]):
        assert gpt2.decode(given_ids) == b"Hello, world!"
    assert gpt2.decode([50256] * 9) == b"<|endoftext|>" * 9
    assert gpt2.decode(gpt2.encode("語")[:1]) == "語".encode()[:2]


@pytest.mark.parametrize(
    "ids",
    [
        *([[50257], [-1], [2**64], [1.0], [True], "ab", 3]),
        *map(np.array, ([0, 50257], [-1], [2**64 - 1], [[0, 0]], [0.0])),
    ],
)
def test_an_id_out_of_range(ids, gpt2):
    with pytest.raises(InvalidInput, match=r"0 to 50256|must be a list"):
        gpt2.decode(ids)


def test_arguments_of_the_wrong_kind(gpt2):
    for call, message in (
        (lambda: gpt2.encode(["a"]), "must be str or bytes"),
        (lambda: gpt2.count(None, limit=3), "must be str or bytes"),
        (lambda: gpt2.count("a", limit=-1), "limit must be"),
        (lambda: gpt2.encode_batch("abc"), "must be a list of texts"),
        (lambda: gpt2.encode_batch([], threads=0), "threads must be"),
        (lambda: gpt2.encode_batch([], cancel=True), "cancel must be"),
        (lambda: gpt2.encode_stream("notes.txt"), "pathlib.Path"),
        (lambda: gpt2.chunk(3, 5), "must be str or bytes"),
        (lambda: gpt2.chunk("a", 5, overlap=5), "overlap must be an integer from 0 to 4"),
        (lambda: gpt2.qualify(None), "oracle must be"),
        (lambda: Tokenizer("tokenizer.json"), "from_file"),
        (lambda: Tokenizer.from_file(inputs.gpt2_json(), cache_bytes=0), "cache_bytes must be"),
    ):
        with pytest.raises(InvalidInput, match=message):
            call()


def test_a_tokenizer_can_go_to_another_process(normalising, texts):
    copy = pickle.loads(pickle.dumps(normalising))
    assert copy.identity == normalising.identity
    assert copy.encode(texts[0]).tolist() == normalising.encode(texts[0]).tolist()
