"""The kernel's slow twin: what it computes, in the plainest Python. The tests hold it to this."""

import itertools
import re

from . import schemes
from ._bpe import lib
from .vocabulary import Vocabulary

# Python's `re` has no Unicode properties, so the patterns run on a stand-in for the text. ASCII
# stands for itself, and any other character for one of its class.
_STAND_INS = {
    lib.BPE_UPPER: "Ω",
    lib.BPE_LOWER: "ω",
    lib.BPE_UPPER | lib.BPE_LOWER: "字",
    lib.BPE_UPPER | lib.BPE_LOWER | lib.BPE_OTHER: "\u0301",
    lib.BPE_NUMBER: "0",
    lib.BPE_SPACE: "\t",
    lib.BPE_OTHER: "!",
}
_PROPERTIES = {
    r"\p{L}": "A-Za-zΩω字ſ",
    r"\p{Lu}": "A-ZΩ",
    r"\p{Ll}": "a-zωſ",
    r"\p{Lo}": "字",
    r"\p{M}": "\u0301",
    r"\p{N}": "0-9",
    r"\p{Lt}": "",
    r"\p{Lm}": "",
}


class Twin:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._classes = schemes.classes(vocabulary.scheme, vocabulary.format)
        self._pattern = _compile(schemes.SCHEMES[vocabulary.scheme].pattern)
        tokens = [vocabulary.spell(token) for token in range(len(vocabulary.sizes))]
        self._ids = {token: id for id, token in enumerate(tokens) if vocabulary.ordinary[id]}
        self._ranks: dict[tuple[bytes, bytes], int] = {}
        if vocabulary.merges is not None:
            for rank, (left, right, _) in enumerate(vocabulary.merges.tolist()):
                self._ranks.setdefault((tokens[left], tokens[right]), rank)

    def encode(self, data: bytes) -> list[int]:
        return [self._ids[token] for piece in self.split(data) for token in self.merge(piece)]

    def split(self, data: bytes) -> list[bytes]:
        text = data.decode(errors="surrogateescape")
        stand_in = "".join(map(self._stand_in, text))
        spans = re.split("([0-9])", stand_in) if self._vocabulary.scheme == "smollm" else [stand_in]
        ends = itertools.accumulate(len(m) for span in spans for m in self._pattern.findall(span))
        pieces = (text[start:end] for start, end in itertools.pairwise([0, *ends]))
        return [piece.encode(errors="surrogateescape") for piece in pieces]

    def merge(self, piece: bytes) -> list[bytes]:
        if self._vocabulary.whole_pieces and piece in self._ids:
            return [piece]
        tokens = [bytes([byte]) for byte in piece]
        while True:
            ranks = enumerate(itertools.starmap(self._rank, itertools.pairwise(tokens)))
            if not (candidates := [(rank, at) for at, rank in ranks if rank is not None]):
                return tokens
            _, at = min(candidates)
            tokens[at : at + 2] = [tokens[at] + tokens[at + 1]]

    def _rank(self, left: bytes, right: bytes) -> int | None:
        if self._vocabulary.merges is None:
            return self._ids.get(left + right)
        return self._ranks.get((left, right))

    def _stand_in(self, character: str) -> str:
        long_s = character == "ſ" and schemes.folds_long_s(self._vocabulary.format)
        if character.isascii() or long_s:
            return character
        return _STAND_INS[self._classes[ord(character)]]


def _compile(pattern: str) -> re.Pattern[str]:
    # Put brackets around each property that has none, and then fill them all in.
    pattern = re.sub(r"(\[.*?\])|(\\p\{\w+\})", lambda m: m[1] or f"[{m[2]}]", pattern)
    for name, members in _PROPERTIES.items():
        pattern = pattern.replace(name, members)
    return re.compile(pattern.replace("(?i:", "(?iu:"), re.ASCII)
