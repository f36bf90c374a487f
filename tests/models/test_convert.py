"""Tiny models that transformers saves, converted and run on llama.cpp, against transformers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from logit_loom.core import GgufHeader, Incompatible, InvalidInput, Lora, Unsupported, file_digest
from logit_loom.models import convert
from logit_loom.runtime import Loom

TEXT = Path(__file__).read_text(encoding="utf-8")
SAMPLE = "def convert(folder):\n\n    return 12345 + it's  naïve 東京"
TOKENS = list(range(300, 348))


def byte_level(splitter):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def split_like(digits):
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    pattern = PRETOKENIZE_REGEX.replace(r"|\p{N}|", rf"|\p{{N}}{digits}|")
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def sentencepiece():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, special_tokens=specials, show_progress=False
    )
    tokenizer.train_from_iterator(TEXT.encode("ascii", "ignore").decode().split("\n"), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(model["vocab"], merges, byte_fallback=True)
    )
    tokenizer.add_special_tokens(specials[:2])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


TOKENIZERS = {
    "gpt-2": lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "llama-bpe": lambda: byte_level(split_like("{1,3}")),
    "qwen2": lambda: byte_level(split_like("")),
    "sentencepiece": sentencepiece,
}


def save(folder, kind="llama", tokenizer="gpt-2", shard="1GB", dtype=torch.float32, **changes):
    sizes = {"vocab_size": 608, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    config = transformers.AutoConfig.for_model(
        kind, bos_token_id=0, eos_token_id=1, **sizes | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights.normal_("norm" in name, 0.15, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (text := TOKENIZERS[tokenizer]()).save(str(folder / "tokenizer.json"))
    return text


def expected_scores(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logprobs = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    return logprobs[range(len(TOKENS) - 1), TOKENS[1:]].numpy()


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **more}}


LLAMA3 = rope(
    "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)


@pytest.mark.parametrize(
    ("options", "weights", "tolerance"),
    [
        ({"tokenizer": "sentencepiece", "shard": "100KB", **rope("linear")}, "f32", 0.01),
        (
            {"tokenizer": "llama-bpe", "attention_bias": True, "mlp_bias": True, **LLAMA3},
            "f32",
            0.01,
        ),
        ({"kind": "qwen2", "tokenizer": "qwen2", "tie_word_embeddings": True}, "f32", 0.01),
        ({"kind": "qwen3", "head_dim": 32, "dtype": torch.bfloat16}, "f32", 0.01),
        ({"kind": "qwen3", **rope("yarn", original_max_position_embeddings=32)}, "f16", 0.02),
        ({"dtype": torch.float16}, "q8_0", 0.15),
    ],
    ids=["llama2", "llama3", "qwen2", "qwen3", "yarn-f16", "q8_0"],
)
def test_the_converted_model_computes_what_transformers_does(tmp_path, options, weights, tolerance):
    tokenizer = save(tmp_path, **options)
    with Loom.load(convert(tmp_path, tmp_path / "m.gguf", type=weights), threads=1) as loom:
        np.testing.assert_allclose(loom.score(TOKENS), expected_scores(tmp_path), atol=tolerance)
        prompt = loom.complete(SAMPLE, max_tokens=0).receipt.prompt
        assert list(prompt) == tokenizer.encode(SAMPLE).ids
        assert loom.info.end_tokens == (1,)


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "model")
    return tmp_path / "model"


def test_types_by_tensor(folder):
    tensors = GgufHeader(convert(folder, folder / "m.gguf")).tensors
    types = [tensors[f"blk.0.{name}.weight"].type for name in ("attn_norm", "ffn_down", "ffn_up")]
    assert types == [0, 1, 8]  # F32; F16, for its rows of 80; Q8_0.


def test_it_needs_no_torch_and_gives_the_same_bytes_from_files_saved_on_windows(folder, tmp_path):
    (folder / "chat_template.jinja").write_text("{{ messages }}\n!")
    first = convert(folder, tmp_path / "first.gguf")
    assert GgufHeader(first)["tokenizer.chat_template"] == "{{ messages }}\n!"
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    code = "import sys; sys.modules['torch'] = None\n"
    code += "from logit_loom.models import convert; convert(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, folder, tmp_path / "second.gguf"], check=True)
    assert file_digest(first) == file_digest(tmp_path / "second.gguf")


def edit_json(name, **changes):
    return lambda folder: (folder / name).write_text(
        json.dumps(json.loads((folder / name).read_bytes()) | changes)
    )


def test_every_end_token_is_kept(folder):
    edit_json("generation_config.json", eos_token_id=[1, 16, 7])(folder)
    with Loom.load(convert(folder, folder / "m.gguf")) as loom:
        assert loom.info.end_tokens == (1, 7, 16)


def edit_weights(change):
    def edit(folder):
        change(weights := load_file(folder / "model.safetensors"))
        save_file(weights, folder / "model.safetensors")

    return edit


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (edit_json("config.json", model_type="gpt2"), Unsupported, "gpt2"),
        (edit_json("config.json", **rope("dynamic")), Unsupported, "dynamic"),
        (edit_json("config.json", hidden_size=0), InvalidInput, "hidden_size"),
        (
            edit_json("config.json", intermediate_size=96),
            InvalidInput,
            "gate_proj.weight has shape",
        ),
        (edit_json("config.json", num_hidden_layers=1), Unsupported, "layers.1"),
        (edit_json("config.json", num_hidden_layers=3), InvalidInput, "lack.*layers.2"),
        (
            edit_json("tokenizer.json", pre_tokenizer={"type": "Whitespace"}),
            Unsupported,
            "Whitespace",
        ),
        (edit_json("tokenizer.json", pre_tokenizer={"kind": 1}), InvalidInput, "malformed"),
        (lambda folder: (folder / "tokenizer.json").unlink(), InvalidInput, "does not exist"),
        (lambda folder: (folder / "config.json").write_text("{"), InvalidInput, "not valid"),
        (
            lambda folder: (folder / "model.safetensors").write_bytes(b"x" * 99),
            InvalidInput,
            "trunc",
        ),
        (edit_weights(lambda w: w["model.norm.weight"].fill(np.nan)), InvalidInput, "NaN"),
        (edit_weights(lambda w: w["lm_head.weight"].fill(1e9)), InvalidInput, "too large"),
    ],
    ids=range(13),
)
def test_a_bad_folder_is_refused_and_leaves_no_file(folder, tmp_path, damage, error, message):
    damage(folder)
    with pytest.raises(error, match=message):
        convert(folder, tmp_path / "m.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_an_existing_target_is_kept_unless_asked(folder, tmp_path):
    (target := tmp_path / "m.gguf").write_text("mine")
    with pytest.raises(InvalidInput, match="exists"):
        convert(folder, target)
    assert target.read_text() == "mine"
    assert GgufHeader(convert(folder, target, overwrite=True)).tensors


def save_adapter(base, folder, **options):
    """A PEFT adapter with random factors. Gives the log-probabilities that PEFT computes."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if "lora_" in name:
                weights.normal_(0, 0.1, generator=generator)
        model.save_pretrained(folder, save_embedding_layers="embed_tokens" in str(options))
        logprobs = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    return logprobs[range(len(TOKENS) - 1), TOKENS[1:]].numpy()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"r": 1, "lora_alpha": 3, "target_modules": "all-linear"}),
        ("llama", {"r": 4, "target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        (
            "qwen2",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 5}},
        ),
    ],
)
def test_a_converted_adapter_computes_what_peft_does(tmp_path, kind, options):
    save(base := tmp_path / "base", kind)
    expected = save_adapter(base, tmp_path / "adapter", **options)
    model = convert(base, tmp_path / "model.gguf", type="f32")
    adapter = convert(tmp_path / "adapter", tmp_path / "adapter.gguf", base=model)
    with Loom.load(model, threads=1) as loom:
        np.testing.assert_allclose(loom.score(TOKENS, steering=Lora(adapter)), expected, atol=0.02)
        assert abs(loom.score(TOKENS) - expected).max() > 0.2
    found_by_itself = convert(tmp_path / "adapter", tmp_path / "again.gguf")
    assert file_digest(found_by_itself) == file_digest(adapter)


def test_adapters_that_do_not_convert(folder, tmp_path):
    save_adapter(folder, adapter := tmp_path / "adapter", r=2)
    save(other := tmp_path / "other", hidden_size=32)
    with pytest.raises(Incompatible, match="for another model"):
        convert(adapter, tmp_path / "a.gguf", base=other)
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    for change, error, match in [
        ({"use_dora": True}, Unsupported, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, Unsupported, "modules_to_save"),
        ({"peft_type": "IA3"}, Unsupported, "only LORA"),
        ({"base_model_name_or_path": "some/model"}, InvalidInput, "some/model.*--base"),
    ]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(error, match=match):
            convert(adapter, tmp_path / "a.gguf")
