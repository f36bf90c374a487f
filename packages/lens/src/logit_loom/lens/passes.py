"""Passes over given tokens on the runtime's decoder, for their logits and hidden states."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from logit_loom.core import Allocation, Site, TextModel
from logit_loom.core.backend import Logits
from logit_loom.core.edits import Steering
from logit_loom.core.positions import Positions
from logit_loom.runtime import Capture
from logit_loom.runtime.decoder import Decoder
from logit_loom.runtime.slot import Slot
from logit_loom.runtime.steering import read_steering
from logit_loom.runtime.trail import Trail

from .jobs import Work

BATCH = 128
CAPTURE_BUDGET = 2**32


class Reader:
    """A context for passes of up to ``length`` tokens. Each starts afresh."""

    def __init__(self, model: TextModel, length: int, *, attention: bool = False) -> None:
        self._model = model
        allocation = Allocation(length, batch=min(length, BATCH), attention=attention)
        self._decoder = Decoder(model, allocation)

    def capture(self, sites: Sequence[Site], positions: Positions = "all") -> Capture:
        return Capture(self._model.info.topology, sites, positions, "rows", CAPTURE_BUDGET)

    def trail(self, edits: Sequence[Steering], length: int) -> Trail:
        return read_steering(self._model, edits).trail(length)

    def read(
        self,
        tokens: Sequence[int],
        edits: Sequence[Steering],
        work: Work,
        *,
        first: int = 0,
        capture: Capture | None = None,
    ) -> Iterator[Logits]:
        """The logits after each position from ``first`` on. ``capture`` fills as they come."""
        slot, trail = Slot(0), self.trail(edits, len(tokens))
        self._decoder.admit(edits)
        slot.assume(np.array(tokens, np.int32), None, trail)
        if capture is not None:
            capture._check(trail, len(tokens), len(tokens))
            slot.captures = [capture]
            self._decoder.review(slot, None)
        while slot.cached < len(slot):
            work.poll()
            for _, _, logits in self._decoder.fill({slot: first}).checked():
                yield logits

    def last(
        self,
        tokens: Sequence[int],
        edits: Sequence[Steering],
        work: Work,
        capture: Capture | None = None,
    ) -> Logits:
        (logits,) = self.read(tokens, edits, work, first=len(tokens) - 1, capture=capture)
        return logits

    def close(self) -> None:
        self._decoder.close()


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= math.log(np.exp(shifted).sum())
    return shifted


def highest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the largest along the last axis, largest first and ties by index."""
    if 0 < count < values.shape[-1]:
        some = np.sort(np.argpartition(-values, count - 1)[..., :count])
        order = np.argsort(-np.take_along_axis(values, some, -1), kind="stable")
        return np.take_along_axis(some, order, -1)
    return np.argsort(-values, kind="stable")[..., :count]
