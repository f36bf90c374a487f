"""The metadata and the tensors of each kind of tiny model, as llama.cpp expects them."""

from collections.abc import Callable

import gguf

Shapes = dict[str, tuple[int, ...]]

HEADS, KV_HEADS, HEAD = 2, 1, 32


def _attention(width: int, queries: int = HEADS * HEAD) -> Shapes:
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": (queries, width),
        "attn_k.weight": (KV_HEADS * HEAD, width),
        "attn_v.weight": (KV_HEADS * HEAD, width),
        "attn_output.weight": (width, HEADS * HEAD),
    }


def _feed_forward(width: int, *experts: int) -> Shapes:
    suffix, inner = "_exps.weight" if experts else ".weight", 2 * width
    return {
        f"ffn_gate{suffix}": (*experts, inner, width),
        f"ffn_up{suffix}": (*experts, inner, width),
        f"ffn_down{suffix}": (*experts, width, inner),
    }


def _norms(size: int, *names: str) -> Shapes:
    return {f"{name}_norm.weight": (size,) for name in names}


def _dense(writer: gguf.GGUFWriter, width: int) -> list[Shapes]:
    return [_attention(width) | _norms(width, "ffn") | _feed_forward(width)] * 2


def _sliding_window(writer: gguf.GGUFWriter, width: int) -> list[Shapes]:
    writer.add_sliding_window(16)
    writer.add_sliding_window_pattern(2)
    norms = _norms(width, "post_attention", "ffn", "post_ffw") | _norms(HEAD, "attn_q", "attn_k")
    return [_attention(width) | norms | _feed_forward(width)] * 2


def _mixture_of_experts(writer: gguf.GGUFWriter, width: int) -> list[Shapes]:
    writer.add_expert_count(4)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(2 * width)
    norms = _norms(width, "ffn") | _norms(HEAD, "attn_q", "attn_k")
    return [
        _attention(width) | norms | {"ffn_gate_inp.weight": (4, width)} | _feed_forward(width, 4)
    ] * 2


def _qwen35(writer: gguf.GGUFWriter, width: int) -> list[Shapes]:
    keys, values, kernel = KV_HEADS * HEAD, HEADS * HEAD, 4
    writer.add_rope_dimension_sections([4, 4, 8, 0])
    writer.add_full_attention_interval(2)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(values)
    writer.add_ssm_state_size(HEAD)
    writer.add_ssm_time_step_rank(HEADS)
    writer.add_ssm_group_count(KV_HEADS)
    delta_net: Shapes = {
        "attn_qkv.weight": (2 * keys + values, width),
        "attn_gate.weight": (values, width),
        "ssm_conv1d.weight": (2 * keys + values, kernel),
        "ssm_dt.bias": (HEADS,),
        "ssm_a": (HEADS,),
        "ssm_beta.weight": (HEADS, width),
        "ssm_alpha.weight": (HEADS, width),
        "ssm_norm.weight": (HEAD,),
        "ssm_out.weight": (width, values),
    }
    gated_attention = _attention(width, 2 * HEADS * HEAD) | _norms(HEAD, "attn_q", "attn_k")
    common = _norms(width, "attn", "post_attention") | _feed_forward(width)
    return [delta_net | common, gated_attention | common]


# Each kind's architecture, and a function that adds its metadata and gives each block's tensors.
ARCHITECTURES: dict[str, tuple[str, Callable[[gguf.GGUFWriter, int], list[Shapes]]]] = {
    "dense": ("llama", _dense),
    "sliding-window": ("gemma3", _sliding_window),
    "mixture-of-experts": ("qwen3moe", _mixture_of_experts),
    "qwen35": ("qwen35", _qwen35),
}
