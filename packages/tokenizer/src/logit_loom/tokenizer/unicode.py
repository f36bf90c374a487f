"""Unicode properties at fixed versions, so that ids never depend on Python's own version."""

from functools import cache
from importlib import resources

import numpy as np
from numpy.typing import NDArray

CODE_POINTS = 0x110000


@cache
def _sets() -> dict[str, str]:
    lines = resources.files(__package__).joinpath("unicode.txt").read_text("ascii").splitlines()
    return {name: spans for name, _, spans in (line.partition(" ") for line in lines)}


def ranges(name: str) -> list[tuple[int, int]]:
    """The first and last code point of each range in one of the sets of unicode.txt."""
    spans = (span.split("-") for span in _sets()[name].split())
    return [(int(span[0], 16), int(span[-1], 16)) for span in spans]


def table(values: dict[str, int], default: int = 0) -> NDArray[np.uint8]:
    """For each code point, the value of the last named set that has it."""
    result = np.full(CODE_POINTS, default, np.uint8)
    for name, value in values.items():
        for first, last in ranges(name):
            result[first : last + 1] = value
    return result
