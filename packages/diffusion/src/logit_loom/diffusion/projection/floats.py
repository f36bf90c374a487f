"""The stored float types, to and from float64. They are handled as their bits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Float(NamedTuple):
    bits: str
    """The unsigned type of the same size."""
    widen: Callable[[np.ndarray], NDArray[np.float64]]
    narrow: Callable[[NDArray[np.float64]], np.ndarray]
    """One rounding, to the nearest and ties to even."""
    infinity: int
    """Its bits, which are also the exponent's mask."""


def _native(code: str, bits: str, infinity: int) -> Float:
    return Float(
        bits,
        lambda stored: stored.view(code).astype(np.float64),
        lambda values: values.astype(code).view(bits),
        infinity,
    )


def _widen_bfloat16(stored: np.ndarray) -> NDArray[np.float64]:
    single = stored.astype(np.uint32) << 16
    return single.view(np.float32).astype(np.float64)


def _narrow_bfloat16(values: NDArray[np.float64]) -> np.ndarray:
    """torch and ml_dtypes go through float32, which rounds twice. Here that cast is exact."""
    last_place = np.maximum(np.frexp(values)[1] - 8, -133)  # 8 bits, and fewer in a subnormal.
    rounded = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
    bits: np.ndarray = (rounded.astype(np.float32).view(np.uint32) >> 16).astype("<u2")
    return bits


FLOATS = {
    "F32": _native("<f4", "<u4", 0x7F80_0000),
    "F16": _native("<f2", "<u2", 0x7C00),
    "BF16": Float("<u2", _widen_bfloat16, _narrow_bfloat16, 0x7F80),
}
