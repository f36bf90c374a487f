"""Names for the tiny models' tokens, and ways to bend one."""

from logit_loom.testing import tiny_model
from logit_loom.testing.vocabulary import BOS, END, SIZE, START, THINK  # noqa: F401

LONG, AB, NULS = range(260, 263)
LONG_PIECE = b"x" * 700


def write_tiny(path, *, pre=None, tokens=None, edit=None, **options):
    """``pre`` replaces the pre-tokenizer, and ``tokens`` some spellings by id."""

    def bend(writer, tensors):
        metadata = writer.kv_data[0]
        if pre:
            metadata["tokenizer.ggml.pre"].value = pre
        for token, spelling in (tokens or {}).items():
            metadata["tokenizer.ggml.tokens"].value[token] = spelling
        if edit:
            edit(writer, tensors)

    return tiny_model(path, edit=bend, **options)


def finish(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def requantize(source, target, ftype):
    """Through llama.cpp, which can write the K-quants that the gguf package cannot."""
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = ftype
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), params) == 0
    return target
