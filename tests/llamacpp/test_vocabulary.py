from pathlib import Path

import llama_cpp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logit_loom.core import InvalidInput
from logit_loom.llamacpp import vocabulary
from logit_loom.runtime import Loom
from tests.support.tiny import LONG, LONG_PIECE, write_tiny

FRAGMENTS = st.sampled_from(["<|end|>", "<s>", "<think>", "<|", "a", " a", "b", " ", "\n", "é"])


@given(st.binary(max_size=40))
def test_any_bytes_survive(tiny, tiny_spm, data):
    assert tiny.detokenize(tiny.tokenize(data)) == data
    if "▁".encode() not in data:
        assert (
            tiny_spm.detokenize(tiny_spm.backend.vocabulary.tokenize(data, continues=True)) == data
        )


def test_nul_and_long_pieces_survive(smollm, tiny):
    assert smollm.detokenize(smollm.tokenize("a\0b\0")) == b"a\0b\0"
    assert tiny.detokenize([LONG, 0]) == LONG_PIECE + b"\0"


@given(st.lists(FRAGMENTS).map("".join))
def test_special_tokenization_is_the_engines(tiny, tiny_spm, text):
    for loom in (tiny, tiny_spm):
        vocab = llama_cpp.llama_model_get_vocab(loom.backend._owner.get())
        data, buffer = text.encode(), (llama_cpp.llama_token * 1000)()
        count = llama_cpp.llama_tokenize(vocab, data, len(data), buffer, 1000, False, True)
        assert loom.tokenize(text, special=True) == buffer[:count]


def test_a_byte_with_no_token_is_named(smollm):
    with pytest.raises(InvalidInput, match="0x04 at offset 3"):
        smollm.tokenize("éa\x04")


def test_a_sentencepiece_vocabulary_that_lacks_a_byte_does_not_abort(tmp_path):
    def no_byte_fallback(writer, tensors):
        writer.kv_data[0]["tokenizer.ggml.token_type"].value[ord("q")] = 1

    path = write_tiny(
        tmp_path / "m.gguf", sentencepiece=True, tokens={ord("q"): "zz"}, edit=no_byte_fallback
    )
    with Loom.load(path) as loom, pytest.raises(InvalidInput, match="0x71"):
        loom.tokenize("a q")


@pytest.mark.parametrize(
    ("pre", "unit"),
    [("falcon", "."), ("tekken", "//\n"), ("exaone-moe", "word "), ("gpt-4o", ".\x1f")],
)
def test_one_long_match_does_not_overflow_the_stack(tmp_path, pre, unit):
    with Loom.load(write_tiny(tmp_path / "m.gguf", pre=pre)) as loom:
        assert bytes(loom.tokenize(unit * 40_000)) == unit.encode() * 40_000
        with pytest.raises(InvalidInput, match=str(vocabulary.MAX_SEGMENT)):
            loom.tokenize("." * (vocabulary.MAX_SEGMENT + 1))


def test_cutting_a_long_text_changes_no_token(smollm, monkeypatch):
    text = Path(__file__).read_text() + "one long line of words, " * 99
    whole = smollm.tokenize(text)
    monkeypatch.setattr(vocabulary, "MAX_SEGMENT", 400)
    assert smollm.tokenize(text) == whole


def test_sentencepieces_space_sign_stays_itself(tiny_spm):
    assert tiny_spm.detokenize(tiny_spm.tokenize("a▁▂a")) == " a▁▂a".encode()


@pytest.mark.parametrize("token", [-1, 263, 2**40, 1.0, None])
def test_a_token_id_out_of_range(tiny, token):
    with pytest.raises(InvalidInput, match="0 to 262"):
        tiny.detokenize([token])
