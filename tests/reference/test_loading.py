"""What the reference refuses, and how."""

import contextlib

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logit_loom.core import Allocation, Incompatible, InvalidInput, Unsupported
from logit_loom.reference import Reference, Rounding
from logit_loom.runtime import Loom
from logit_loom.testing import FULL_KINDS, tiny_model
from tests.reference.decoding import TOKENS, logits
from tests.support.tiny import SIZE


def setting(key, value):
    def edit(writer, tensors):
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


def tensor(name, *shape, format=None):
    def edit(writer, tensors):
        tensors.pop(name, None)
        if shape:
            values = np.ones(shape, np.uint8 if format else np.float32)
            writer.add_tensor(name, values, raw_dtype=format and gguf.GGMLQuantizationType[format])

    return edit


@pytest.mark.parametrize(
    ("kind", "edit", "error", "message"),
    [
        ("dense", setting("general.architecture", "mamba"), Unsupported, "'mamba', not one of"),
        ("dense", setting("llama.rope.scaling.type", "ntk"), Unsupported, "scaling is 'ntk'"),
        ("dense", setting("llama.attention.causal", False), Unsupported, "attention.causal"),
        ("dense", setting("llama.attention.head_count", [2, 4]), Unsupported, "block to block"),
        ("dense", setting("prism.hadamard.version", 1), Unsupported, "Hadamard"),
        ("dense", tensor("blk.0.attn_q_norm.weight", 32), Unsupported, "blk.0.attn_q_norm.weight"),
        ("dense", tensor("output.weight", SIZE, 18, format="Q1_0"), InvalidInput, "the shape"),
        ("dense", tensor("blk.0.ffn_down.weight", 64, 18, format="Q1_0"), Unsupported, "Q1_0"),
        ("dense", tensor("blk.1.ffn_up.weight"), InvalidInput, "lacks the tensor blk.1.ffn_up"),
        ("dense", tensor("token_embd.weight"), InvalidInput, "token_embd.weight"),
        ("dense", tensor("blk.0.attn_k.weight", 64, 32), InvalidInput, r"calls for \(32, 64\)"),
        ("dense", setting("llama.block_count", None), InvalidInput, "lacks the key llama.block"),
        ("dense", setting("llama.block_count", 1), Unsupported, "the tensor blk.1."),
        ("dense", setting("llama.attention.head_count_kv", 3), InvalidInput, "multiple of 3"),
        ("dense", setting("tokenizer.ggml.tokens", ["a"]), InvalidInput, "a list of 263"),
        ("full-deepseek2", setting("deepseek2.expert_gating_func", 4), Unsupported, "gating_func"),
        ("full-qwen4exp", tensor("per_layer_token_embd.weight", 9, 16), InvalidInput, "240, 16"),
    ],
)
def test_a_file_is_refused_with_the_cause(kind, edit, error, message, tmp_path):
    path = tiny_model(tmp_path / "bent.gguf", kind, edit=edit)
    with pytest.raises(error, match=f"bent.gguf: .*{message}"):
        Reference.load(path)


@settings(max_examples=60)
@given(
    st.sampled_from(FULL_KINDS),
    st.integers(0, 99),
    st.sampled_from([None, 0, 1, 3, -1, 2**24, 1e-30, np.nan, True, "x", [0], [1, 2], ["x"]]),
)
def test_any_setting_is_refused_or_runs(tmp_path_factory, kind, which, value):
    def edit(writer, tensors):
        keys = list(writer.kv_data[0])
        setting(keys[which % len(keys)], value)(writer, tensors)

    path = tiny_model(tmp_path_factory.getbasetemp() / "any.gguf", kind, edit=edit)
    with contextlib.suppress(InvalidInput, Unsupported):
        assert logits(Reference.load(path), TOKENS[:5]).shape == (5, SIZE)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda path: Reference.load(path.parent),
        lambda path: Reference.load(path, cache=-1),
        lambda path: Reference.load(path, rounding="int8"),
        lambda path: Reference.load(path, vocabulary=path),
        lambda path: Reference.load(path).open(Allocation(2049)),
        lambda path: Reference.load(path).flipped("expert"),
        lambda path: Rounding(kv="int8"),
        lambda path: Loom.load(path, backend="reference", device="gpu"),
    ],
)
def test_bad_arguments(attempt, tiny_path):
    with pytest.raises(InvalidInput):
        attempt(tiny_path)


@pytest.mark.parametrize("name", ["tiny", "tiny_spm", "smollm"])
def test_it_spells_and_ends_as_llama_cpp_does(name, request, tiny_path, smollm_path, tmp_path):
    engine = request.getfixturevalue(name)
    spm = tiny_model(tmp_path / "spm.gguf", sentencepiece=True)
    reference = Reference.load({"tiny": tiny_path, "tiny_spm": spm, "smollm": smollm_path}[name])
    every = range(engine.info.vocabulary_size)
    assert list(map(reference.vocabulary.piece, every)) == list(
        map(engine.backend.vocabulary.piece, every)
    )
    assert reference.vocabulary.chat_template() == engine.backend.vocabulary.chat_template()
    for fact in ("end_tokens", "bos_token", "eos_token", "adds_bos"):
        assert getattr(reference.info, fact) == getattr(engine.info, fact)


def test_text_needs_the_models_own_vocabulary(tiny, tiny_path, smollm, smollm_path):
    with pytest.raises(Unsupported, match="vocabulary="):
        Loom.load(tiny_path, backend="reference").complete("hi")
    with Loom(Reference.load(tiny_path, vocabulary=tiny.backend.vocabulary)) as loom:
        assert loom.complete("hi", max_tokens=6).bytes == tiny.complete("hi", max_tokens=6).bytes
    for path, other in [(tiny_path, smollm), (smollm_path, tiny)]:
        with pytest.raises(Incompatible, match="another model's"):
            Reference.load(path, vocabulary=other.backend.vocabulary)
