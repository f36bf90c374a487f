"""Tiny models that use all that their architecture can do, with settings that make each matter.

Windows are short, caps low and budgets small, so that 40 tokens run into every one of them.
"""

from collections.abc import Callable
from typing import Any

from .architectures import (
    HEAD,
    QK_NORMS,
    Design,
    Shapes,
    attention,
    delta_net,
    delta_net_settings,
    expert_settings,
    experts,
    feed_forward,
    head,
    norms,
)
from .vocabulary import END, SIZE

# Two heads to each of two groups, so that it matters which belongs to which.
_HEADS, _KV_HEADS, _EXPERTS = 4, 2, 8
_GROUPED = {"attention.head_count": _HEADS, "attention.head_count_kv": _KV_HEADS}
_WINDOWED = _GROUPED | {"attention.sliding_window": 8}
_YARN = {
    "rope.freq_base": 100.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0,
    "rope.scaling.original_context_length": 256,
}
_LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}


def _attention(width: int, gates: int = 0) -> Shapes:
    return attention(width, _HEADS, _KV_HEADS, gates)


def _biased(shapes: Shapes) -> Shapes:
    """A bias for each matrix."""
    matrices = ((name, shape) for name, shape in shapes.items() if len(shape) > 1)
    return shapes | {name.replace(".weight", ".bias"): shape[:-1] for name, shape in matrices}


def _llama(width: int) -> Design:
    block = _biased(_attention(width) | feed_forward(width)) | norms(width, "ffn")
    outer = head(width) | {"rope_freqs.weight": (HEAD // 2,)}
    return Design("llama", [block] * 2, _GROUPED | _LINEAR, outer)


def _mixtral(width: int) -> Design:
    block = _attention(width) | norms(width, "ffn") | experts(width, _EXPERTS)
    factors: Shapes = {f"rope_factors_{name}.weight": (HEAD // 2,) for name in ("long", "short")}
    longrope = {
        "rope.scaling.type": "longrope",
        "rope.scaling.original_context_length": 512,
        "rope.scaling.attn_factor": 1.2,
    }
    settings = _GROUPED | longrope | expert_settings(width, _EXPERTS, 2)
    return Design("llama", [block] * 2, settings, head(width) | factors)


def _qwen2(width: int) -> Design:
    heads = width // HEAD  # This architecture ties them to the width.
    block = _biased(attention(width, heads)) | norms(width, "ffn") | feed_forward(width)
    del block["attn_output.bias"]
    settings = _YARN | {"attention.head_count": heads}
    return Design("qwen2", [block] * 2, settings, _biased(head(width)))


def _qwen3(width: int) -> Design:
    block = _attention(width) | QK_NORMS | norms(width, "ffn") | feed_forward(width)
    return Design("qwen3", [block] * 2, _GROUPED | {"rope.freq_base": 1e6}, norms(width, "output"))


def _qwen3moe(width: int) -> Design:
    block = _attention(width) | QK_NORMS | norms(width, "ffn") | experts(width, _EXPERTS)
    return Design("qwen3moe", [block] * 2, _GROUPED | expert_settings(width, _EXPERTS, 3))


def _gemma(name: str, width: int, more: Shapes, settings: dict[str, Any]) -> Design:
    sandwich = norms(width, "post_attention", "ffn", "post_ffw")
    block = _attention(width) | more | sandwich | feed_forward(width)
    settings = _WINDOWED | {"final_logit_softcapping": 5.0} | settings
    return Design(name, [block] * 2, settings, norms(width, "output"))


def _gemma2(width: int) -> Design:
    return _gemma("gemma2", width, {}, {"attn_logit_softcapping": 4.0})


def _gemma3(width: int) -> Design:
    settings = {"attention.sliding_window_pattern": [True, False], "rope.freq_base": 1e6}
    return _gemma("gemma3", width, QK_NORMS, _LINEAR | settings)


def _gpt_oss(width: int) -> Design:
    block = _biased(_attention(width) | experts(width, _EXPERTS)) | norms(width, "post_attention")
    block["attn_sinks.weight"] = (_HEADS,)
    settings = _WINDOWED | _YARN | expert_settings(width, _EXPERTS, 3)
    spreads = {"sinks": 10, "gate_exps": 2.5, "up_exps": 2.5, "down_exps": 0.2}  # Up to the clamps.
    return Design("gpt-oss", [block] * 2, settings, spreads=spreads)


def _deepseek(width: int, mixer: Shapes, routing: Shapes, settings: dict[str, Any]) -> Design:
    """A key has 32 plain values and 16 rotated ones, and the latent has 64."""
    mixer = mixer | norms(width, "attn", "ffn") | norms(64, "attn_kv_a")
    mixer |= {"attn_kv_a_mqa.weight": (80, width), "attn_output.weight": (width, _HEADS * HEAD)}
    sparse = experts(width, _EXPERTS) | routing | feed_forward(width, suffix="_shexp")
    settings = settings | _YARN | expert_settings(width, _EXPERTS, 3)
    settings |= {
        "attention.head_count": _HEADS,
        "attention.kv_lora_rank": 64,
        "rope.dimension_count": 16,
        "rope.scaling.yarn_log_multiplier": 0.07,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
    }
    return Design("deepseek2", [mixer | feed_forward(width), mixer | sparse], settings)


def _deepseek2(width: int) -> Design:
    mixer = norms(32, "attn_q_a") | {
        "attn_q_a.weight": (32, width),
        "attn_q_b.weight": (_HEADS * 48, 32),
        "attn_k_b.weight": (_HEADS, 64, HEAD),
        "attn_v_b.weight": (_HEADS, HEAD, 64),
    }
    settings = {
        "attention.q_lora_rank": 32,
        "attention.key_length": 80,
        "attention.value_length": 64,
        "attention.key_length_mla": 48,
        "attention.value_length_mla": HEAD,
        "attention.temperature_scale": 0.2,
        "attention.temperature_length": 16,
        "expert_gating_func": 2,
        "expert_group_count": 2,
        "expert_group_used_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }
    return _deepseek(width, mixer, {"exp_probs_b.bias": (_EXPERTS,)}, settings)


def _deepseek2_lite(width: int) -> Design:
    mixer: Shapes = {"attn_q.weight": (_HEADS * 48, width), "attn_kv_b.weight": (_HEADS * 64, 64)}
    settings = {
        "attention.q_lora_rank": 0,
        "attention.head_count_kv": _HEADS,
        "attention.key_length": 48,
    }
    return _deepseek(width, mixer, {}, settings)


def _hybrid(width: int, sections: list[int]) -> tuple[list[Shapes], dict[str, Any]]:
    mixers = [delta_net(width, _HEADS, _KV_HEADS), _attention(width, gates=_HEADS) | QK_NORMS]
    settings = delta_net_settings(_HEADS, _KV_HEADS, sections) | {"rope.dimension_count": 16}
    return mixers, _GROUPED | settings


def _shared_experts(width: int) -> Shapes:
    shared = feed_forward(width, suffix="_shexp") | {"ffn_gate_inp_shexp.weight": (width,)}
    return experts(width, _EXPERTS) | shared


def _qwen35(width: int) -> Design:
    mixers, settings = _hybrid(width, [4, 1, 3, 0])  # Which leaves two pairs unturned.
    common = norms(width, "attn", "post_attention") | feed_forward(width)
    return Design("qwen35", [mixer | common for mixer in mixers], settings)


def _qwen35moe(width: int) -> Design:
    mixers, settings = _hybrid(width, [3, 3, 2, 0])
    common = norms(width, "attn", "post_attention") | _shared_experts(width)
    settings |= expert_settings(width, _EXPERTS, 3)
    return Design("qwen35moe", [mixer | common for mixer in mixers], settings)


def _qwen4exp(width: int) -> Design:
    (recurrent, sparse), settings = _hybrid(width, [3, 3, 2, 0])
    streams, rank, indexers = 2, 32, 8
    wide = streams * width

    def blend(name: str) -> Shapes:
        return norms(wide, name) | {
            f"{name}_down.weight": (rank, wide),
            f"{name}_up.weight": (wide, rank),
        }

    common = blend("hc_attn") | blend("hc_ffn") | _shared_experts(width)
    common |= {f"hc_{name}_inject.weight": (streams, wide) for name in ("attn", "ffn")}
    recurrent |= {f"ple_norm_{name}.weight": (wide,) for name in ("key", "query", "conv")}
    recurrent |= {
        "ple_key.weight": (wide, width),
        "ple_value.weight": (width, width),
        "ple_conv1d.weight": (wide, 3),
    }
    del sparse["attn_norm.weight"]
    sparse |= norms(HEAD, "indexer.q", "indexer.k") | {
        "indexer.q_proj.weight": (indexers * HEAD, width),
        "indexer.k_proj.weight": (HEAD, width),
    }
    settings |= expert_settings(width, _EXPERTS, 3) | {
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": indexers,
        "attention.indexer.key_length": HEAD,
        "attention.indexer.top_k": 12,
        "attention.compress_ratios": [0, 4],
        "embedding_length_per_layer_input": width // 4,
        "ple.layers": [0],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 2,
        "ple.conv_kernel": 3,
        "ple.eos_token_id": END,
        "ple.layer_multipliers": (3**39, 5**27, 7**22),
        "ple.head_offsets": (0, 53, 112, 173),
        "ple.head_vocab_sizes": (53, 59, 61, 67),
    }
    outer = blend("output_hc") | {
        "output.weight": (SIZE, width),
        "per_layer_token_embd.weight": (256, width // 4),
    }
    return Design("qwen4exp", [recurrent | common, sparse | common], settings, outer)


FULL: dict[str, Callable[[int], Design]] = {
    "full-llama": _llama,
    "full-mixtral": _mixtral,
    "full-qwen2": _qwen2,
    "full-qwen3": _qwen3,
    "full-qwen3moe": _qwen3moe,
    "full-gemma2": _gemma2,
    "full-gemma3": _gemma3,
    "full-gpt-oss": _gpt_oss,
    "full-deepseek2": _deepseek2,
    "full-deepseek2-lite": _deepseek2_lite,
    "full-qwen35": _qwen35,
    "full-qwen35moe": _qwen35moe,
    "full-qwen4exp": _qwen4exp,
}
