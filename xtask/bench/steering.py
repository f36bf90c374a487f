"""Greedy decoding on SmolLM2 Q8_0 with an edit or a capture, against the bare decode loop."""

from contextlib import closing
from functools import partial

import numpy as np

from logit_loom.core import Add, Site
from logit_loom.runtime import Loom, Session

from ..small_model import small_model
from .bare import Bare
from .harness import Report, Settings, speed
from .text import CONTEXT, PROMPT, TOKENS, ours

PAIRS = 61


def run(settings: Settings) -> bool:
    report, path = Report(settings), small_model()
    with (
        Loom.load(path, device="cpu", threads=settings.threads) as loom,
        closing(Bare(path, settings.threads, CONTEXT)) as engine,
        loom.session(context=CONTEXT) as untouched,
        loom.session(context=CONTEXT) as session,
    ):
        print(f"{loom.info.identity.engine}, {settings.threads} threads, {settings.pairs} pairs")
        print(f"Tokens per second against the bare llama_decode loop, {TOKENS} greedy tokens:")
        topology, prompt = loom.info.topology, loom.tokenize(PROMPT)
        vector = np.random.default_rng(0).normal(0, 0.1, topology.width)
        engine.prefill(prompt)

        def bare() -> float:
            engine.rewind()
            return speed(lambda: engine.generate(TOKENS))

        def steered() -> float:
            with session.steer(Add(Site("residual", 14), vector)):
                return ours(session, prompt, {})

        def captured() -> float:
            with session.capture(Site.each("residual", range(topology.blocks))):
                return ours(session, prompt, {})

        def plain(which: Session) -> float:
            return ours(which, prompt, {})

        report.compare("steering one block", steered, bare, 0.95)
        report.compare(f"capturing all {topology.blocks} residuals", captured, bare, 0.90)
        report.compare("a session that uses neither", partial(plain, untouched), bare, 0.99)
        report.compare("one that has used either, and stopped", partial(plain, session), bare)
    return report.passed
