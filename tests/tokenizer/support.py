"""The oracles, and small vocabularies in every format."""

import base64
import itertools
import json
import random

import gguf
import tokenizers
from tiktoken import Encoding

from logit_loom.tokenizer.formats.alphabet import spell
from logit_loom.tokenizer.probes import probes
from logit_loom.tokenizer.schemes import SCHEMES
from xtask.bench.tokenizer_inputs import as_json

PRE = {
    "gpt2": "gpt-2",
    "smollm": "smollm",
    "llama3": "llama-bpe",
    "qwen2": "qwen2",
    "qwen35": "qwen35",
    "o200k": "gpt-4o",
}
BYTES = [bytes([byte]) for byte in range(256)]
CONTROL, USER_DEFINED = 3, 4


def hugging_face(path, special=False):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.encode_special_tokens = not special
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def tiktoken(path, scheme, special=None):
    lines = map(bytes.split, path.read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    pattern = SCHEMES[scheme].pattern
    return Encoding("oracle", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special or {})


def write_gguf(path, merges=(), pre="gpt-2", added=(), tokens=BYTES, **fields):
    """``merges`` are pairs of bytes, and ``added`` pairs of a spelling and a type."""
    merges = merges or [(b"\xff", b"\xff")]  # llama.cpp wants at least one.
    tokens = list(dict.fromkeys([*tokens, *(left + right for left, right in merges)]))
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*map(spell, tokens), *(spelling for spelling, _ in added)],
        "token_type": [1] * len(tokens) + [kind for _, kind in added],
        "merges": [f"{spell(left)} {spell(right)}" for left, right in merges],
        **fields,
    }
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in fields.items():
        if value is not None:
            add = writer.add_array if isinstance(value, list) else writer.add_string
            add(f"tokenizer.ggml.{name}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def write_json(path, gguf_path, scheme, edit=lambda data: None):
    edit(data := as_json(gguf_path, scheme))
    path.write_text(json.dumps(data))
    return path


def write_ranks(path, tokens):
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(tokens)))
    return path


def hostile_merges(seed, count=3000):
    """Merges that no trainer would make, in an order that none would give them.

    They join any neighbours in the probes, so a misplaced end of a piece shows in the ids.
    Some tokens have several merges, and some come before the merges that make their halves.
    """
    chance = random.Random(seed)
    text = "".join(probes(300, seed)).encode()
    known, merges = set(BYTES), {}
    while len(merges) < count:
        start = chance.randrange(len(text) - 12)
        cut = start + chance.choice([1, 1, 1, 2, 2, 3, 3, 4, 6])
        left, right = text[start:cut], text[cut : cut + chance.choice([1, 1, 1, 2, 3, 3, 4])]
        if left in known and right in known:
            merges[left, right] = known.add(left + right)
    order = {merge: place + chance.gauss(0, count / 8) for place, merge in enumerate(merges)}
    return sorted(merges, key=order.get)


# Spellings that hold, overlap and repeat each other, with one that NFC can make from another text.
TANGLED = ["<a>", "<a>b", "b<a>>>", ">b<<<<<<", "aaaaaaa", "<K>é<K>éé", "ab"]
TANGLED_TEXT = [*TANGLED, "<", ">", "a", "b", " ", "<\u212a>é<K>e\u0301é", "\u0338"]


def tangled_texts():
    chance = random.Random(3)
    return ["".join(chance.choices(TANGLED_TEXT, k=chance.randrange(12))) for _ in range(300)]


def damaged(text, chance):
    """UTF-8 with bytes lost, and with what decoders must refuse put in."""
    bad = [
        b"\xff",
        b"\x80",
        b"\xc0\xaf",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\xe0\x80\x80",
        b"",
    ]
    data = bytearray(text.encode())
    for _ in range(3):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randrange(2)] = chance.choice(bad)
    return bytes(data)


def flat(arrays):
    return list(itertools.chain.from_iterable(array.tolist() for array in arrays))
