"""The metadata and the tensors of each kind of tiny model, as llama.cpp expects them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .vocabulary import SIZE

Shapes = dict[str, tuple[int, ...]]

HEADS, KV_HEADS, HEAD = 2, 1, 32


@dataclass(frozen=True)
class Design:
    architecture: str
    blocks: list[Shapes]
    settings: dict[str, Any] = field(default_factory=dict)
    """Metadata, without the architecture's prefix. What is not given here has a default."""
    outer: Shapes | None = None
    """The tensors outside the blocks, but for the embeddings. By default, a norm and a head."""
    spreads: dict[str, float] = field(default_factory=dict)
    """Tensors whose names contain one of these are drawn that many times wider."""


def attention(width: int, heads: int = HEADS, kv_heads: int = KV_HEADS, gates: int = 0) -> Shapes:
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": ((heads + gates) * HEAD, width),
        "attn_k.weight": (kv_heads * HEAD, width),
        "attn_v.weight": (kv_heads * HEAD, width),
        "attn_output.weight": (width, heads * HEAD),
    }


def feed_forward(width: int, *stack: int, suffix: str = "") -> Shapes:
    return {
        f"ffn_gate{suffix}.weight": (*stack, 2 * width, width),
        f"ffn_up{suffix}.weight": (*stack, 2 * width, width),
        f"ffn_down{suffix}.weight": (*stack, width, 2 * width),
    }


def experts(width: int, count: int) -> Shapes:
    return {"ffn_gate_inp.weight": (count, width)} | feed_forward(width, count, suffix="_exps")


def expert_settings(width: int, count: int, used: int) -> dict[str, Any]:
    return {
        "expert_count": count,
        "expert_used_count": used,
        "expert_feed_forward_length": 2 * width,
    }


def delta_net(width: int, heads: int, key_heads: int) -> Shapes:
    values, channels = heads * HEAD, (heads + 2 * key_heads) * HEAD
    return {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_conv1d.weight": (channels, 4),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, width),
        "ssm_alpha.weight": (heads, width),
        "ssm_norm.weight": (HEAD,),
        "ssm_out.weight": (width, values),
    }


def delta_net_settings(heads: int, key_heads: int, sections: list[int]) -> dict[str, Any]:
    return {
        "rope.dimension_sections": sections,
        "full_attention_interval": 2,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": heads * HEAD,
        "ssm.state_size": HEAD,
        "ssm.time_step_rank": heads,
        "ssm.group_count": key_heads,
    }


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}_norm.weight": (size,) for name in names}


def head(width: int) -> Shapes:
    return {"output.weight": (SIZE, width)} | norms(width, "output")


QK_NORMS = norms(HEAD, "attn_q", "attn_k")


def _dense(width: int) -> Design:
    return Design("llama", [attention(width) | norms(width, "ffn") | feed_forward(width)] * 2)


def _sliding_window(width: int) -> Design:
    sandwich = norms(width, "post_attention", "ffn", "post_ffw")
    settings = {"attention.sliding_window": 16, "attention.sliding_window_pattern": 2}
    block = attention(width) | sandwich | QK_NORMS | feed_forward(width)
    return Design("gemma3", [block] * 2, settings)


def _mixture_of_experts(width: int) -> Design:
    block = attention(width) | norms(width, "ffn") | QK_NORMS | experts(width, 4)
    return Design("qwen3moe", [block] * 2, expert_settings(width, 4, 2))


def _qwen35(width: int) -> Design:
    mixers = delta_net(width, HEADS, KV_HEADS), attention(width, gates=HEADS) | QK_NORMS
    common = norms(width, "attn", "post_attention") | feed_forward(width)
    settings = delta_net_settings(HEADS, KV_HEADS, [4, 4, 8, 0])
    return Design("qwen35", [mixer | common for mixer in mixers], settings)


PLAIN: dict[str, Callable[[int], Design]] = {
    "dense": _dense,
    "sliding-window": _sliding_window,
    "mixture-of-experts": _mixture_of_experts,
    "qwen35": _qwen35,
}
