"""Seeded text that goes where tokenizers differ."""

import random
from collections.abc import Callable, Iterator

# fmt: off
_SCRIPTS = [
    (0x61, 0x7A), (0x41, 0x5A), (0xC0, 0x24F), (0x2B0, 0x2FF), (0x370, 0x3FF), (0x400, 0x4FF),
    (0x590, 0x5F4), (0x600, 0x6FF), (0x900, 0x97F), (0xB80, 0xBFF), (0xE00, 0xE5B), (0xF00, 0xFDA),
    (0x1100, 0x11FF), (0x1E00, 0x1FFF), (0x2000, 0x218B), (0x3000, 0x30FF), (0x4E00, 0x9FFF),
    (0xAC00, 0xD7A3), (0xF900, 0xFB4F), (0xFF00, 0xFFEF), (0x1D400, 0x1D7FF), (0x1F300, 0x1FAFF),
]
_ANYTHING = [(0, 0x7F), (0x80, 0xD7FF), (0xE000, 0x1FFFF), (0x20000, 0x10FFFF)]
_MARKS = [(0x300, 0x36F), (0x1AB0, 0x1ACE), (0x1DC0, 0x1DFF), (0x3099, 0x309A), (0xFE00, 0xFE0F)]
_WORDS = [
    "the", "The", "THE", "tokenizer", "camelCase", "HTTPServer", "snake_case", "don", "I", "x",
    "naïve", "Straße", "İstanbul", "ǅungla", "привет", "Привет", "مرحبا", "नमस्ते", "สวัสดี",
    "你好世界", "こんにちは", "カタカナ", "안녕하세요", "Việt", "https://a.b/c?d=e", "</a>", "a中B",
]
_CONTRACTIONS = [
    "s", "t", "re", "ve", "m", "ll", "d", "S", "T", "RE", "vE", "Ll", "ſ", "r", "l", "",
]
_EMOJI = ["😀", "👍🏽", "👩\u200d👩\u200d👧", "🏳\ufe0f\u200d🌈", "🇳🇴", "1\ufe0f\u20e3", "❤\ufe0f"]
_SPACES = [
    " ", " ", "\n", "\r\n", "\t", "\r", "\v", "\f", "\x1f", "\x85", "\xa0", "\u2028", "\u3000",
]
# fmt: on
_PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~//''"


def probes(count: int, seed: int = 0) -> Iterator[str]:
    """The same texts on any Python, since only ``random()`` is promised to stay the same."""
    draw = random.Random(seed).random

    def below(bound: int) -> int:
        return int(draw() * bound)

    def some(choices: str | list[str], most: int = 1) -> Callable[[], str]:
        return lambda: "".join(choices[below(len(choices))] for _ in range(1 + below(most)))

    def letters(ranges: list[tuple[int, int]], most: int) -> Callable[[], str]:
        def make() -> str:
            first, last = ranges[below(len(ranges))]
            return "".join(chr(first + below(last - first + 1)) for _ in range(1 + below(most)))

        return make

    contraction, repeated = some(_CONTRACTIONS), some(" \n=-a0é")
    ascii: list[Callable[[], str]] = [
        some(_WORDS[:10]),
        letters(_SCRIPTS[:2], 8),
        some(" "),
        some(_SPACES[:6], 4),
        some("0123456789", 8),
        some(_PUNCTUATION, 3),
        lambda: "'" + contraction(),
    ]
    everything: list[Callable[[], str]] = [
        *ascii,
        some(_WORDS, 2),
        letters(_SCRIPTS, 8),
        letters(_ANYTHING, 2),
        letters(_MARKS, 3),
        some(_EMOJI, 2),
        some(_SPACES, 3),
        some("0９٣५²½Ⅷ", 5),
        lambda: repeated() * below(below(80)),
    ]
    for _ in range(count):
        makers = everything if below(3) else ascii
        yield "".join(makers[below(len(makers))]() for _ in range(1 + below(60)))
