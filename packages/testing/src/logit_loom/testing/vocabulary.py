"""The tiny models' vocabulary: the 256 bytes, four markers, and three longer pieces."""

import gguf
from gguf.vocab import bytes_to_unicode

BOS, END, START, THINK = range(256, 260)
SIZE = 263

_MARKERS = ["<s>", "<|end|>", "<|start|>", "<think>"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_vocabulary(writer: gguf.GGUFWriter, sentencepiece: bool) -> None:
    if sentencepiece:
        singles, longer = [f"<0x{byte:02X}>" for byte in range(256)], ["▁", "▁a", "a"]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([0.0] * SIZE)
        writer.add_unk_token_id(BOS)
    else:
        singles = [letter for _, letter in sorted(bytes_to_unicode().items())]
        longer = ["x" * 700, "ab", singles[0] * 2]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges(["a b"])
    kind = gguf.TokenType
    types = [kind.BYTE if sentencepiece else kind.NORMAL] * 256 + [kind.CONTROL] * 3
    writer.add_token_list(singles + _MARKERS + longer)
    writer.add_token_types([*types, kind.USER_DEFINED] + [kind.NORMAL] * 3)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(sentencepiece)
    writer.add_chat_template(_TEMPLATE)
