"""Cutting a text into chunks that each fit a budget of tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import AnyStr, Generic, TypeAlias

import numpy as np
from numpy.typing import NDArray

from logit_loom.core import InvalidInput

from .kernel import Ids
from .streaming import window
from .unicode import is_continuation

_Encode: TypeAlias = Callable[[bytes], tuple[Ids, NDArray[np.int64]]]

# A window's last tokens may be cut short, so it reaches this many past the budget.
_MARGIN = 8


@dataclass(frozen=True, eq=False, slots=True)
class Chunk(Generic[AnyStr]):
    text: AnyStr
    """The whole text's ``[start:end]``."""
    start: int
    end: int
    tokens: Ids
    """The ids of ``text`` on its own."""


def chunks(encode: _Encode, text: AnyStr, budget: int, overlap: int) -> Iterator[Chunk[AnyStr]]:
    covered = 0
    starts = iter([0])
    while covered < len(text):
        # A chunk must add something. If the overlap leaves no room for that, it shrinks.
        for start in starts:
            data, ids, offsets = _longest_fit(encode, text, start, budget)
            if (end := start + _length(text, data)) > covered:
                break
        else:
            raise InvalidInput(
                f"the character at index {covered} takes more than the budget of {budget} tokens; "
                "raise the budget"
            )
        yield Chunk(text[start:end], start, end, ids)
        covered = end
        starts = _starts(text, data, offsets[max(1, len(ids) - overlap) :], end)


def _starts(text: AnyStr, data: bytes, offsets: NDArray[np.int64], end: int) -> Iterator[int]:
    """Where the next chunk could start: at each offset that is between characters."""
    for offset in map(int, offsets):
        if _character_start(data, offset) == offset:
            yield end - _length(text, data[offset:])


def _longest_fit(
    encode: _Encode, text: AnyStr, start: int, budget: int
) -> tuple[bytes, Ids, NDArray[np.int64]]:
    """As much text from ``start`` as fits, encoded. It is empty if no character does."""
    reach = 4 * (budget + _MARGIN)
    while True:
        data = window(text, start, start + reach)
        ids, offsets = encode(data)
        if len(ids) > budget + _MARGIN or start + reach >= len(text):
            break
        reach *= 2
    # A cut can change the tokens before it, so what is left is encoded again, until it fits.
    while len(ids) > budget:
        cut = _character_start(data, min(int(offsets[budget]), len(data) - 1))
        data = data[: cut or _first_character(data)]
        ids, offsets = encode(data)
    return data, ids, offsets


def _first_character(data: bytes) -> int:
    """The size of the first character, or 0 if it is all there is."""
    return next((at for at in range(1, len(data)) if _character_start(data, at) == at), 0)


def _character_start(data: bytes, offset: int) -> int:
    """The start of the character that has this byte. An invalid byte is a character of its own."""
    if offset < len(data) and is_continuation(data[offset]):
        for start in range(max(0, offset - 3), offset):
            first = data[start : start + 4].decode(errors="surrogateescape")[0]
            if start + len(first.encode(errors="surrogateescape")) > offset:
                return start
    return offset


def _length(text: AnyStr, data: bytes) -> int:
    """The length of some of the text's bytes, in the text's own units."""
    return len(data.decode() if isinstance(text, str) else data)
