"""A model's ``config.json``, and the GGUF metadata that says the same."""

import math
from pathlib import Path
from typing import Annotated, Any

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from logit_loom.core import InvalidInput, Unsupported

from .folder import read_json

ARCHITECTURES = ("llama", "qwen2", "qwen3")

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"  # The older name of rope_type.
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    partial_rotary_factor: float = 1.0

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class Config(msgspec.Struct):
    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=512)]
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # Since transformers 5, in place of the two above.
    partial_rotary_factor: float = 1.0
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    quantization_config: Any = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope()

    @property
    def theta(self) -> float:
        return self.rope.rope_theta or self.rope_theta


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if (kind := read_json(path, dict).get("model_type")) not in ARCHITECTURES:
        raise Unsupported(f"{path} has model_type {kind!r}; {', '.join(ARCHITECTURES)} convert")
    config = read_json(path, Config)
    rope = config.rope
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "a sliding window": config.use_sliding_window,
        "quantised weights": config.quantization_config is not None,
        "attention biases in qwen3": config.attention_bias and kind == "qwen3",
        "partial RoPE": (config.partial_rotary_factor, rope.partial_rotary_factor) != (1, 1),
        f"{rope.kind} RoPE in {kind}": rope.kind not in ("default", "linear", "yarn")
        and (rope.kind, kind) != ("llama3", "llama"),
        "YaRN with its own constants": rope.attention_factor is not None
        or rope.mscale is not None
        or (rope.beta_fast or 32, rope.beta_slow or 1) != (32, 1),
    }
    for feature, present in unsupported.items():
        if present:
            raise Unsupported(f"{path} asks for {feature}, which this converter does not do")
    if config.num_attention_heads % config.kv_heads or config.head_size % 2:
        raise InvalidInput(f"{path}: heads must be of even size, and a multiple of the KV heads")
    return config


def write_config(writer: gguf.GGUFWriter, config: Config) -> None:
    rope, context = config.rope, config.max_position_embeddings
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.theta)
    writer.add_context_length(context)
    if rope.kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings or context)


def rope_divisors(config: Config) -> NDArray[np.float32]:
    """Llama 3's scaling: slow rotations slow by ``factor``, fast ones stay, the rest blend."""
    rope = config.rope
    frequencies = config.theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    trained = rope.original_max_position_embeddings or config.max_position_embeddings
    turns = trained * frequencies / (2 * math.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope.factor), np.float32)
