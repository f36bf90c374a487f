"""The only caller of a backend's context."""

from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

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
        self._context = model.open(allocation)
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

    def catch_up(
        self,
        slot: Slot,
        cancel: CancellationToken | None = None,
        each: Callable[[int, Logits], None] | None = None,
    ) -> bool:
        """Decode what the backend lacks of a history, in chunks. False if cancelled first.

        ``each`` is given every decoded position with its logits.
        """
        while slot.logits is None and len(slot):
            if cancel and cancel.cancelled:
                return False
            slot.forget(len(slot) - 1)  # Logits come only from decoding the last token.
            self._trim(slot)
            start, last = slot.cached, len(slot) - 1
            chunk = slot.history[start : start + self.allocation.batch].tolist()
            rows = [
                Row(token, slot.index, position, each is not None or position == last)
                for position, token in enumerate(chunk, start)
            ]
            logits = self._decode([slot], rows)
            slot.cached, slot.ragged = start + len(chunk), False
            if slot.cached == len(slot):
                slot.logits = logits[-1].copy()
            if each:
                for position, line in enumerate(logits, start):
                    each(position, line)
        return True

    def push(self, slots: Sequence[Slot], tokens: Sequence[int]) -> None:
        """Add one token to each of these caught-up slots, in one call. All take it, or none."""
        for slot in slots:
            self._trim(slot)
            if slot.cached < len(slot):  # The backend could only start again from nothing.
                slot.logits = None
                self.catch_up(slot)
        rows = [Row(t, slot.index, len(slot), True) for slot, t in zip(slots, tokens, strict=True)]
        for slot, token, line in zip(slots, tokens, self._decode(slots, rows), strict=True):
            slot.extend((token,))
            slot.cached, slot.ragged, slot.logits = len(slot), False, line

    def _trim(self, slot: Slot) -> None:
        """Make the backend hold exactly ``slot.cached`` tokens, lowering that if need be."""
        if slot.ragged:
            if not slot.cached or not self._call(self._context.truncate, slot.index, slot.cached):
                slot.cached = 0
                self._call(self._context.drop, slot.index)
            slot.ragged = False

    def _decode(self, slots: Sequence[Slot], rows: Sequence[Row]) -> Logits:
        for slot in slots:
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
