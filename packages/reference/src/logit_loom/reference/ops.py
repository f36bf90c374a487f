"""Arithmetic on arrays. The first axis is the rows of a batch, and each works along the last."""

# mypy: disable-error-code="no-any-return"

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]


def split(x: Array, groups: int) -> Array:
    """[rows, groups * size] as [rows, groups, size]."""
    return x.reshape(len(x), groups, -1)


def flat(x: Array) -> Array:
    return x.reshape(len(x), -1)


def rms_norm(x: Array, epsilon: float) -> Array:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def l2_norm(x: Array, epsilon: float) -> Array:
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + epsilon)


def softmax(x: Array, sink: Array | float = -np.inf) -> Array:
    """A ``sink`` is one more logit, which takes its share and is left out of the result."""
    peak = np.maximum(x.max(axis=-1, keepdims=True), sink)
    weights = np.exp(x - peak)
    return weights / (weights.sum(axis=-1, keepdims=True) + np.exp(sink - peak))


def soft_cap(x: Array, cap: float) -> Array:
    """Squash into (-cap, cap). A cap of 0 is none."""
    return cap * np.tanh(x / cap) if cap else x


def relu(x: Array) -> Array:
    return np.maximum(x, 0)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def gelu(x: Array) -> Array:
    """The tanh form, which Gemma was trained with."""
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))


def signed_root(x: Array) -> Array:
    return np.sign(x) * np.sqrt(np.maximum(np.abs(x), 1e-6))


def swiglu(gate: Array, up: Array) -> Array:
    return silu(gate) * up


def geglu(gate: Array, up: Array) -> Array:
    return gelu(gate) * up


def clamped_swiglu(gate: Array, up: Array) -> Array:
    """gpt-oss's variant."""
    gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
    return gate * sigmoid(1.702 * gate) * (up + 1)
