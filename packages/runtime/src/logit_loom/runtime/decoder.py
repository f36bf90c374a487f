"""The only caller of a backend's context."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

from logit_loom.core import (
    Allocation,
    BackendError,
    CancellationToken,
    Closed,
    InvalidInput,
    LoomError,
    Lora,
    Poisoned,
    Row,
    TextModel,
)
from logit_loom.core.backend import Logits
from logit_loom.core.edits import Edit, Steering
from logit_loom.transforms.ranking import is_sound

from .capture import require_visible
from .exactness import exact_batch
from .slot import Slot
from .steering import Supplies
from .tapping import Pass, Stretch
from .trail import Program

P = ParamSpec("P")
T = TypeVar("T")

Failures: TypeAlias = dict[Slot, LoomError]
"""Slots that a decode left as they were, and why. Several may share one error."""


class Filled(NamedTuple):
    logits: list[tuple[Slot, int, Logits]]
    """Each with its position."""
    failures: Failures

    def checked(self) -> list[tuple[Slot, int, Logits]]:
        for error in self.failures.values():
            raise error
        return self.logits


class Decoder:
    """Keeps slots and the backend's cache in step, and knows when it no longer can."""

    def __init__(self, model: TextModel, allocation: Allocation) -> None:
        self.model = model
        self.info = model.info
        self.allocation = allocation
        self.vocabulary = model.vocabulary
        self.supplies = Supplies()
        self._context: Any = model.open(allocation)
        self._adapted: tuple[object, ...] | None = ()
        self._batches: dict[tuple[str | None, ...], int] = {(): allocation.batch}
        self._batch = allocation.batch
        self._shared = False
        self._closed = False
        self._poison: str | None = None

    @property
    def usable(self) -> bool:
        return not self._closed and not self._poison

    def require_usable(self) -> None:
        if self._closed:
            raise Closed("this session is closed; open another with loom.session()")
        if self._poison:
            raise Poisoned(f"this session is poisoned: {self._poison}; open another")

    def close(self) -> None:
        self._closed = True
        self._context.close()

    def admit(self, steering: Sequence[Steering]) -> None:
        """Refuse steering that this session cannot give, before any of it applies."""
        for edit in steering:
            for site in edit.sites if isinstance(edit, Edit) else ():
                require_visible(site, self.allocation)
        self.supplies.learn(steering)
        self._batch_with(Program(self.supplies.complete(steering)).adapters)

    def catch_up(self, slot: Slot, cancel: CancellationToken | None = None) -> bool:
        """Decode what the backend lacks of a history, in chunks. False if cancelled first."""
        if slot.captures and not self.review(slot, cancel):
            return False
        while slot.logits is None and len(slot):
            if cancel and cancel.cancelled:
                return False
            self.fill({slot: len(slot) - 1}).checked()
        return True

    def review(self, slot: Slot, cancel: CancellationToken | None) -> bool:
        """Compute the cached positions that a slot's captures lack. False if cancelled first.

        The cache is put back afterwards, so that looking changes no bit of what comes next.
        """
        for capture in slot.captures:
            capture._follow(slot.trail, len(slot))
        if all(capture._through >= slot.cached for capture in slot.captures):
            return True
        self._trim(slot)
        gaps = [gap for c in slot.captures if (gap := c._missing(slot.trail, slot.cached))]
        if not gaps:
            return True
        state, cached = self._call(self._context.save, slot.index), slot.cached
        double = Slot(slot.index)
        double.assume(slot.history[: max(gap[-1] for gap in gaps) + 1], None, slot.trail)
        double.captures, double.cached = slot.captures, min(gap[0] for gap in gaps)
        try:
            slot.cached, slot.ragged = 0, True
            while double.cached < len(double) and not (cancel and cancel.cancelled):
                self.fill({double: len(double)}).checked()
        finally:
            self.load(slot, state, cached)
        return double.cached == len(double)

    def fill(self, wanted: Mapping[Slot, int]) -> Filled:
        """Make one decode call towards the next-token logits of those slots that lack them.

        Each slot maps to the first position whose logits are wanted.
        """
        filled = Filled([], {})
        stretches: list[Stretch] = []
        rows: list[Row] = []
        for slot, first in wanted.items():
            if slot.logits is not None or len(rows) == self._batch:
                continue
            try:
                slot.forget(len(slot) - 1)  # Logits come only from decoding the last token.
                self._trim(slot)
                if not rows:
                    self._adapt(slot.trail.at(slot.cached).program)
            except LoomError as error:
                filled.failures[slot] = error
                continue
            start, stop = slot.cached, min(len(slot), slot.cached + self._batch - len(rows))
            for at, _, (program, _) in slot.trail.runs(start, stop):
                if program.adapter_keys != self._adapted:
                    stop = at
                    break
            if start < stop:
                slot.plain = len(slot) if not start or slot.plain == len(slot) else None
                stretches.append(Stretch(slot, start, stop))
                chunk = enumerate(slot.history[start:stop].tolist(), start)
                rows += [Row(token, slot.index, at, at >= first) for at, token in chunk]
        if rows:
            lines, tapped = self._decode(stretches, rows, filled.failures)
            for (slot, _, stop), own in zip(stretches, lines, strict=True):
                if slot not in filled.failures:
                    slot.filled(stop, own[-1].copy() if len(own) and stop == len(slot) else None)
                    filled.logits.extend(
                        (slot, at, line) for at, line in enumerate(own, stop - len(own))
                    )
                    if tapped:
                        tapped.commit(slot, stop)
        return filled

    def push(self, slots: Sequence[Slot], tokens: Sequence[int]) -> Failures:
        """Add one token to each of these slots.

        That is one decode call for each stack of adapters, unless they outnumber a batch's rows.
        """
        failures: Failures = {}
        groups: dict[tuple[object, ...] | None, list[tuple[Slot, int]]] = {self._adapted: []}
        for slot, token in zip(slots, tokens, strict=True):
            try:
                if slot.ragged:
                    self._trim(slot)
                if slot.cached < len(slot):  # The cache was lost, though the logits are known.
                    slot.logits = None
                    self.catch_up(slot)
            except LoomError as error:
                failures[slot] = error
                continue
            stack = slot.trail.at(slot.cached).program.adapter_keys if slot.trail.steered else ()
            groups.setdefault(stack, []).append((slot, token))
        done = []
        for keys, group in groups.items():
            try:
                if group and keys != self._adapted:
                    self._adapt(group[0][0].trail.at(group[0][0].cached).program)
            except LoomError as error:
                failures.update((slot, error) for slot, _ in group)
                continue
            for first in range(0, len(group), self._batch):
                members = group[first : first + self._batch]
                stretches = [Stretch(slot, slot.cached, slot.cached + 1) for slot, _ in members]
                rows = [Row(token, slot.index, slot.cached, True) for slot, token in members]
                done.append((members, *self._decode(stretches, rows, failures)))
        for members, lines, tapped in done:
            for (slot, token), own in zip(members, lines, strict=True):
                if slot not in failures:
                    slot.take(token, own[0])
                    if tapped:
                        tapped.commit(slot, slot.cached)
        return failures

    def copy(self, source: Slot, target: Slot) -> None:
        """Make ``target`` a twin of ``source``."""
        self._trim(source)
        self._shared = True
        target.assume(source.history, source.logits, source.trail)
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

    def load(self, slot: Slot, state: bytes, length: int) -> None:
        """Put a saved state under the first ``length`` tokens of a slot that has none cached."""
        self._insist("halfway through a restore", self._context.load, slot.index, state)
        slot.cached, slot.ragged = length, False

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

    def _adapt(self, program: Program) -> None:
        if program.adapter_keys != self._adapted:
            adapters: Any = self.supplies.complete(program.adapters)
            batch, self._adapted = self._batch_with(adapters), None
            self._insist("to change its adapters", self._context.adapt, adapters)
            self._batch, self._adapted = batch, program.adapter_keys

    def _batch_with(self, adapters: Sequence[Lora]) -> int:
        """The most rows in one call. An adapter adds products, which may be exact only at fewer."""
        if adapters:
            self.model.check_adapters(adapters)  # type: ignore[attr-defined]
        if not self.allocation.exact:
            return self.allocation.batch
        if (key := tuple(adapter.sha256 for adapter in adapters)) not in self._batches:
            self._batches[key] = min(self.allocation.batch, exact_batch(self.model, adapters))
        return self._batches[key]

    def _decode(
        self, stretches: Sequence[Stretch], rows: Sequence[Row], failures: Failures
    ) -> tuple[Iterable[Logits], Pass | None]:
        """One call. Gives each stretch's lines of logits, and adds to ``failures``."""
        tapped = None
        for slot, _, _ in stretches:
            self._shared |= slot.index > 0
            slot.ragged = True  # Until the caller has recorded the rows, whatever interrupts it.
            if not tapped and (slot.captures or slot.trail.steered):
                tapped = Pass(stretches, self.supplies)
        try:
            if tapped and (tap := tapped.tap):
                logits = self._call(self._context.decode_tapped, rows, tap)
            else:
                logits = self._call(self._context.decode, rows)
        except LoomError as error:
            failures.update((slot, error) for slot, _, _ in stretches)
            return [()] * len(stretches), None  # type: ignore[list-item]
        if len(stretches) == 1:
            lines = [logits]
        else:
            lines, row, line = [], 0, 0
            for _, start, stop in stretches:
                count = sum(wanted for _, _, _, wanted in rows[row : row + stop - start])
                lines.append(logits[line : line + count])
                row, line = row + stop - start, line + count
        if logits.size and not is_sound(logits):
            for (slot, _, _), own in zip(stretches, lines, strict=True):
                if own.size and not is_sound(own):
                    cause = (
                        "steering is too strong" if slot.trail.steered else "weights are damaged"
                    )
                    failures[slot] = BackendError(
                        f"the model computed NaN or +inf logits; perhaps its {cause}"
                    )
        if tapped:
            failures.update(tapped.failures)
        return lines, tapped

    def _insist(self, doing: str, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A call after whose failure nothing is known."""
        try:
            return self._call(method, *args, **kwargs)
        except (BackendError, InvalidInput) as error:
            if self._closed:
                raise
            self._poison = f"the backend failed {doing}: {error}"
            raise Poisoned(f"this session is poisoned: {self._poison}; open another") from error

    def _call(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.require_usable()
        try:
            return method(*args, **kwargs)
        except (BackendError, InvalidInput):
            raise
        except Exception as error:
            self._poison = f"the backend failed with {type(error).__name__}: {error}"
            raise Poisoned(f"this session is poisoned: {self._poison}; open another") from error
