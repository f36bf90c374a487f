"""Sampling under a JSON schema on SmolLM2 Q8_0, against the bare decode loop."""

import json
from contextlib import closing
from functools import partial

import llama_cpp

from logit_loom.core import JsonSchema
from logit_loom.runtime import Loom

from ..small_model import small_model
from .bare import Bare
from .harness import Report, Settings, speed
from .text import CONTEXT, PLAIN, ours, peer

PAIRS = 41
TOKENS = 48
PROMPT = "A list of famous scientists, as JSON:\n"

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "born": {"type": "integer"},
        "field": {"enum": ["physics", "chemistry", "biology"]},
        "known_for": {"type": "string"},
    },
    "required": ["name", "born", "field", "known_for"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 4}


def run(settings: Settings) -> bool:
    report, path = Report(settings), small_model()
    with (
        Loom.load(path, device="cpu", threads=settings.threads) as loom,
        closing(Bare(path, settings.threads, CONTEXT)) as engine,
        closing(peer(path, settings.threads)) as llama,
        loom.session(context=CONTEXT) as session,
    ):
        print(f"{loom.info.identity.engine}, {settings.threads} threads, {settings.pairs} pairs")
        print(f"Tokens per second against the bare llama_decode loop, {TOKENS} tokens:")
        engine.prefill(prompt := loom.tokenize(PROMPT))
        grammar = llama_cpp.LlamaGrammar.from_json_schema(json.dumps(SCHEMA), verbose=False)

        def bare() -> float:
            engine.rewind()
            return speed(lambda: engine.generate(TOKENS))

        def theirs() -> float:
            options = {"top_k": 40, "top_p": 0.95, "min_p": 0.0, "temperature": 1.0, "seed": 7}
            complete = partial(llama.create_completion, prompt, max_tokens=TOKENS, **options)
            return speed(lambda: complete(grammar=grammar)["usage"]["completion_tokens"])

        held = partial(ours, session, prompt, {**PLAIN, "constraint": JsonSchema(SCHEMA)}, TOKENS)
        report.compare("a JSON schema, top-k 40, top-p 0.95", held, bare, 0.93)
        report.compare("Llama, the same", theirs, bare, slow=True)
    return report.passed
