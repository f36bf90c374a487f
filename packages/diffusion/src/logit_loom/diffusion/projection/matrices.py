"""Choosing a file's matrices, and projecting one of them."""

import difflib
import hashlib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from logit_loom.core import InvalidInput

from .basis import Basis
from .floats import FLOATS
from .layout import Stored
from .manifest import ProjectionPlan, Side, TensorRecord

_BLOCK = 2**15
"""Values at a time, so that the float64 copies stay in the CPU's cache."""


def choose(tensors: Sequence[Stored], plan: ProjectionPlan, basis: Basis) -> list[Stored]:
    """The tensors that the plan selects, once each is known to fit the basis."""
    names = dict.fromkeys(tensor.name for tensor in tensors)
    wanted: set[str] = set()
    for selector in plan.tensors:
        found = [selector] if selector in names else [n for n in names if fnmatchcase(n, selector)]
        if not found:
            near = difflib.get_close_matches(selector, names, n=3, cutoff=0)
            hint = f"; the nearest are {', '.join(near)}" if near else ""
            raise InvalidInput(f"{selector!r} matches none of the {len(names)} tensors{hint}")
        wanted.update(found)
    chosen = [tensor for tensor in tensors if tensor.name in wanted]
    for tensor in chosen:
        _require_fit(tensor, plan.side, basis.shape[0])
    return chosen


def project_matrix(
    data: bytearray, tensor: Stored, plan: ProjectionPlan, basis: Basis, poll: Callable[[], None]
) -> TensorRecord:
    """Project a tensor's bytes in place. ``poll`` is called before each block."""
    kind, before, changed = FLOATS[tensor.dtype], hashlib.sha256(data).hexdigest(), 0
    matrix = np.frombuffer(data, kind.bits).reshape(tensor.shape)
    left = plan.side == "left"
    rows = matrix.T if left else matrix  # (I - aUUᵀ)W is the transpose of Wᵀ(I - aUUᵀ).
    step = max(1, _BLOCK // rows.shape[1])

    def require_finite(bits: np.ndarray, first: int, message: str) -> None:
        if (unsound := (bits & kind.infinity) == kind.infinity).any():
            row, column = map(int, np.argwhere(unsound)[0])
            at = [column, first + row] if left else [first + row, column]
            raise InvalidInput(f"{tensor.name}{at} {message}")

    for first in range(0, len(rows), step):
        poll()
        old = np.ascontiguousarray(rows[first : first + step])
        require_finite(old, first, "is NaN or infinite; a matrix must be finite to be projected")
        with np.errstate(over="ignore", under="ignore"):
            new = kind.narrow(basis.remove(kind.widen(old), plan.strength))
        require_finite(
            new, first, f"would be too large for {tensor.dtype}; use a strength nearer to 0"
        )
        changed += int(np.count_nonzero(new != old))
        rows[first : first + step] = new
    after = hashlib.sha256(data).hexdigest()
    return TensorRecord(tensor.name, tensor.dtype, tensor.shape, before, after, changed)


def _require_fit(tensor: Stored, side: Side, width: int) -> None:
    described = f"{tensor.name} has the shape {list(tensor.shape)}"
    if len(tensor.shape) != 2:
        raise InvalidInput(f"{described}, and only matrices can be projected; narrow the selector")
    if tensor.dtype not in FLOATS:
        raise InvalidInput(
            f"{tensor.name} is {tensor.dtype}, and only {', '.join(FLOATS)} can be projected; "
            "narrow the selector, or start from unquantised weights"
        )
    lengths = dict(zip(("left", "right"), tensor.shape, strict=True))
    if (needed := lengths.pop(side)) != width:
        other, length = lengths.popitem()
        hint = f"it fits the side {other!r}" if length == width else "it fits neither side"
        raise InvalidInput(
            f"{described}, so the side {side!r} needs a basis of {needed} rows; "
            f"this one has {width}, and {hint}"
        )
