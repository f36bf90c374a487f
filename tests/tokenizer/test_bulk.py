"""Streams, batches and chunks."""

import io
import itertools
import random
import threading
import tracemalloc
import unicodedata

import numpy as np
import pytest

from logit_loom.core import CancellationToken, Cancelled, InvalidInput
from logit_loom.tokenizer import Tokenizer, batching
from logit_loom.tokenizer.schemes import SCHEMES
from logit_loom.tokenizer.streaming import BLOCK, Stream
from tests.tokenizer.support import (
    TANGLED,
    USER_DEFINED,
    damaged,
    flat,
    tangled_texts,
    write_gguf,
)

# Each is settled only by what comes long after its start.
FAR_SIGHTED = [
    "a\n" + " " * 70 + "\n" + " " * 70 + "b",
    "中" + "A" * 70 + "b 中" + "A" * 70 + " ",
    "e" + "\u0334" * 40 + "\u0301",
    "!" + "\n/" * 40 + "1" * 50,
    "<|end|>K<|end|>\u212a<think>\u0338",
]


def in_blocks(tokenizer, data, chance):
    """Far smaller blocks than ``encode_stream`` gathers, so that every place is an edge."""
    cuts = sorted(chance.randrange(len(data) + 1) for _ in range(len(data) // 6))
    blocks = (data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)]))
    return flat(Stream(tokenizer._kernel, tokenizer._pipeline(True)).encode(blocks, least=1))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_stream_has_the_ids_of_the_whole(scheme, hostile, texts):
    tokenizer, chance = Tokenizer.from_file(hostile(scheme, "json")), random.Random(scheme)
    for text in texts[:100]:
        data = damaged(
            unicodedata.normalize("NFD", text) + chance.choice(FAR_SIGHTED) + text, chance
        )
        assert in_blocks(tokenizer, data, chance) == tokenizer.encode(data, special=True).tolist()


def test_a_stream_untangles_added_tokens(tmp_path):
    path = write_gguf(tmp_path / "v.gguf", added=[(text, USER_DEFINED) for text in TANGLED])
    tokenizer, data = Tokenizer.from_file(path), "".join(tangled_texts()).encode()
    assert in_blocks(tokenizer, data, random.Random(0)) == tokenizer.encode(data).tolist()


def test_what_a_stream_reads_from(normalising, texts, tmp_path):
    text = "".join(texts) * 5
    (path := tmp_path / "text").write_bytes(data := text.encode())
    assert len(data) > BLOCK
    for source in path, io.BytesIO(data), io.StringIO(text, newline=""), texts * 5, iter([data]):
        assert np.array_equal(
            np.hstack([*normalising.encode_stream(source)]), normalising.encode(text)
        )
    assert list(normalising.encode_stream([])) == []
    with pytest.raises(InvalidInput, match="does not exist"):
        next(normalising.encode_stream(tmp_path / "absent"))


@pytest.mark.parametrize("line", ["Some words, and 12 more.\n", "0123456789", ".\n", "字，"])
def test_a_stream_takes_bounded_memory(line, normalising):
    block = (line * (BLOCK // len(line.encode()))).encode()
    tracemalloc.start()
    count = sum(map(len, normalising.encode_stream(itertools.repeat(block, 32))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count > 32 * BLOCK / 8
    assert peak < 24 * BLOCK


def test_a_stream_can_be_cancelled(gpt2):
    cancel = CancellationToken()
    stream = gpt2.encode_stream(itertools.repeat("word " * 1000), cancel=cancel)
    assert len(next(stream))
    cancel.cancel()
    with pytest.raises(Cancelled):
        next(stream)


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(batching, "GROUP_TEXTS", 4)


def pool_threads():
    return [thread for thread in threading.enumerate() if "logit-loom-tokenizer" in thread.name]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_batch_keeps_its_order(threads, gpt2, normalising, texts, small_groups):
    # Side by side, these would spell an added token and an accent.
    batch = [*texts, "", "<thi", "nk>", "e", b"\xcc\x81", "<|end|>", "", "a" * 300_000, ""]
    for tokenizer in gpt2, normalising:
        found = tokenizer.encode_batch(iter(batch), threads=threads, special=True)
        assert [ids.tolist() for ids in found] == [
            tokenizer.encode(text, special=True).tolist() for text in batch
        ]
        assert list(tokenizer.encode_batch([], threads=threads)) == []
    assert not pool_threads()


def test_a_batch_reads_only_so_far_ahead(gpt2, small_groups):
    counter = itertools.count()
    batch = gpt2.encode_batch(map(str, counter), threads=3, queue=5)
    assert gpt2.decode(next(batch)) == b"0"
    assert 1 <= len(pool_threads()) <= 2
    assert next(counter) == 5 * 4 + 1
    batch.close()
    assert not pool_threads()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_batch_gives_all_that_came_before_a_bad_text(threads, gpt2, small_groups):
    found = []
    with pytest.raises(InvalidInput, match="text 10 of the batch: the text must be str or bytes"):
        found.extend(gpt2.encode_batch([*"0123456789", None, "a"], threads=threads))
    assert gpt2.decode(flat(found)) == b"0123456789"


@pytest.mark.parametrize("threads", [1, 2])
def test_a_batch_can_be_cancelled(threads, gpt2):
    cancel = CancellationToken()
    batch = gpt2.encode_batch(itertools.repeat("word"), threads=threads, cancel=cancel)
    assert next(batch).tolist() == [4775]
    cancel.cancel()
    with pytest.raises(Cancelled):
        next(batch)
    assert not pool_threads()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_gives_all_that_was_read_before_its_source_failed(threads, gpt2):
    def read():
        yield from ("one", "two")
        raise OSError("the disk is gone")

    batch = gpt2.encode_batch(read(), threads=threads)
    assert [gpt2.decode(next(batch)) for _ in range(2)] == [b"one", b"two"]
    with pytest.raises(OSError, match="the disk is gone"):
        next(batch)


def test_a_cancellation_reaches_inside_a_long_text(gpt2):
    class Fuse(CancellationToken):
        polls = itertools.count()
        cancelled = property(lambda self: next(self.polls) > 3)

    with pytest.raises(Cancelled):
        next(gpt2.encode_batch(["word " * BLOCK], cancel=Fuse()))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_long_text_is_shared_out_with_the_same_ids(scheme, hostile, texts, monkeypatch):
    monkeypatch.setattr(batching, "GROUP_SIZE", 40)
    tokenizer, text = Tokenizer.from_file(hostile(scheme, "json")), "好，A\r\n".join(texts[:60])
    batch = ["a", text, text.encode(), "b"]
    assert [ids.tolist() for ids in tokenizer.encode_batch(batch, threads=2)] == [
        tokenizer.encode(text).tolist() for text in batch
    ]
    with pytest.raises(InvalidInput, match=f"text 1 of the batch: .* at index {len(text)},"):
        list(tokenizer.encode_batch(["a", text + "\ud800" + text], threads=2))


def test_a_long_text_is_not_cut_inside_an_added_token(tmp_path):
    tokenizer = Tokenizer.from_file(write_gguf(tmp_path / "v.gguf", added=[("a b", USER_DEFINED)]))
    assert len(next(tokenizer.encode_batch(["a b" * 100_000]))) == 100_000


@pytest.mark.parametrize(("budget", "overlap"), [(12, 0), (13, 12), (40, 9), (10_000, 5)])
def test_chunks_fit_and_cover_the_text(budget, overlap, gpt2, normalising, texts):
    text = "".join(texts[: 3 if overlap == 12 else 12]) + "<think>" * 30 + "a" * 500
    for tokenizer, whole in itertools.product((gpt2, normalising), (text, text.encode())):
        covered, start = 0, -1
        for chunk in tokenizer.chunk(whole, budget, overlap=overlap):
            assert start < chunk.start <= covered < chunk.end
            assert overlap or chunk.start == covered
            assert chunk.text == whole[chunk.start : chunk.end]
            assert chunk.tokens.tolist() == tokenizer.encode(chunk.text).tolist()
            assert len(chunk.tokens) <= budget
            assert isinstance(whole, str) or chunk.text.decode()
            covered, start = chunk.end, chunk.start
        assert covered == len(whole)


def test_chunks_are_full_and_overlap_as_asked(gpt2):
    text = " one two three four five six seven eight"
    assert [chunk.text for chunk in gpt2.chunk(text, 4, overlap=1)] == [
        " one two three four",
        " four five six seven",
        " seven eight",
    ]
    assert list(gpt2.chunk("", 4)) == []


def test_chunks_of_invalid_bytes(gpt2):
    data = b"\x80\x80\xff\xe4\xb8\x80\x80\xe4\xb8"
    assert (
        b"|".join(c.text for c in gpt2.chunk(data, 1))
        == b"\x80|\x80|\xff|\xe4\xb8\x80|\x80|\xe4\xb8"
    )


def test_a_character_that_cannot_fit(gpt2):
    chunks = gpt2.chunk("ab 𓀀", 2, overlap=1)
    with pytest.raises(InvalidInput, match="character at index 3 takes more than the budget of 2"):
        list(chunks)
