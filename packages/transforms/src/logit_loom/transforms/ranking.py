"""Fast, tie-stable arithmetic on one line of logits."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from logit_loom.core.backend import Logits

Indices: TypeAlias = NDArray[np.intp]
TokenIds: TypeAlias = NDArray[np.int32]

_ROWS = 32
_COLDEST = float(np.finfo(np.float32).tiny)


def best(logits: Logits, count: int) -> Indices:
    """The indices of the ``count`` highest logits, best first, with ties by ascending index."""
    columns = logits.size // _ROWS
    if not 0 < count < columns:
        return np.argsort(-logits, kind="stable")[:count]
    # At least `count` logits reach the count-th highest column maximum, and few more do. Two
    # vectorised passes find them several times faster than a partition of the whole line.
    peaks = logits[: columns * _ROWS].reshape(_ROWS, columns).max(axis=0)
    peaks.partition(columns - count)
    (near,) = (logits >= peaks[columns - count]).nonzero()
    return near[(-logits[near]).argsort(kind="stable")[:count]]


def weights(logits: Logits, temperature: float = 1.0) -> Logits:
    """Unnormalised probabilities, of which the largest is 1."""
    with np.errstate(over="ignore"):  # Overflow here is to minus infinity, which is right.
        shifted: Logits = logits - logits.max()
        if temperature != 1:
            shifted /= max(temperature, _COLDEST)
    return np.exp(shifted, out=shifted)


def softmax(logits: Logits, temperature: float = 1.0) -> Logits:
    result = weights(logits, temperature)
    result /= result.sum()
    return result


def log_normaliser(logits: Logits) -> float:
    """What to subtract from a logit to get its log-probability."""
    return float(logits.max()) + float(np.log(weights(logits).sum()))


def entropy(probabilities: NDArray[np.floating]) -> float:
    """In nats."""
    possible = probabilities[probabilities > 0]
    return abs(float((possible * np.log(possible)).sum()))


def is_sound(logits: Logits) -> bool:
    """Whether there is no NaN and no plus infinity. One pass: both would win the maximum."""
    return bool(logits.max() < np.inf)
