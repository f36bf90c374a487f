"""Argument checks. Each returns the value in its plain Python form or raises InvalidInput."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from .errors import Incompatible, InvalidInput

MAX_TOKEN = 2**31 - 1

T = TypeVar("T")


def show(value: object) -> str:
    """A repr that is short enough for a message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a {value.bit_length()}-bit integer"
    return reprlib.repr(value)


def integer(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, int) and isinstance(value, numbers.Integral):
        value = int(value)
    if type(value) is int and low <= value <= high:
        return value
    raise InvalidInput(f"{name} must be an integer from {low} to {high}, not {show(value)}")


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            plain = float(value)
        except OverflowError:
            plain = math.nan
        if low <= plain <= high:
            return plain
    raise InvalidInput(f"{name} must be a number from {low:g} to {high:g}, not {show(value)}")


def instance(name: str, value: object, kind: type[T]) -> T:
    if isinstance(value, kind):
        return value
    raise InvalidInput(f"{name} must be of type {kind.__name__}, not {show(value)}")


def sequence(name: str, value: Iterable[T], limit: int) -> tuple[T, ...]:
    """The items of an iterable. Text and mappings are refused: iterating them is a mistake."""
    try:
        iterator = None if isinstance(value, str | bytes | Mapping) else iter(value)
    except TypeError:
        iterator = None
    if iterator is None:
        raise InvalidInput(f"{name} must be a list, not {show(value)}")
    items = tuple(item for _, item in zip(range(limit + 1), iterator, strict=False))
    if len(items) > limit:
        raise InvalidInput(f"{name} has more than the limit of {limit} items")
    return items


def token_ids(name: str, value: Iterable[object], size: int = MAX_TOKEN + 1) -> list[int]:
    """Token ids, each below the vocabulary's ``size``."""
    return [
        item if type(item) is int and 0 <= item < size else token_id(name, item, size)
        for item in sequence(name, value, 2**26)
    ]


def token_id(name: str, value: object, size: int = MAX_TOKEN + 1) -> int:
    return integer(f"a token id in {name}", value, 0, size - 1)


def utf8(name: str, value: object) -> bytes:
    """Text as UTF-8; bytes as they are."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if not isinstance(value, str):
        raise InvalidInput(f"{name} must be str or bytes, not {show(value)}")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"{name} has the lone surrogate U+{ord(value[error.start]):04X} at index "
            f"{error.start}, which UTF-8 cannot encode; remove it or pass bytes"
        ) from None


def label(name: str, value: object) -> str:
    text = instance(name, value, str)
    if not 1 <= len(utf8(name, text)) <= 1024:
        raise InvalidInput(f"{name} must be 1 to 1024 bytes, not {show(value)}")
    return text


def version(what: str, stated: object, known: int) -> None:
    if stated != known:
        newer = isinstance(stated, int) and stated > known
        hint = (
            "a newer file needs a newer Logit Loom" if newer else f"write it as the number {known}"
        )
        raise Incompatible(
            f"this {what} has version {show(stated)} and this release reads version {known}; {hint}"
        )


def one_of(name: str, value: object, known: Collection[str]) -> str:
    if isinstance(value, str) and value in known:
        return value
    near = difflib.get_close_matches(str(value), known, n=1)
    hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}"
    raise InvalidInput(f"unknown {name} {show(value)}; {hint}")
