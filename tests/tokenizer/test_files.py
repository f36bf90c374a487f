"""Loading: what is refused, what is tolerated, and what makes an identity."""

import json
import random
import shutil
from contextlib import suppress

import pytest

from logit_loom.core import InvalidInput, LoomError, Unsupported
from logit_loom.tokenizer import Tokenizer
from tests.tokenizer.support import BYTES, CONTROL, write_gguf, write_json, write_ranks
from xtask.bench import tokenizer_inputs as inputs

MERGES = [(b"a", b"b"), (b"b", b"c"), (b"ab", b"c")]


@pytest.fixture
def small(tmp_path):
    return write_gguf(tmp_path / "v.gguf", MERGES, added=[("<s>", CONTROL)])


def edited(source, place, value):
    """The GGUF as a tokenizer.json, with one value changed."""

    def edit(data):
        *way, last = (int(key) if key.isdigit() else key for key in place.split("."))
        for key in way:
            data = data[key]
        data[last] = value

    return write_json(source.with_suffix(".json"), source, "qwen2", edit)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("llama-spm", "SentencePiece"),
        ("bert-bge", "WordPiece"),
        ("deepseek-coder", "'deepseek-coder'"),
        ("falcon", "'falcon'"),
        ("gpt-neox", "'default'"),
    ],
)
def test_another_kind_of_gguf_is_refused_by_name(name, message):
    with pytest.raises(Unsupported, match=f"ggml-vocab-{name}.gguf: .*{message}"):
        Tokenizer.from_file(inputs.gguf_vocabulary(name))


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("model.type", "Unigram", "Unigram"),
        ("model", {"vocab": {}}, "WordPiece"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("normalizer", {"type": "NFKC"}, "NFKC"),
        ("pre_tokenizer", None, "absent"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace"),
        ("pre_tokenizer.pretokenizers.0.pattern", {"Regex": "[a-z]+"}, r"Split on \[a-z\]"),
        ("pre_tokenizer.pretokenizers.0.behavior", "Contiguous", "Contiguous"),
        ("pre_tokenizer.pretokenizers.1.add_prefix_space", True, "leading space"),
        ("pre_tokenizer.pretokenizers.1.use_regex", True, "with its pattern"),
    ],
)
def test_another_kind_of_json_is_refused_by_name(place, value, message, small):
    with pytest.raises(Unsupported, match=message):
        Tokenizer.from_file(edited(small, place, value))


def test_a_token_that_strips_is_refused_only_when_it_is_wanted(small):
    tokenizer = Tokenizer.from_file(edited(small, "added_tokens.0.lstrip", True))
    assert tokenizer.count(" <s>") == 4
    with pytest.raises(Unsupported, match="'<s>' is matched with lstrip"):
        tokenizer.encode(" <s>", special=True)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("model", 3, "Expected `object`"),
        ("model.vocab", [], "model.vocab is malformed"),
        ("model.vocab.a", -1, "model.vocab is malformed"),
        ("model.vocab.a", 2**40, "model.vocab is malformed"),
        ("model.vocab.a", 98, "two tokens have the id 98"),
        ("model.vocab." + "a" * 5000, 300, "size of token 300 must be"),
        ("model.merges", None, "model.merges is malformed"),
        ("model.merges.0", "ab", "not two tokens and a space"),
        ("model.merges.0", ["a", "z"], "needs the token 'az'"),
        ("added_tokens.0.id", 5, "out of sequence"),
        ("added_tokens.0.content", "\ud800", "not a valid tokenizer.json"),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_a_malformed_json(place, value, message, small):
    with pytest.raises(InvalidInput, match=f"v.json: .*{message}"):
        Tokenizer.from_file(edited(small, place, value))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": None}, "has no tokenizer.ggml.model"),
        ({"token_type": [1]}, "257 tokens and 1 token types"),
        ({"token_type": ["a"]}, "token_type is malformed"),
        ({"added": [("a", CONTROL)]}, "'a' occurs twice"),
        ({"tokens": BYTES[:-1]}, "needs the token 'ÿ'"),
        ({"token_type": [CONTROL] * 257}, "not byte-level"),
    ],
)
def test_a_malformed_gguf(fields, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        Tokenizer.from_file(write_gguf(tmp_path / "v.gguf", **fields))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "is empty"),
        (b"version https://git-lfs", {}, "starts with b'version https://git-lfs'"),
        (b"{" + b'"a":{' * 100_000, {}, "not a valid tokenizer.json"),
        (b"{}", {"scheme": "gpt2"}, "only with a rank file"),
        (b"YQ== 0\n", {}, "name its scheme"),
        (b"YQ== 0\n", {"scheme": "o200"}, "did you mean 'o200k'"),
        (b"YQ== 0\n", {"scheme": "gpt2", "special": {"<s>": 0}}, "a free id"),
        (b"YQ== 0\n", {"scheme": "gpt2", "special": True}, "must map spellings to ids"),
        (b"YQ== 0\n\nY!== 1\n", {}, "line 3 is"),
        (b"YQ== 0\nYg== -1\n", {}, "the rank on line 2"),
        (b"YQ== 0\nYQ== 1\n", {}, "line 2 repeats"),
        (b"YQ== 0\nYg== 0\n", {}, "line 2 repeats"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_other_files(content, options, message, tmp_path):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        Tokenizer.from_file(path, **options)


def test_paths_that_are_no_file(tmp_path):
    for path in tmp_path / "absent", tmp_path, "a\0b", None, "a" * 5000:
        with pytest.raises(InvalidInput):
            Tokenizer.from_file(path)


def test_a_rank_file_may_have_special_tokens_and_gaps(tmp_path):
    path = write_ranks(tmp_path / "ranks", [b"a", b"b", b"ab"])
    tokenizer = Tokenizer.from_file(path, scheme="llama3", special={"<s>": 9})
    assert tokenizer.encode("aba<s>", special=True).tolist() == [2, 0, 9]
    with pytest.raises(InvalidInput, match="no token has the id 5, at index 1"):
        tokenizer.decode([0, 5])


def test_damage_anywhere_is_an_error_or_a_tokenizer_that_round_trips(small, tmp_path):
    chance, target, loaded = random.Random(0), tmp_path / "damaged", 0
    ranks = write_ranks(tmp_path / "ranks", [*BYTES, b"ab", b"abc"])
    for source in small, write_json(tmp_path / "v.json", small, "gpt2"), ranks:
        for _ in range(150):
            data = bytearray(source.read_bytes())
            at = chance.randrange(len(data))
            data[at : at + chance.choice([1, 1, 1, 9, 9999])] = chance.choice(BYTES)
            target.write_bytes(data)
            with suppress(LoomError):
                scheme = "gpt2" if source == ranks else None
                tokenizer = Tokenizer.from_file(target, scheme=scheme, cache_bytes=4096)
                assert tokenizer.decode(tokenizer.encode("abc <s>", special=True)) == b"abc <s>"
                loaded += 1
    assert 0 < loaded < 450


def test_the_identity_is_of_the_content(small, tmp_path):
    path = write_json(tmp_path / "tokenizer.json", small, "qwen2")
    identity = Tokenizer.from_file(path).identity
    assert Tokenizer.from_file(tmp_path, cache_bytes=4096).identity == identity
    pretty = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (copy := tmp_path / "copy.txt").write_text(pretty, encoding, newline="\r\n")
        assert Tokenizer.from_file(copy).identity == identity

    changes = [
        ("normalizer", None),
        ("model.ignore_merges", True),
        ("model.merges", ["b c", "a b", "ab c"]),
        ("model.vocab.zz", 260),
        ("added_tokens.0.special", False),
    ]
    others = {Tokenizer.from_file(edited(small, *change)).identity for change in changes}
    others.add(Tokenizer.from_file(write_gguf(tmp_path / "q.gguf", MERGES, "qwen2")).identity)
    others.add(Tokenizer.from_file(write_gguf(tmp_path / "r.gguf", MERGES, "qwen35")).identity)
    assert len(others - {identity}) == 7


def test_a_tokenizer_outlives_its_file(small, tmp_path):
    tokenizer = Tokenizer.from_file(shutil.copy(small, copy := tmp_path / "copy"))
    copy.write_bytes(b"")
    assert tokenizer.encode("abc").tolist() == [258]
