"""Cutting added tokens out of a text, by their spelling."""

import bisect
from collections.abc import Iterator

import numpy as np

from ._bpe import ffi, lib
from .kernel import PLAIN, Part, strings
from .vocabulary import offsets_of

_FINDS_PER_CALL = 256


class AddedTokens:
    """A stage that takes the leftmost spelling, and there the longest."""

    def __init__(self, tokens: dict[bytes, int]) -> None:
        self._parts: list[Part] = sorted(tokens.items())
        sizes = np.array([len(spelling) for spelling, _ in self._parts])
        self._longest = int(sizes.max())
        self._fields = strings(b"".join(sorted(tokens)), offsets_of(sizes).astype(np.uint32))
        self._sorted = ffi.new("bpe_strings *", self._fields)

    def changes(self, data: bytes) -> bool:
        return bool(lib.bpe_find(self._sorted, data, len(data), 0, ffi.NULL, 1))

    def cut(self, data: bytes, open: bool) -> tuple[list[Part], bytes]:
        # From the horizon on, a spelling could run past the end of an open text.
        horizon = len(data) - (self._longest - 1 if open else 0)
        parts: list[Part] = []
        done = 0
        for start, part in self._find(data):
            if start >= horizon:
                break
            parts += (data[done:start], PLAIN), part
            done = start + len(part[0])
        stop = max(done, horizon)
        parts.append((data[done:stop], PLAIN))
        return parts, data[stop:]

    def _find(self, data: bytes) -> Iterator[tuple[int, Part]]:
        found = ffi.new("size_t[]", 2 * _FINDS_PER_CALL)
        resume, count = 0, _FINDS_PER_CALL
        while count == _FINDS_PER_CALL:
            count = lib.bpe_find(self._sorted, data, len(data), resume, found, _FINDS_PER_CALL)
            for at in range(0, 2 * count, 2):
                start, part = found[at], self._parts[found[at + 1]]
                resume = start + len(part[0])
                yield start, part


def can_collide(spellings: list[bytes]) -> bool:
    """Whether two occurrences can overlap with neither inside the other."""
    in_order = sorted(spellings)

    def starts_a_longer(tail: bytes) -> bool:
        after = bisect.bisect_right(in_order, tail)
        return after < len(in_order) and in_order[after].startswith(tail)

    return any(starts_a_longer(text[cut:]) for text in spellings for cut in range(1, len(text)))
