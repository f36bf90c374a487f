"""Rotary position embedding (arXiv:2104.09864) and its scalings."""

import numpy as np

from .batch import Batch
from .ops import Array, Ints
from .spec import Rope


def rotate(b: Batch, rope: Rope, x: Array, positions: Ints) -> Array:
    """Turn pairs of values in each head of [rows, heads, size], by an angle per position."""
    angles = positions[:, None, None] * frequencies(b, rope)
    cos, sin = rope.magnitude * np.cos(angles), rope.magnitude * np.sin(angles)
    index = np.arange(rope.size)
    first, second = (index[0::2], index[1::2]) if rope.adjacent else np.split(index, 2)
    turned = x.copy()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned


def frequencies(b: Batch, rope: Rope) -> Array:
    """Each pair's angle for one position."""
    trained = rope.base ** (-np.arange(0, rope.size, 2) / rope.size) / factors(b, rope)
    trained[list(rope.still)] = 0
    stretched = yarn_ramp(rope) if rope.yarn else 1
    return trained * (1 - stretched + stretched / rope.stretch)


def factors(b: Batch, rope: Rope) -> Array:
    """A stored divisor for each frequency: Llama 3's one set, or LongRoPE's two."""
    b, pairs = b.in_block(None), rope.size // 2
    if b.has("rope_freqs.weight"):
        return b.tensor("rope_freqs.weight", pairs)
    if b.has("rope_factors_long.weight"):
        long, short = (b.tensor(f"rope_factors_{n}.weight", pairs) for n in ("long", "short"))
        return long if b.allocation.context > rope.original_context else short
    return np.ones(pairs)


def yarn_ramp(rope: Rope) -> Array:
    """How much of the stretch each pair takes under YaRN (arXiv:2309.00071).

    None if it turned over 32 times in the original context, and all if it turned less than once.
    """
    wavelengths = rope.original_context / np.array([32, 1])
    first, last = rope.size / 2 * np.log(wavelengths / (2 * np.pi)) / np.log(rope.base)
    first, last = max(np.floor(first), 0), min(np.ceil(last), rope.size - 1)
    return np.clip((np.arange(rope.size / 2) - first) / max(last - first, 0.001), 0, 1)
