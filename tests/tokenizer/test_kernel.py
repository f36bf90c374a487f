"""The kernel against its Python twin, on what no oracle takes, and under the sanitizers."""

import os
import random
import runpy
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from logit_loom.tokenizer import Tokenizer, formats
from logit_loom.tokenizer._bpe import ffi, lib
from logit_loom.tokenizer.kernel import MIN_CACHE_BYTES, Kernel
from logit_loom.tokenizer.schemes import SCHEMES
from logit_loom.tokenizer.twin import Twin
from tests.tokenizer.support import damaged, write_gguf
from xtask.environment import ROOT


def encode(kernel, data):
    out = np.empty(len(data), np.int32)
    return out[: kernel.encode_plain(data, out)].tolist()


def kernels(vocabulary):
    """The fastest, and the portable one with a cache so small that it is always evicting."""
    pair = Kernel(vocabulary, 2**20), Kernel(vocabulary, MIN_CACHE_BYTES, portable=True)
    assert pair[1].instructions == "portable"
    return pair


def test_the_kernel_was_built_from_this_source():
    digest = runpy.run_path(str(ROOT / "packages/tokenizer/hatch_build.py"))["source_digest"]()
    assert ffi.string(lib.source_digest).decode() == digest, (
        "native/bpe has changed; run .xtask/venv/bin/python packages/tokenizer/hatch_build.py"
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_scanners_match_the_patterns(scheme, hostile, texts):
    """Few kinds of character, so that every order of them meets every place in a window."""
    chance = random.Random(scheme)
    alphabets = [
        "aA1 \n!'s/",
        " \t\r\n!a",
        "'sStrelLvd ",
        "12 a",
        "aA'sſ中\u0301 \xa0\n!" + "a " * 9,
    ]
    dense = [
        "".join(chance.choices(letters, [chance.random() for _ in letters], k=400)).encode()
        for letters in alphabets * 40
    ]
    vocabulary = formats.read(hostile(scheme, "json"), None, None)
    twin, pair = Twin(vocabulary), kernels(vocabulary)
    for data in [*dense, *(damaged(text, chance) for text in texts)]:
        pieces = twin.split(data)
        assert [kernel.split(data) for kernel in pair] == [pieces, pieces], data


@pytest.mark.parametrize(
    ("scheme", "format"), [("gpt2", "gguf"), ("llama3", "json"), ("o200k", "tiktoken")]
)
def test_the_merges_match_the_twin(scheme, format, hostile, texts):
    chance = random.Random(format)
    vocabulary = formats.read(
        hostile(scheme, format), scheme if format == "tiktoken" else None, None
    )
    twin, pair = Twin(vocabulary), kernels(vocabulary)
    # Every size of piece at which the kernel changes its method, and those beside them.
    sizes = [*range(1, 20), *range(48, 68), 250, 255, 256, 257, 272, 273]
    words = [
        bytes(chance.choices(letters, k=n)) for letters in (b"a", b"the", b"=-") for n in sizes
    ]
    for data in [*words, b"\n".join(words[:40]) * 3, *(damaged(t, chance) for t in texts[:150])]:
        ids = twin.encode(data)
        for kernel in pair * 2:  # The second time, from the cache.
            assert encode(kernel, data) == ids, data


def test_the_cache_tells_apart_pieces_that_differ_in_one_byte(tmp_path):
    """With NUL, which also pads a key, and beyond the bytes that a long key's hash takes in."""
    kernel = Kernel(formats.read(write_gguf(tmp_path / "v.gguf"), None, None), MIN_CACHE_BYTES)
    for size in [*range(1, 52), 251]:
        for at in range(size):
            for data in bytes(size), bytes(at) + b"!" + bytes(size - at - 1):
                assert encode(kernel, data) == list(data)


def test_threads_that_fight_over_a_tiny_cache_get_the_right_ids(hostile, texts):
    path, data = hostile("llama3", "gguf"), "".join(texts[:6]).encode() * 400
    expected = Tokenizer.from_file(path).encode(data)
    shared = Tokenizer.from_file(path, cache_bytes=MIN_CACHE_BYTES)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(ids, expected) for ids in pool.map(shared.encode, [data] * 24))


@pytest.mark.parametrize("character", ["a", " ", "=", "7"])
def test_a_run_of_ten_million(character, gpt2):
    """Quadratic time would take days. A run's tokens repeat, so a short one says what they are."""
    short = gpt2.encode(character * 1280).tolist()
    ids = gpt2.encode(character * 10_240_000)
    assert len(set(short)) == 1
    assert (len(ids), ids.min(), ids.max()) == (8000 * len(short), short[0], short[0])


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    native, program = ROOT / "native/bpe", tmp_path / "fuzz"
    flags = "-std=gnu11 -O1 -g -Wall -Wextra -Wconversion -Wshadow -Werror -pthread"
    flags += " -fsanitize=address,undefined -fno-sanitize-recover=all"
    if sys.platform == "linux":  # Older runtimes crash at random under wide address randomisation.
        flags += " -no-pie"
    sources = [*native.glob("*.c"), ROOT / "tests/tokenizer/fuzz.c"]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, *flags.split(), "-I", native, *sources, "-o", program], check=True)
    done = subprocess.run([program, "1", "24"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "24 vocabularies\n"), done.stderr
