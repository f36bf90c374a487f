"""The ways of splitting text into pieces, and how each file format's own library reads them."""

from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import unicode
from ._bpe import lib

Format: TypeAlias = Literal["gguf", "tokenizer.json", "tiktoken"]


class Scheme(NamedTuple):
    pattern: str
    """As its authors published it. The kernel's scanners are written to match the same."""
    family: int
    digits: int
    """The most in one piece; 0 for any number."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _either(*alternatives: str) -> str:
    return "|".join(alternatives)


def _like_llama3(word: str, number: str, other: str) -> str:
    return _either(_CONTRACTION, _PREFIX + word, number, rf" ?{other}+[\r\n]*", _SPACES)


SCHEMES = {
    "gpt2": Scheme(_GPT2, lib.BPE_GPT2, 0),
    # Each digit is cut out first, and the pattern applies to what lies between.
    "smollm": Scheme(_GPT2, lib.BPE_GPT2, 1),
    "llama3": Scheme(_like_llama3(r"\p{L}+", r"\p{N}{1,3}", r"[^\s\p{L}\p{N}]"), lib.BPE_LLAMA3, 3),
    "qwen2": Scheme(_like_llama3(r"\p{L}+", r"\p{N}", r"[^\s\p{L}\p{N}]"), lib.BPE_LLAMA3, 1),
    "qwen35": Scheme(
        _like_llama3(r"[\p{L}\p{M}]+", r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]"), lib.BPE_LLAMA3, 1
    ),
    "o200k": Scheme(
        _either(
            f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
            f"{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
            r"\p{N}{1,3}",
            r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
            _SPACES,
        ),
        lib.BPE_O200K,
        3,
    ),
}


def folds_long_s(format: Format) -> bool:
    """Regex engines take U+017F for an "s" when they ignore case. llama.cpp's scanners do not."""
    return format != "gguf"


@cache
def classes(scheme: str, format: Format) -> NDArray[np.uint8]:
    """What each code point is to the scanners."""
    letter = lib.BPE_UPPER | lib.BPE_LOWER
    marks = {"qwen35": letter, "o200k": letter | lib.BPE_OTHER}
    values = {
        "upper": lib.BPE_UPPER,
        "lower": lib.BPE_LOWER,
        "caseless": letter,
        "mark": marks.get(scheme, lib.BPE_OTHER),
        "number": lib.BPE_NUMBER,
        "space": lib.BPE_SPACE,
    }
    if format == "gguf":  # llama.cpp has Unicode 15.1, and the others 16.0.
        values["new-in-16"] = lib.BPE_OTHER
    if format == "tokenizer.json" and scheme == "smollm":  # Its digits come from Rust, with 17.0.
        values["number-in-17"] = lib.BPE_NUMBER
    table = unicode.table(values, lib.BPE_OTHER)
    table[list(b"\r\n")] |= lib.BPE_NEWLINE
    if format == "gguf" and scheme == "o200k":  # llama.cpp knows case only in ASCII.
        rest = table[128:]
        rest[rest & letter != 0] |= letter
    table.flags.writeable = False
    return table
