"""The same ids as each file's own library: llama.cpp, Hugging Face tokenizers and tiktoken."""

import importlib.util
import json
import random
import unicodedata
from functools import partial
from pathlib import Path

import pytest
import tiktoken_ext.openai_public

from logit_loom.tokenizer import Tokenizer, unicode
from logit_loom.tokenizer.formats.gguf import PRE_TOKENIZERS
from logit_loom.tokenizer.schemes import SCHEMES
from tests.tokenizer.support import (
    BYTES,
    CONTROL,
    PRE,
    TANGLED,
    USER_DEFINED,
    hostile_merges,
    hugging_face,
    tangled_texts,
    tiktoken,
    write_gguf,
    write_json,
    write_ranks,
)
from xtask.bench import tokenizer_inputs as inputs
from xtask.bench.tokenizer_inputs import LlamaCppTokenizer

# A rank file has one pattern, and SmolLM has two.
CASES = [(s, f) for s in SCHEMES for f in ("gguf", "json", "tiktoken") if s + f != "smollmtiktoken"]


def load(path, scheme):
    """Our tokenizer for a file, and its oracle."""
    if path.suffix == ".tiktoken":
        return Tokenizer.from_file(path, scheme=scheme), tiktoken(path, scheme).encode_ordinary
    oracle = LlamaCppTokenizer(path) if path.suffix == ".gguf" else hugging_face(path)
    return Tokenizer.from_file(path), oracle


def agree(tokenizer, oracle, texts, special=False):
    for text in texts:
        assert tokenizer.encode(text, special=special).tolist() == oracle(text), ascii(text)


def spellable(tokenizer, texts):
    known = {tokenizer.decode([token]) for token in range(min(tokenizer.size, 600))}
    missing = {byte for byte in range(256) if BYTES[byte] not in known}
    return ["".join(c for c in text if missing.isdisjoint(c.encode())) for text in texts]


@pytest.mark.parametrize(("scheme", "format"), CASES)
def test_a_hostile_vocabulary(scheme, format, hostile, texts):
    tokenizer, oracle = load(hostile(scheme, format), scheme)
    assert tokenizer.scheme == scheme
    agree(tokenizer, oracle, texts)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("gpt-2", "gpt2"), ("llama-bpe", "llama3"), ("qwen2", "qwen2"), ("qwen35", "qwen35")],
)
def test_a_real_gguf(name, scheme, texts, real_texts):
    tokenizer, oracle = load(inputs.gguf_vocabulary(name), scheme)
    assert tokenizer.scheme == scheme
    markup = " x".join([*tokenizer.special, "</s>", "<tool_call>", "[PAD151700]"])
    agree(tokenizer, oracle, [*texts, *real_texts, markup])
    agree(tokenizer, partial(oracle, special=True), [markup], special=True)


@pytest.mark.parametrize(("name", "scheme"), [("llama-bpe", "llama3"), ("qwen2", "qwen2")])
def test_a_real_vocabulary_as_json(name, scheme, texts, real_texts, tmp_path):
    path = write_json(tmp_path / "t.json", inputs.gguf_vocabulary(name), scheme)
    agree(*load(path, scheme), [*texts, *real_texts])


def test_gpt2s_own_json(gpt2, texts, real_texts):
    agree(gpt2, hugging_face(inputs.gpt2_json()), [*texts, *real_texts, "a<|endoftext|>"])


def test_smollm2_in_both_formats(smollm_path, smollm_folder, texts, real_texts):
    for path in smollm_path, smollm_folder / "tokenizer.json":
        tokenizer, oracle = load(path, "smollm")
        assert tokenizer.scheme == "smollm"
        agree(tokenizer, oracle, spellable(tokenizer, [*texts, *real_texts]))


def test_the_real_o200k_is_recognised(texts, real_texts, monkeypatch):
    path = inputs.o200k_ranks()
    monkeypatch.setattr(tiktoken_ext.openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    published = tiktoken_ext.openai_public.o200k_base()
    assert published["pat_str"] == SCHEMES["o200k"].pattern
    tokenizer, oracle = (
        Tokenizer.from_file(path),
        tiktoken(path, "o200k", published["special_tokens"]),
    )
    assert (tokenizer.scheme, tokenizer.special) == ("o200k", published["special_tokens"])
    agree(tokenizer, oracle.encode_ordinary, [*texts, *real_texts, "<|endoftext|>"])
    agree(tokenizer, partial(oracle.encode, allowed_special="all"), ["a <|endofprompt|>b"], True)


def test_gpt2_as_a_rank_file_is_the_published_r50k(gpt2, real_texts, tmp_path):
    path = write_ranks(tmp_path / "r", [gpt2.decode([token]) for token in range(50256)])
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    agree(Tokenizer.from_file(path), lambda text: gpt2.encode(text).tolist(), real_texts)


@pytest.mark.parametrize(
    ("scheme", "source"),
    [
        ("llama3", "convert_slow_tokenizer.py"),
        ("qwen2", "models/qwen2/tokenization_qwen2.py"),
        ("qwen35", "models/qwen3_5/tokenization_qwen3_5.py"),
    ],
)
def test_the_patterns_are_those_of_transformers(scheme, source):
    folder = Path(importlib.util.find_spec("transformers").origin).parent
    assert f'"{SCHEMES[scheme].pattern}"' in (folder / source).read_text("utf-8")


def test_every_name_of_a_pre_tokenizer(texts, tmp_path):
    merges, unreachable = hostile_merges(2, 600), [b" the", b"The"]
    for name in PRE_TOKENIZERS:
        path = write_gguf(tmp_path / f"{name}.gguf", merges, name, tokens=BYTES + unreachable)
        agree(*load(path, None), [*texts[:25], "The the"])


def edges():
    """The code points on both sides of every change of class, and a sample of the rest."""
    names = "upper lower caseless mark number space new-in-16 number-in-17"
    spans = [span for name in names.split() for span in unicode.ranges(name)]
    codes = {code for a, b in spans for code in (a - 1, a, b, b + 1)} | {*range(0, 0x110000, 997)}
    return [chr(code) for code in sorted(codes) if not 0xD800 <= code < 0xE000]


@pytest.mark.parametrize(
    ("scheme", "format"),
    [(s, f) for s, f in CASES if s in ("smollm", "qwen35", "o200k") and s + f != "qwen35tiktoken"],
)
def test_every_class_of_character(scheme, format, tmp_path):
    """A character merges with the one before it if, and only if, they share a piece."""
    merges = [(lead, byte) for lead in (b"a", b"!", b"\t") for byte in BYTES]
    merges += [(byte, b"A") for byte in BYTES if byte not in b"a!\t"]
    path = write_gguf(tmp_path / "v.gguf", merges, PRE[scheme])
    if format == "json":
        path = write_json(tmp_path / "v.json", path, scheme, lambda d: d.update(normalizer=None))
    elif format == "tiktoken":
        path = write_ranks(tmp_path / "v.tiktoken", [*BYTES, *map(b"".join, merges)])
    cases = [f"a{c}1!!{c}1\t{c}Ab1" for c in edges()]
    agree(*load(path, scheme), ["".join(cases[at : at + 50]) for at in range(0, len(cases), 50)])


def test_nfc_is_that_of_unicode_9(normalising, hostile):
    chance = random.Random(0)
    old = [c for c in map(chr, range(0x30000)) if unicodedata.combining(c)]
    old += [c for c in map(chr, range(0x30000)) if unicodedata.normalize("NFD", c) != c][::3]
    new = "\u0897\U000105d2\U000105c9\U00011935\U00011930\U0001611e"  # Later versions treat these.
    texts = [unicodedata.normalize("NFD", c) + "\u0334a" + c + "\u0323" for c in [*old, *new]]
    texts = ["".join(texts[at : at + 40]) for at in range(0, len(texts), 40)]
    mixed = [*old[:1000:9], *new, *"aeo\u0301\u0307\u0323\u1100\u1161\u11a8\uac00\u0f73\u212a" * 5]
    texts += ["".join(chance.choices(mixed, k=chance.randrange(80))) for _ in range(300)]
    texts.append("e" + "\u0301\u0323\u0f73" * 50)
    agree(normalising, hugging_face(hostile("qwen2", "json")), texts)


@pytest.mark.parametrize("special", [False, True])
def test_llama_cpp_finds_the_longest_added_token_first(special, tmp_path):
    added = [(text, CONTROL if at % 3 == 0 else USER_DEFINED) for at, text in enumerate(TANGLED)]
    tokenizer, oracle = load(write_gguf(tmp_path / "v.gguf", added=added), None)
    agree(tokenizer, partial(oracle, special=special), tangled_texts(), special)


@pytest.mark.parametrize("scheme", ["gpt2", "qwen2"])
@pytest.mark.parametrize("normalized", [(), (0, 2), (1, 3, 5)])
def test_tokenizers_finds_the_leftmost_added_token_first(scheme, normalized, tmp_path):
    def edit(data):
        for at in normalized:
            data["added_tokens"][at]["normalized"] = True

    source = write_gguf(tmp_path / "v.gguf", added=[(text, CONTROL) for text in TANGLED])
    path = write_json(tmp_path / "v.json", source, scheme, edit)
    agree(Tokenizer.from_file(path), hugging_face(path, True), tangled_texts(), special=True)


def test_each_library_keeps_its_own_rank_of_a_repeated_merge(tmp_path):
    source = write_gguf(tmp_path / "v.gguf", [(b"a", b"b"), (b"b", b"c"), (b"a", b"b")])
    ids = []
    for path in source, write_json(tmp_path / "v.json", source, "gpt2"):
        tokenizer, oracle = load(path, None)
        agree(tokenizer, oracle, ["abc"])
        ids.append(oracle("abc"))
    assert ids == [[256, 99], [97, 257]]


def test_the_differences_that_the_manual_lists(hostile):
    def differ(scheme, text):
        pair = [Tokenizer.from_file(hostile(scheme, format)) for format in ("gguf", "json")]
        pieces = [t._kernel.split(t.decode(t.encode(text))) for t in pair]
        return pieces[0] != pieces[1]

    assert differ("qwen2", "e\u0301")
    assert differ("llama3", "'ſx")
    assert differ("gpt2", "a\u1c89")
    assert differ("o200k", "приветМир")
    assert not differ("o200k", "helloWorld")


def test_other_layouts_of_the_same_json(hostile, texts, tmp_path):
    data = json.loads(hostile("llama3", "json").read_text())
    data["model"]["merges"] = [merge.split(" ") for merge in data["model"]["merges"]]
    data["pre_tokenizer"]["pretokenizers"][0] |= {"behavior": "Removed", "invert": True}
    data["normalizer"] = {"type": "Sequence", "normalizers": []}
    for entry in data["added_tokens"]:
        del data["model"]["vocab"][entry["content"]]
    (path := tmp_path / "v.json").write_text(json.dumps(data))
    agree(*load(path, None), [*texts[:50], "<think>"])
