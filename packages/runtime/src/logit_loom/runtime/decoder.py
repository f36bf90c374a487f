"""The only caller of a backend's context."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ParamSpec, TypeVar

import numpy as np

from logit_loom.core import (
    Allocation,
    BackendError,
    CancellationToken,
    Closed,
    InvalidInput,
    Poisoned,
    Row,
    TextModel,
)
from logit_loom.core.backend import Logits
from logit_loom.transforms.ranking import is_sound

from .slot import Slot

P = ParamSpec("P")
T = TypeVar("T")


class Decoder:
    """Keeps slots and the backend's cache in step, and knows when it no longer can."""

    def __init__(self, model: TextModel, allocation: Allocation) -> None:
        self.info = model.info
        self.allocation = allocation
        self.vocabulary = model.vocabulary
        self._context = model.open(allocation)
        self._shared = False
        self._closed = False
        self._poison: str | None = None

    def require_usable(self) -> None:
        if self._closed:
            raise Closed("this session is closed; open another with loom.session()")
        if self._poison:
            raise Poisoned(f"this session is poisoned: {self._poison}; open another")

    def close(self) -> None:
        self._closed = True
        self._context.close()

    def catch_up(self, slot: Slot, cancel: CancellationToken | None = None) -> bool:
        """Decode what the backend lacks of a history, in chunks. False if cancelled first."""
        while slot.logits is None and len(slot):
            if cancel and cancel.cancelled:
                return False
            self.fill({slot: len(slot) - 1})
        return True

    def fill(self, wanted: Mapping[Slot, int]) -> list[tuple[Slot, int, Logits]]:
        """Make one decode call towards the next-token logits of those slots that lack them.

        Each slot maps to the first position whose logits are wanted. Gives those that it computed.
        """
        slots: dict[int, Slot] = {}
        rows: list[Row] = []
        for slot, first in wanted.items():
            if slot.logits is None and (room := self.allocation.batch - len(rows)):
                slot.forget(len(slot) - 1)  # Logits come only from decoding the last token.
                self._trim(slot)
                start, slots[slot.index] = slot.cached, slot
                slot.plain = len(slot) if not start or slot.plain == len(slot) else None
                chunk = enumerate(slot.history[start : start + room].tolist(), start)
                rows += [Row(token, slot.index, at, at >= first) for at, token in chunk]
        logits = self._decode(slots.values(), rows)
        for row in rows:
            slots[row.branch].cached = row.position + 1
        for slot in slots.values():
            slot.ragged = False
        asked = (row for row in rows if row.wants_logits)
        found = [(slots[r.branch], r.position, line) for r, line in zip(asked, logits, strict=True)]
        for slot, position, line in found:
            if position == len(slot) - 1:
                slot.logits = line.copy()
        return found

    def push(self, slots: Sequence[Slot], tokens: Sequence[int]) -> None:
        """Add one token to each of these slots. All take it, or none.

        That is one decode call, unless there are more slots than the batch has rows.
        """
        rows = []
        for line, slot in enumerate(slots):
            if slot.ragged:
                self._trim(slot)
            if slot.cached < len(slot):  # The cache was lost, though the logits are known.
                slot.logits = None
                self.catch_up(slot)
            rows.append(Row(tokens[line], slot.index, slot.cached, True))
        batch = self.allocation.batch
        if len(rows) <= batch:
            logits = self._decode(slots, rows)
        else:
            starts = range(0, len(rows), batch)
            logits = np.concatenate([self._decode(slots, rows[n : n + batch]) for n in starts])
        for line, slot in enumerate(slots):
            slot.take(tokens[line], logits[line])

    def copy(self, source: Slot, target: Slot) -> None:
        """Make ``target`` a twin of ``source``."""
        self._trim(source)
        self._shared = True
        target.assume(source.history, source.logits)
        if source.cached:
            self._call(self._context.copy, source.index, target.index)
            target.cached, target.ragged = source.cached, False

    def drop(self, slot: Slot) -> None:
        """Give a slot's share of the cache back."""
        slot.cached, slot.ragged, slot.logits = 0, True, None
        self._trim(slot)

    def save(self, slot: Slot, cancel: CancellationToken | None) -> bytes | None:
        """The backend's state for a whole history, or None if cancelled while catching up."""
        self._trim(slot)
        if slot.cached < len(slot):
            slot.logits = None
        return self._call(self._context.save, slot.index) if self.catch_up(slot, cancel) else None

    def load(self, slot: Slot, state: bytes) -> None:
        """Put a saved state under the history that ``slot`` has just assumed."""
        try:
            self._call(self._context.load, slot.index, state)
        except (BackendError, InvalidInput) as error:
            self._poison = f"the backend failed halfway through a restore: {error}"
            raise Poisoned(f"this session is poisoned: {self._poison}; open another") from error
        slot.cached, slot.ragged = len(slot), False

    def plain_prompt(self, slot: Slot) -> int | None:
        """``slot.plain``, unless another branch has had a hand in the cache."""
        return None if self._shared else slot.plain

    def _trim(self, slot: Slot) -> None:
        """Make the backend hold exactly ``slot.cached`` tokens, lowering that if need be."""
        if slot.ragged:
            slot.plain = None
            if not slot.cached or not self._call(self._context.truncate, slot.index, slot.cached):
                slot.cached = 0
                self._call(self._context.drop, slot.index)
            slot.ragged = False

    def _decode(self, slots: Iterable[Slot], rows: Sequence[Row]) -> Logits:
        for slot in slots:
            self._shared |= slot.index > 0
            slot.ragged = True  # Until the caller has recorded the rows, whatever interrupts it.
        logits = self._call(self._context.decode, rows)
        if logits.size and not is_sound(logits):
            raise BackendError("the model computed NaN or +inf logits; its weights may be damaged")
        return logits

    def _call(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.require_usable()
        try:
            return method(*args, **kwargs)
        except (BackendError, InvalidInput):
            raise
        except Exception as error:
            self._poison = f"the backend failed with {type(error).__name__}: {error}"
            raise Poisoned(f"this session is poisoned: {self._poison}; open another") from error
