"""What one branch holds between decodes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from logit_loom.core import InvalidInput


@dataclass
class Memory:
    """Its arrays are replaced, never written to, so copies can share them."""

    length: int = 0
    logs: dict[str, NDArray[Any]] = field(default_factory=dict)
    """One entry for each position, such as a block's keys."""
    states: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Summaries of all positions, from which there is no way back."""

    def copy(self) -> "Memory":
        return Memory(self.length, dict(self.logs), dict(self.states))

    def truncated(self, length: int) -> "Memory | None":
        if length == self.length:
            return self
        if not length:
            return Memory()
        if self.states:
            return None
        return Memory(length, {name: log[:length] for name, log in self.logs.items()})

    def to_bytes(self) -> bytes:
        arrays = self.logs | self.states | {"length": np.array([self.length])}
        return safetensors.numpy.save({n: np.ascontiguousarray(a) for n, a in arrays.items()})

    @classmethod
    def from_bytes(cls, data: bytes, like: "Memory", length_limit: int) -> "Memory":
        """``like`` is any memory of this model that is not empty."""
        try:
            arrays = safetensors.numpy.load(data)
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise InvalidInput(f"these bytes are not a saved branch: {error}") from None
        length = int(arrays.pop("length", np.array([-1])).astype(np.int64).sum())
        if not length and not arrays:
            return cls()
        expected = {name: ((length, *a.shape[1:]), a.dtype) for name, a in like.logs.items()}
        expected |= {name: (a.shape, a.dtype) for name, a in like.states.items()}
        if {name: (a.shape, a.dtype) for name, a in arrays.items()} != expected:
            raise InvalidInput("this saved branch is of another model")
        if length > length_limit:
            raise InvalidInput(f"this saved branch has {length} tokens, and {length_limit} fit")
        return cls(length, {n: arrays[n] for n in like.logs}, {n: arrays[n] for n in like.states})
