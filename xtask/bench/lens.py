"""A trace and a sweep on SmolLM2 Q8_0, against the bare work that they cannot do without."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from unittest import mock

import llama_cpp
import numpy as np

from logit_loom.cli.qualify import PASSAGE
from logit_loom.lens import Lens

from ..small_model import small_model
from .bare import Bare
from .harness import Contender, Report, Settings, speed

PAIRS = 11
TRACED = 64
SWEPT = 8
"""A short prompt keeps the run to minutes, and makes each pass's overhead count for most."""


class Passes(Bare):
    def read(self, tokens: list[int]) -> None:
        """One pass, with the logits of every position."""
        llama_cpp.llama_memory_clear(self._memory, False)
        self._decode([(token, 0, position) for position, token in enumerate(tokens)], True)
        llama_cpp.llama_get_logits(self._context)


def timed(work: Callable[[], object], units: int) -> Contender:
    def once() -> int:
        work()
        return units

    def contender() -> float:
        time.sleep(0.2)  # For the threads of the run before to stop spinning.
        # An empty cache each time, or a sweep would only be remembered.
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, LOGIT_LOOM_CACHE=cache),
        ):
            return speed(once)

    return contender


def run(settings: Settings) -> bool:
    report, path = Report(settings), small_model()
    with ExitStack() as stack:
        lens = stack.enter_context(Lens.open(path, device="cpu", threads=settings.threads))
        info, tokens = lens.loom.info, lens.loom.tokenize(PASSAGE)[:TRACED]
        engine = stack.enter_context(closing(Passes(path, settings.threads, TRACED)))
        blocks, width = info.topology.blocks, info.topology.width
        heads = blocks * info.topology.heads
        print(f"{info.identity.engine}, {settings.threads} threads")

        # The pass gives the last block's logits, so only the others need a product.
        rng = np.random.default_rng(0)
        states = rng.standard_normal(((blocks - 1) * TRACED, width), np.float32)
        matrix = rng.standard_normal((info.vocabulary_size, width), np.float32)
        logits = np.empty((len(states), len(matrix)), np.float32)

        def needed() -> None:
            engine.read(tokens)
            np.matmul(states, matrix.T, out=logits)

        def passes() -> None:
            for _ in range(heads):
                engine.read(tokens[:SWEPT])

        print("Speed against bare llama_decode and one float32 product; a cost of 1.5 is 0.667:")
        trace = timed(lambda: lens.trace(tokens), TRACED)
        report.compare(f"a trace of {TRACED} tokens", trace, timed(needed, TRACED), 0.667)
        print(f"Speed against {heads} bare passes; a cost of 1.2 is 0.834:")
        sweep = timed(lambda: lens.sweep(tokens[:SWEPT], "heads"), heads)
        name = f"a sweep of {heads} heads, on {SWEPT} tokens"
        report.compare(name, sweep, timed(passes, heads), 0.834, slow=True)
    return report.passed
