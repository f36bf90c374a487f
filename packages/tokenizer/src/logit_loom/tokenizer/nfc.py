"""NFC as Hugging Face tokenizers does it, which is by Unicode 9.0.

Nearly all text is in NFC already, and the kernel sees that in one pass. In the rest, Python's own
tables normalise each cluster: unstable characters, with the stable one before them. Later versions
agree with 9.0 on the characters that it had, and the others are kept out of clusters.
"""

import itertools
import re
import unicodedata
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import unicode
from ._bpe import ffi, lib
from .kernel import PLAIN, Part

_SHORT_CLUSTER = 32


class Edit(NamedTuple):
    start: int
    end: int
    replacement: bytes


class Nfc:
    """The stage that normalises."""

    def changes(self, data: bytes) -> bool:
        if data.isascii() or not lib.bpe_find_flagged(_unstable(), data, len(data)).any:
            return False
        return not unicodedata.is_normalized("NFC", data.decode(errors="surrogateescape"))

    def cut(self, data: bytes, open: bool) -> tuple[list[Part], bytes]:
        rest = b""
        if open:  # What follows could combine with the last stable character.
            last = lib.bpe_find_flagged(_unstable(), data, len(data)).last_free
            data, rest = data[:last], data[last:]
        pieces, done = [], 0
        for start, end, replacement in self.edits(data):
            pieces += [data[done:start], replacement]
            done = end
        return [(b"".join([*pieces, data[done:]]) if pieces else data, PLAIN)], rest

    def edits(self, data: bytes) -> list[Edit]:
        if not self.changes(data):
            return []
        text = data.decode(errors="surrogateescape")
        edits, done, end = [], 0, 0
        for match in _cluster().finditer(text):
            if (normal := _normalise(cluster := match[0])) != cluster:
                kept = int(cluster[0] == normal[0])  # Offsets stay exact up to the change.
                start = end + len(_encode(text[done : match.start() + kept]))
                done, end = match.end(), start + len(_encode(cluster[kept:]))
                edits.append(Edit(start, end, _encode(normal[kept:])))
        return edits


def before_edits(offsets: NDArray[np.int64], edits: list[Edit]) -> NDArray[np.int64]:
    """Offsets in the edited text as offsets in the original. Inside an edit, that is its start."""
    starts, ends, sizes = np.array([(0, 0, 0), *((a, b, len(new)) for a, b, new in edits)]).T
    growth = np.cumsum(sizes - (ends - starts))
    last = np.searchsorted(ends + growth - sizes, offsets, "right") - 1
    inside = offsets < (ends + growth)[last]
    return np.asarray(np.where(inside, starts[last], offsets - growth[last]))


def _normalise(cluster: str) -> str:
    if len(cluster) > _SHORT_CLUSTER:  # Python sorts marks by insertion, in quadratic time.
        decomposed = "".join(unicodedata.normalize("NFD", character) for character in cluster)
        runs = itertools.groupby(decomposed, lambda character: unicodedata.combining(character) > 0)
        cluster = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", cluster)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@cache
def _unstable() -> Any:
    return ffi.from_buffer("uint8_t[]", unicode.table({"unstable-in-9": 1}))


@cache
def _cluster() -> re.Pattern[str]:
    known, unstable = (
        "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in unicode.ranges(name))
        for name in ("known-to-9", "unstable-in-9")
    )
    return re.compile(f"[{known}]?[{unstable}]+")
