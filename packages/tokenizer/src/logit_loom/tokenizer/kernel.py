"""The C kernel in native/bpe, behind Python's types and errors. Every call releases the GIL."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from logit_loom.core import BackendError, InvalidInput, LoomError

from . import schemes
from ._bpe import ffi, lib
from .vocabulary import Vocabulary

Ids: TypeAlias = NDArray[np.int32]

Part: TypeAlias = tuple[bytes, int]
"""A stretch of text, and the added token that it spells or else PLAIN."""
PLAIN = -1

MAX_PIECE_BYTES: int = lib.BPE_MAX_PIECE
MIN_CACHE_BYTES: int = lib.BPE_MIN_CACHE

NOWHERE = np.empty(0, np.int32)
"""As an output, this makes a count."""


class Encoded(NamedTuple):
    tokens: int
    """How many there are, whether or not they fitted."""
    rest: bytes
    """The end of an open text, which waits for what follows."""
    ends: list[int]
    """The number of tokens up to the end of each part."""


class Kernel:
    def __init__(self, vocabulary: Vocabulary, cache_bytes: int, *, portable: bool = False) -> None:
        scheme, merges = schemes.SCHEMES[vocabulary.scheme], vocabulary.merges
        classes = schemes.classes(vocabulary.scheme, vocabulary.format)
        long_s = schemes.folds_long_s(vocabulary.format)
        self._lent = vocabulary, classes
        spec = {
            "rules": (scheme.family, scheme.digits, long_s, ffi.from_buffer("uint8_t[]", classes)),
            "tokens": strings(vocabulary.content, vocabulary.offsets),
            "ordinary": ffi.from_buffer("uint8_t[]", vocabulary.ordinary),
            "merges": ffi.NULL if merges is None else ffi.from_buffer("uint32_t[]", merges),
            "merge_count": 0 if merges is None else len(merges),
            "ranked": merges is None,
            "whole_pieces": vocabulary.whole_pieces,
            "cache_bytes": cache_bytes,
            "portable": portable,
        }
        if not (handle := lib.bpe_new(ffi.new("bpe_spec *", spec))):
            raise BackendError(f"no memory for a tokenizer with a cache of {cache_bytes} bytes")
        self._handle = ffi.gc(handle, lib.bpe_free)
        self._size = len(vocabulary.sizes)
        self.instructions: str = ffi.string(lib.bpe_instructions(handle)).decode()

    def encode_plain(self, data: bytes, out: NDArray[Any]) -> int:
        """The usual case, with the least Python: one whole text with no added token."""
        ids = ffi.from_buffer(out)
        result = lib.bpe_encode(
            self._handle, data, len(data), ffi.NULL, 0, False, ids, out.itemsize, len(out)
        )
        if result.status:
            raise _failure(result, data, 0)
        return result.count  # type: ignore[no-any-return]

    def encode(
        self, parts: Sequence[Part], out: NDArray[Any], *, open: bool = False, offset: int = 0
    ) -> Encoded:
        """``offset`` is where the parts start in their text, for the sake of messages."""
        data = b"".join([text for text, _ in parts])
        table = np.array([(len(text), token, 0) for text, token in parts], np.int64)
        rows, ids = ffi.from_buffer("bpe_part[]", table), ffi.from_buffer(out)
        result = lib.bpe_encode(
            self._handle, data, len(data), rows, len(rows), open, ids, out.itemsize, len(out)
        )
        if result.status:
            raise _failure(result, data, offset)
        return Encoded(result.count, data[result.at :], table[:, 2].tolist())

    def decode(self, ids: NDArray[np.int64]) -> bytes:
        given = ffi.from_buffer("int64_t[]", ids)
        room = 6 * len(ids) + 16  # Enough for most texts, so that one pass does.
        while True:
            out = np.empty(room, np.uint8)
            into = ffi.from_buffer("uint8_t[]", out)
            result = lib.bpe_decode(self._handle, given, len(ids), into, room)
            if result.status:
                raise InvalidInput(
                    f"no token has the id {ids[result.at]}, at index {result.at}; this "
                    f"vocabulary's ids lie from 0 to {self._size - 1}"
                )
            if result.count <= room:
                return out[: result.count].tobytes()
            room = result.count

    def split(self, data: bytes) -> list[bytes]:
        """The pieces, which tests compare with the patterns' matches."""
        ends = ffi.new("size_t[]", len(data))
        stops = ffi.unpack(ends, lib.bpe_split(self._handle, data, len(data), ends))
        return [data[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def strings(content: bytes, offsets: NDArray[np.uint32]) -> tuple[Any, Any, int]:
    """The fields of a ``bpe_strings``. The caller keeps the arguments alive."""
    starts = ffi.from_buffer("uint32_t[]", offsets)
    return ffi.from_buffer("uint8_t[]", content), starts, len(offsets) - 1


def size_of(parts: Sequence[Part]) -> int:
    return sum([len(text) for text, _ in parts])


def room_for(size: int) -> Ids:
    """An output for ``size`` bytes of text. Pages that are never written cost nothing."""
    return np.empty(size, np.int32)


def trimmed(out: Ids, count: int) -> Ids:
    """The ids, without the rest of their room."""
    out.resize(count, refcheck=False)
    return out


def piece_too_long(offset: int) -> InvalidInput:
    return InvalidInput(
        f"the text runs for over {MAX_PIECE_BYTES} bytes from offset {offset} with no place to "
        "split it, which is the limit; encode it in parts"
    )


def _failure(result: Any, data: bytes, offset: int) -> LoomError:
    at = offset + result.at
    if result.status == lib.BPE_UNKNOWN_BYTE:
        return InvalidInput(
            f"this vocabulary has no token for the byte 0x{data[result.at]:02x} at offset {at}; "
            "remove it from the text"
        )
    if result.status == lib.BPE_PIECE_TOO_LONG:
        return piece_too_long(at)
    return BackendError(f"no memory to encode the piece of text at offset {at}")
