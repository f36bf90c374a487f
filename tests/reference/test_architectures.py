"""Each architecture against llama.cpp, so closely that no operation can be left out."""

import dataclasses
import sys
from functools import cache
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from logit_loom.reference import Reference, ops
from logit_loom.reference.architectures import ARCHITECTURES
from logit_loom.reference.batch import Batch
from logit_loom.testing import FULL_KINDS, tiny_model
from tests.reference.decoding import TOKENS, engine, error, in_float32, logits, tolerance

SHORT = TOKENS[:24]


@cache
def expected(path, size=256):
    with engine(path) as loaded, in_float32():
        return logits(loaded, steps=10, size=size)


def test_every_architecture_has_a_tiny_model(path_of):
    found = {Reference.load(path_of(kind)).info.topology.architecture for kind in FULL_KINDS}
    assert found == set(ARCHITECTURES)


@pytest.mark.parametrize("kind", FULL_KINDS)
def test_prompt_and_cached_decoding_agree_with_llama_cpp(kind, path_of):
    reference = Reference.load(path := path_of(kind))
    found = logits(reference, steps=10)
    assert error(found, expected(path)) < tolerance(kind)
    with engine(path) as usual:
        assert error(found, logits(usual, steps=10)) < 0.05
        shapes = (replace(model.info.topology, site_groups=()) for model in (reference, usual))
        assert len(set(shapes)) == 1
        for fact in ("vocabulary_size", "trained_context", "end_tokens", "bos_token"):
            assert getattr(reference.info, fact) == getattr(usual.info, fact)


def without_each_tensor(reference):
    weights = reference._evaluator.weights
    values = weights.values
    for name in weights.tensors.keys() - {"rope_factors_long.weight"}:

        def neutral(tensor, start, count, name=name):
            if tensor.name != name:
                return values(tensor, start, count)
            return np.full(count, float("norm" in name or "rope" in name))

        with mock.patch.object(weights, "values", neutral):
            yield name, reference


def without_each_call(reference):
    """Each place in the source that applies one of these, with the identity in its stead."""
    names = "rms_norm l2_norm softmax soft_cap relu sigmoid softplus silu gelu signed_root "
    names += "rotate convolve"
    modules = [m for name, m in sys.modules.items() if name.startswith("logit_loom.reference.")]
    targets = [(m, name) for m in modules for name in names.split() if name in vars(m)]
    targets = [(m, n) for m, n in targets if not m.__name__.endswith(("architectures", "parts"))]
    places, skipped = set(), None

    def skippable(function):
        def call(*arguments, **keywords):
            caller = sys._getframe(1)
            place = function.__name__, caller.f_code.co_qualname, caller.f_lasti
            x = next(a for a in arguments if isinstance(a, np.ndarray))
            if (result := function(*arguments, **keywords)) is not x:
                places.add(place)
            return x if place == skipped else result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [*targets, (Batch, "norm")]:
            patch.setattr(owner, name, skippable(getattr(owner, name)))
        logits(reference, SHORT)
        for skipped in sorted(places):
            yield skipped, reference


def unclamped(gate, up):
    return gate * ops.sigmoid(1.702 * gate) * (up + 1)


NEUTRAL = {
    **dict.fromkeys(["window", "cap", "logit_cap", "temperature"], 0),
    **dict.fromkeys(["stretch", "magnitude", "scale", "embedding_scale", "groups"], 1),
    **dict.fromkeys(["yarn", "adjacent", "sinks", "normalise", "shared_gated"], False),
    **dict.fromkeys(["qk_norm", "post_norms"], False),
    **dict.fromkeys(["indexer", "ngrams", "shared"], None),
    "still": (),
    "base": 10_000,
    "boundary": 0,
    "gating": np.exp,
    "gate": np.ones_like,
    "activation": np.multiply,
}


def simplified(value):
    """Each copy of a spec that has one of its settings neutral."""
    if isinstance(value, tuple):
        for n, item in enumerate(value):
            for name, changed in simplified(item):
                yield f"{n}.{name}", (*value[:n], changed, *value[n + 1 :])
    for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        old = getattr(value, field.name)
        changes = [*simplified(old)] + [("clamp", unclamped)] * (old is ops.clamped_swiglu)
        # Where weights are normalised, a softmax's own normalising makes no difference.
        same = old is ops.softmax and value.normalise
        if NEUTRAL.get(field.name, old) != old and not same:
            changes.append(("", NEUTRAL[field.name]))
        for name, new in changes:
            yield f"{field.name}.{name}", dataclasses.replace(value, **{field.name: new})


def without_each_setting(reference):
    whole = reference._evaluator
    for name, spec in simplified(whole.spec):
        with mock.patch.object(reference, "_evaluator", dataclasses.replace(whole, spec=spec)):
            yield name, reference


@pytest.mark.parametrize("kind", FULL_KINDS)
@pytest.mark.parametrize("mutants", [without_each_tensor, without_each_call, without_each_setting])
def test_leaving_out_any_operation_breaks_the_agreement(kind, mutants, path_of):
    truth, reference = expected(path_of(kind)), Reference.load(path_of(kind), cache=2**26)
    errors = {
        name: error(logits(mutant, SHORT), truth[: len(SHORT)])
        for name, mutant in mutants(reference)
    }
    assert len(errors) >= 4
    assert {name: e for name, e in errors.items() if e < 2 * tolerance(kind)} == {}


def test_longrope_changes_its_factors_in_a_long_context(path_of):
    reference = Reference.load(path := path_of("full-mixtral"))
    long = logits(reference, size=1024)
    assert error(long, expected(path, 1024)) < 1e-4 < error(long, logits(reference))


MERGED = {
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
    "hc_attn_down_inject": ["hc_attn_down", "hc_attn_inject"],
    "hc_ffn_down_inject": ["hc_ffn_down", "hc_ffn_inject"],
}


def merge(*which):
    def edit(writer, tensors):
        for merged, block in ((merged, block) for merged in which for block in (0, 1)):
            names = [f"blk.{block}.{part}.weight" for part in MERGED[merged]]
            if all(name in tensors for name in names):
                parts = [tensors.pop(name) for name in names]
                tensors[f"blk.{block}.{merged}.weight"] = np.concatenate(parts, axis=-2)

    return edit


def add_scales(writer, tensors):
    tensors["blk.0.attn_v.scale"] = tensors["output.scale"] = np.array([0.7], np.float32)
    tensors["blk.1.ffn_up_exps.scale"] = np.linspace(0.5, 1.5, 8, dtype=np.float32)
    tensors["blk.0.attn_v.input_scale"] = np.array([3], np.float32)


def list_recurrent_blocks(writer, tensors):
    del writer.kv_data[0]["qwen35.full_attention_interval"]
    writer.add_array("qwen35.attention.recurrent_layers", [True, False])


def add_a_draft_head(writer, tensors):
    writer.kv_data[0]["qwen35.block_count"].value = 3
    writer.add_uint32("qwen35.nextn_predict_layers", 1)
    tensors |= {n.replace(".1.", ".2."): t for n, t in tensors.items() if n.startswith("blk.1.")}
    tensors["blk.2.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    tensors |= {f"blk.2.nextn.{n}norm.weight": np.ones(64, np.float32) for n in "eh"}


def be_as_deep_as_gemma_27b(writer, tensors):
    writer.kv_data[0]["gemma2.block_count"].value = 46
    block = {n: t * (0.1 if "post" in n else 1) for n, t in tensors.items() if "blk.1." in n}
    tensors |= {n.replace(".1.", f".{b}."): t for n, t in block.items() for b in range(2, 46)}


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("full-llama", merge("attn_qkv")),
        ("full-qwen4exp", merge(*list(MERGED)[1:])),
        ("full-qwen3moe", add_scales),
        ("full-qwen35", list_recurrent_blocks),
        ("full-qwen35", add_a_draft_head),
        ("full-gemma2", be_as_deep_as_gemma_27b),
    ],
)
def test_other_layouts_of_a_file_agree_too(kind, edit, tmp_path):
    path = tiny_model(tmp_path / "model.gguf", kind, edit=edit)
    assert error(logits(Reference.load(path)), expected(path)) < tolerance(kind)
