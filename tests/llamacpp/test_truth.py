"""SmolLM2 as F32, against figures from transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

CASES = json.loads((Path(__file__).parents[1] / "data/smollm2-truth.json").read_bytes())["cases"]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_tokens_logits_scores_and_greedy_text(smollm_f32, case):
    loom = smollm_f32
    assert loom.tokenize(case["prompt"]) == case["tokens"]
    assert loom.score(case["prompt"]) == pytest.approx(case["prompt_logprobs"], abs=0.02)
    with loom.session(context=64) as session:
        session.replace(case["prompt"])
        assert session.logits[case["top_ids"]] == pytest.approx(case["top_logits"], abs=0.02)
        assert set(np.argsort(-session.logits)[:10]) == set(case["top_ids"])
        assert session.generate(max_tokens=len(case["greedy"])).tokens == case["greedy"]


def test_tokens_are_those_of_the_models_own_tokenizer(smollm, smollm_folder):
    from tokenizers import Tokenizer

    oracle = Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    text = Path(__file__).read_text() + " naïve Ünïcödé 東京\t\r\n\n  12345 🧵 it's <|im_end|> x"
    assert smollm.tokenize(text, special=True) == oracle.encode(text).ids
    oracle.encode_special_tokens = True
    assert smollm.tokenize(text) == oracle.encode(text).ids
