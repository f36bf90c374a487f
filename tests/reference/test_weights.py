"""Formats, memory and files."""

import ctypes
import os
import tracemalloc

import gguf
import numpy as np
import pytest

from logit_loom.core import BackendError
from logit_loom.reference import Reference, weights
from logit_loom.testing import tiny_model
from tests.reference.decoding import TOKENS, decodable, ggml, logits
from tests.support.tiny import finish

Format = gguf.GGMLQuantizationType


def random_blocks(format, count):
    """Blocks of random bytes that mean moderate numbers, and those numbers according to ggml."""
    block, size = gguf.GGML_QUANT_SIZES[format]
    data = np.random.default_rng(0).integers(256, size=(2048, size), dtype=np.uint8)
    values = np.empty((2048, block), np.float32)
    name = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}.get(format.name)
    decode = ggml("base")[name or "dequantize_row_" + format.name.lower().replace("_k", "_K")]
    decode(data.ctypes, values.ctypes, ctypes.c_int64(values.size))
    with np.errstate(invalid="ignore"):
        moderate = np.flatnonzero(np.abs(values).max(axis=1) < 100)
    picked = np.resize(moderate, count // block)
    return data[picked], values[picked]


@pytest.mark.parametrize("format", [*filter(decodable, Format)], ids=lambda format: format.name)
def test_each_format_gives_the_logits_of_ggmls_own_values(format, tmp_path):
    def write(name, encoded):
        def edit(writer, tensors):
            for key in ("token_embd.weight", "output.weight"):
                shape = tensors.pop(key).shape
                data, values = random_blocks(format, np.prod(shape))
                if encoded:
                    writer.add_tensor(key, data.reshape(shape[0], -1), raw_dtype=format)
                else:
                    tensors[key] = values.reshape(shape)

        return Reference.load(tiny_model(tmp_path / name, width=256, edit=edit))

    found, expected = (logits(write(*pair), TOKENS[:4]) for pair in [("a", True), ("b", False)])
    assert np.ptp(expected) > 0.1
    assert np.array_equal(found, expected)


def test_memory_stays_under_one_matrix_unless_a_cache_is_allowed(tmp_path, monkeypatch):
    path = tiny_model(tmp_path / "wide.gguf", width=512)
    monkeypatch.setattr(
        weights, "SLAB", 2**15
    )  # As small against this model as against a real one.
    matrix = 1024 * 512 * 8
    results = []
    for cache in (0, 2 * matrix):
        model = Reference.load(path, cache=cache)
        tracemalloc.start()
        results += [logits(model, TOKENS[:4]), logits(model, TOKENS[:4])]
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert 0.9 * cache <= kept <= peak < cache + matrix / 2
    assert all(np.array_equal(results[0], result) for result in results)


def test_a_split_model_is_the_same_model(path_of, tmp_path):
    reader = gguf.GGUFReader(whole := path_of("dense"))
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=8)
    for name, field in reader.fields.items():
        if name.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(name, field.contents(), *field.types)
    finish(writer, {tensor.name: tensor.data for tensor in reader.tensors})
    split = Reference.load(tmp_path / "split-00001-of-00003.gguf")
    assert np.array_equal(logits(split), logits(Reference.load(whole)))


def test_a_file_that_shrinks_is_an_error(tmp_path):
    model = Reference.load(path := tiny_model(tmp_path / "model.gguf"))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(BackendError, match="has shrunk"):
        logits(model)
