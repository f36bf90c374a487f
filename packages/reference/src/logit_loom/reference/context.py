"""The branches of a reference model. A call builds new memories, and keeps them only at its end."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from logit_loom.core import Allocation, Busy, Closed, InvalidInput, Row, checks
from logit_loom.core.backend import Logits

from .evaluator import Evaluator
from .memory import Memory


class ReferenceContext:
    def __init__(self, evaluator: Evaluator, allocation: Allocation, sample: Memory) -> None:
        self._open: tuple[Evaluator, dict[int, Memory]] | None
        self._open = evaluator, dict.fromkeys(range(allocation.branches), Memory())
        self._allocation, self._sample = allocation, sample
        self._lock = threading.Lock()

    def decode(self, rows: Sequence[Row]) -> Logits:
        with self._using() as (evaluator, memories):
            self._check(rows, memories, evaluator.spec.vocabulary_size)
            logits, grown = evaluator.run(self._allocation, rows, memories, lambda *a: a[-1])
            memories.update(grown)
        return logits.astype(np.float32)

    def truncate(self, branch: int, length: int) -> bool:
        with self._using(branch) as (_, memories):
            memory = memories[branch]
            if shorter := memory.truncated(checks.integer("length", length, 0, memory.length)):
                memories[branch] = shorter
        return shorter is not None

    def copy(self, source: int, target: int) -> None:
        with self._using(source, target) as (_, memories):
            memories[target] = memories[source]

    def drop(self, branch: int) -> None:
        self.truncate(branch, 0)

    def save(self, branch: int) -> bytes:
        with self._using(branch) as (_, memories):
            return memories[branch].to_bytes()

    def load(self, branch: int, state: bytes) -> None:
        with self._using(branch) as (_, memories):
            memories[branch] = Memory.from_bytes(state, self._sample, self._allocation.context)

    def close(self) -> None:
        self._open = None

    @contextmanager
    def _using(self, *branches: int) -> Iterator[tuple[Evaluator, dict[int, Memory]]]:
        if (opened := self._open) is None:
            raise Closed("this context is closed")
        for branch in branches:
            checks.integer("a branch", branch, 0, self._allocation.branches - 1)
        if self._lock.locked():
            raise Busy("another thread is using this context")
        with self._lock:
            yield opened

    def _check(self, rows: Sequence[Row], memories: dict[int, Memory], tokens: int) -> None:
        checks.integer("the number of rows", len(rows), 1, self._allocation.batch)
        lengths = [memory.length for memory in memories.values()]
        for row in rows:
            checks.token_id("a row", row.token, tokens)
            end = lengths[checks.integer("a row's branch", row.branch, 0, len(lengths) - 1)]
            if end == self._allocation.context:
                raise InvalidInput(f"branch {row.branch} is full at {end} tokens")
            checks.integer(f"the next position of branch {row.branch}", row.position, end, end)
            lengths[row.branch] += 1
