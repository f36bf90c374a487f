"""Writing a tiny model."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from logit_loom.core import InvalidInput, checks
from logit_loom.core.files import StrPath, as_path, atomic_write

from .architectures import ARCHITECTURES, HEAD, HEADS, KV_HEADS, Shapes
from .vocabulary import END, SIZE, write_vocabulary

KINDS = tuple(ARCHITECTURES)

Tensors = dict[str, NDArray[np.float32]]


def tiny_model(
    path: StrPath,
    kind: str = "dense",
    *,
    weights: str = "f32",
    seed: int = 0,
    width: int = 64,
    sentencepiece: bool = False,
    edit: Callable[[gguf.GGUFWriter, Tensors], object] | None = None,
) -> Path:
    """Write a two-block model with 263 tokens and a context of 2,048. One seed gives one file.

    ``weights`` is f32, f16, q8_0 or q4_0. With ``sentencepiece``, the vocabulary is of that type
    and asks for BOS. ``edit`` may change the metadata and the float32 tensors before they are
    written.
    """
    architecture, describe = ARCHITECTURES[checks.one_of("kind", kind, KINDS)]
    stored = checks.one_of("weights", weights, ("f32", "f16", "q8_0", "q4_0")).upper()
    if checks.integer("width", width, 32, 4096) % 32:
        raise InvalidInput(f"width must be a multiple of 32, not {width}")
    writer = gguf.GGUFWriter(None, architecture)
    blocks = describe(writer, width)
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(len(blocks))
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-5)
    write_vocabulary(writer, sentencepiece)

    shapes: Shapes = {"token_embd.weight": (SIZE, width), "output.weight": (SIZE, width)}
    shapes["output_norm.weight"] = (width,)
    shapes |= {f"blk.{n}.{name}": s for n, block in enumerate(blocks) for name, s in block.items()}
    tensors = _draw(shapes, checks.integer("seed", seed, 0, 2**64 - 1))
    if edit:
        edit(writer, tensors)
    for name, values in tensors.items():
        small = values.ndim == 1 or "conv1d" in name or "gate_inp" in name
        encoding = gguf.GGMLQuantizationType["F32" if small else stored]
        writer.add_tensor(name, gguf.quantize(values, encoding), raw_dtype=encoding)
    with atomic_write(path) as temporary, closing(writer):
        writer.write_header_to_file(temporary)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return as_path(path)


def _draw(shapes: Shapes, seed: int) -> Tensors:
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        # Norms lie near 1. A delta net decays at a negative rate, here a slow one.
        mean = 1.0 if "norm" in name else -0.1 if name.endswith("ssm_a") else 0.0
        spread = 1.6 * shape[-1] ** -0.5 if len(shape) > 1 else 0.2 * abs(mean or 1)
        tensors[name] = rng.normal(mean, spread, shape).astype(np.float32)
    tensors["output.weight"][END] = 0  # So that greedy decoding does not end by chance.
    return tensors
