"""Which tensors a model must have, and what each is called and looks like in a GGUF."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logit_loom.core import InvalidInput, Unsupported

from .config import Config, rope_divisors
from .folder import Stored

PROJECTIONS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[np.float32]]


def plan_tensors(config: Config, stored: dict[str, Stored]) -> list[Tensor]:
    """Match the stored tensors with the configuration, exactly, before any is read."""
    left = {name: s for name, s in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tie_word_embeddings:
        left.pop("lm_head.weight", None)
    planned = []
    for source, name, shape in expected_tensors(config):
        if (found := left.pop(source, None)) is None:
            raise InvalidInput(f"the weights lack the tensor {source}")
        if found.shape != shape:
            raise InvalidInput(f"{source} has shape {found.shape}; config.json implies {shape}")
        rotary = config.model_type == "llama" and (".attn_q." in name or ".attn_k." in name)
        read = partial(interleaved, found, config.head_size) if rotary else found.read
        planned.append(Tensor(name, shape, read))
    if left:
        raise Unsupported(f"a {config.model_type} model has no place for the tensor {min(left)}")
    if config.rope.kind == "llama3":
        divisors = partial(rope_divisors, config)
        planned.append(Tensor("rope_freqs.weight", (config.head_size // 2,), divisors))
    return planned


def expected_tensors(config: Config) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    width, inner, head = config.hidden_size, config.intermediate_size, config.head_size
    queries, keys = config.num_attention_heads * head, config.kv_heads * head
    output_bias = config.attention_bias and config.model_type == "llama"
    qkv_bias = output_bias or config.model_type == "qwen2"
    block: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("input_layernorm", "attn_norm", (width,), False),
        ("self_attn.q_proj", "attn_q", (queries, width), qkv_bias),
        ("self_attn.k_proj", "attn_k", (keys, width), qkv_bias),
        ("self_attn.v_proj", "attn_v", (keys, width), qkv_bias),
        ("self_attn.o_proj", "attn_output", (width, queries), output_bias),
        ("post_attention_layernorm", "ffn_norm", (width,), False),
        ("mlp.gate_proj", "ffn_gate", (inner, width), config.mlp_bias),
        ("mlp.up_proj", "ffn_up", (inner, width), config.mlp_bias),
        ("mlp.down_proj", "ffn_down", (width, inner), config.mlp_bias),
    ]
    if config.model_type == "qwen3":
        block += [(f"self_attn.{x}_norm", f"attn_{x}_norm", (head,), False) for x in "qk"]

    yield "model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, width)
    for n in range(config.num_hidden_layers):
        for source, name, shape, has_bias in block:
            yield f"model.layers.{n}.{source}.weight", f"blk.{n}.{name}.weight", shape
            if has_bias:
                yield f"model.layers.{n}.{source}.bias", f"blk.{n}.{name}.bias", shape[:1]
    yield "model.norm.weight", "output_norm.weight", (width,)
    if not config.tie_word_embeddings:
        yield "lm_head.weight", "output.weight", (config.vocab_size, width)


def interleaved(stored: Stored, head_size: int) -> NDArray[np.float32]:
    """transformers rotates a head's two halves against each other; llama.cpp, adjacent pairs."""
    halves = stored.read().reshape(-1, 2, head_size // 2, *stored.shape[1:])
    return halves.swapaxes(1, 2).reshape(stored.shape)
