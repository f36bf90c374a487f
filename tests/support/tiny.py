"""A tiny seeded llama GGUF."""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

BOS, END, START, THINK, LONG, AB, NULS = range(256, 263)
SIZE = 263
LONG_PIECE = b"x" * 700
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_tiny(path, *, sentencepiece=False, pre="gpt-2", tokens=None, edit=None, **options):
    """``tokens`` replaces some spellings by id; ``edit(writer, tensors)`` may damage the rest."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_context_length(2048)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_block_count(2)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)

    kind = gguf.TokenType
    markers = ["<s>", "<|end|>", "<|start|>", "<think>"]
    types = [kind.CONTROL] * 3 + [kind.USER_DEFINED] + [kind.NORMAL] * 3
    if sentencepiece:
        spellings = [f"<0x{byte:02X}>" for byte in range(256)] + markers + ["▁", "▁a", "a"]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([0.0] * SIZE)
        writer.add_unk_token_id(BOS)
    else:
        letters = bytes_to_unicode()
        spellings = [letters[byte] for byte in range(256)] + markers
        spellings += [LONG_PIECE.decode(), "ab", letters[0] * 2]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(["a b"])
    writer.add_token_list([(tokens or {}).get(i, text) for i, text in enumerate(spellings)])
    writer.add_token_types([kind.BYTE if sentencepiece else kind.NORMAL] * 256 + types)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(sentencepiece)
    writer.add_chat_template(TEMPLATE)

    shapes = {"token_embd": (SIZE, 64), "output_norm": (64,), "output": (SIZE, 64)}
    block = {"attn_norm": (64,), "attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64)}
    block |= {"attn_output": (64, 64), "ffn_norm": (64,), "ffn_gate": (96, 64)}
    block |= {"ffn_up": (96, 64), "ffn_down": (64, 96)}
    shapes |= {f"blk.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    tensors["output.weight"][END] = 0  # Keeps the end token from winning by chance.
    if edit:
        edit(writer, tensors)
    finish(writer, tensors)
    return path


def finish(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
