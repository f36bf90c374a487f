"""Many texts on many threads, in order.

Handing the GIL from thread to thread takes longer than encoding a page of text. So texts travel in
groups, and a group is one call to the kernel.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import TypeAlias

import numpy as np

from logit_loom.core import CancellationToken, Cancelled, LoomError, checks

from .kernel import PLAIN, Ids, Kernel, room_for, size_of, trimmed
from .pipeline import Pipeline
from .pool import ordered_map
from .streaming import Stream, blocks_of, poll

GROUP_BYTES = 2**18
GROUP_TEXTS = 2**10
UNINTERRUPTED_BYTES = 2**24

_Outcome: TypeAlias = tuple[list[Ids], LoomError | None]
"""The ids of a group's texts, up to the first that failed."""


class Batch:
    def __init__(
        self, kernel: Kernel, pipeline: Pipeline, cancel: CancellationToken | None
    ) -> None:
        self._kernel, self._pipeline, self._cancel = kernel, pipeline, cancel

    def run(self, texts: Iterable[str | bytes], threads: int, queue: int) -> Iterator[Ids]:
        done = 0
        with closing(ordered_map(self._attempt, _groups(texts), threads, queue)) as outcomes:
            for results, error in outcomes:
                for ids in results:
                    poll(self._cancel)
                    yield ids
                done += len(results)
                if error:
                    raise type(error)(f"text {done} of the batch: {error}")

    def _attempt(self, group: list[str | bytes]) -> _Outcome:
        try:
            return self._encode(group), None
        except Cancelled:
            raise
        except LoomError:
            pass
        results: list[Ids] = []
        for text in group:  # One at a time, to find which it was.
            try:
                results += self._encode([text])
            except LoomError as error:
                return results, error
        return results, None

    def _encode(self, group: list[str | bytes]) -> list[Ids]:
        poll(self._cancel)
        texts = [checks.utf8("the text", text) for text in group]
        if self._cancel is not None and len(texts[-1]) > UNINTERRUPTED_BYTES:
            blocks = blocks_of([texts.pop()], self._cancel)
            last = np.concatenate(list(Stream(self._kernel, self._pipeline).encode(blocks)))
            return [*(self._encode(group[:-1]) if texts else []), last]
        if self._pipeline.stages and self._pipeline.changes(b"".join(texts)):
            each = [self._pipeline.parts(text) for text in texts]
        else:
            each = [[(text, PLAIN)] for text in texts]
        parts = list(itertools.chain.from_iterable(each))
        out = room_for(size_of(parts))
        count, _, ends = self._kernel.encode(parts, out)
        out = trimmed(out, count)
        stops = [ends[taken - 1] for taken in itertools.accumulate(map(len, each))]
        return [out[start:stop] for start, stop in itertools.pairwise([0, *stops])]


def _groups(texts: Iterable[str | bytes]) -> Iterator[list[str | bytes]]:
    group: list[str | bytes] = []
    size = 0
    for text in texts:
        group.append(text)
        size += len(text) if isinstance(text, str | bytes) else GROUP_BYTES
        if size >= GROUP_BYTES or len(group) == GROUP_TEXTS:
            yield group
            group, size = [], 0
    if group:
        yield group
