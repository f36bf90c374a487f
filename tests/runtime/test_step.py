"""The step on several branches at once."""

import pytest

from logit_loom.core import Allocation, BackendError, CallbackError, Sampling
from logit_loom.runtime.decoder import Decoder
from logit_loom.runtime.request import read_options
from logit_loom.runtime.run import Progress, Run
from logit_loom.runtime.slot import Slot
from logit_loom.runtime.step import advance
from tests.support.faults import Hooked, fail_once

JOBS = [
    ([1, 2, 3], {"max_tokens": 5}),
    ([9], {"max_tokens": 2, "sampling": Sampling(top_k=4, seed=1)}),
    ([7, 7], {"transforms": [lambda step: 1 / 0 if step.index == 3 else None]}),
]


def run_all(backend):
    decoder, runs = Decoder(backend, Allocation(16, branches=3)), []
    for index, (prompt, options) in enumerate(JOBS):
        (slot := Slot(index)).extend(prompt)
        request, limits = read_options(backend, slot.history, options)
        runs.append(
            Run(decoder, backend.vocabulary, slot, request, limits, Progress.start(request))
        )
    while not all(run.result for run in runs):
        advance(decoder, runs)
    return runs


def test_one_decode_serves_all_and_each_ends_or_fails_alone(tiny):
    backend = Hooked(tiny.backend)
    runs = run_all(backend)
    assert [len(rows) for rows in backend.decodes[3:]] == [3, 3, 2, 1, 1]
    for run, (prompt, options) in zip(runs[:2], JOBS, strict=False):
        assert run.result.tokens == tiny.complete(prompt, **options).tokens
    assert isinstance(runs[2].error, CallbackError)
    assert runs[2].error.partial.tokens == tiny.complete([7, 7], max_tokens=3).tokens


@pytest.mark.parametrize("at", [4, 5])
def test_a_failed_decode_gives_each_branch_its_own_partial(tiny, at):
    backend = Hooked(tiny.backend)
    backend.after = fail_once(BackendError("no memory"), at)
    for run, (prompt, _) in zip(run_all(backend), JOBS, strict=True):
        assert (list(run.error.partial.receipt.prompt), len(run.slot)) == (
            prompt,
            len(prompt) + at - 4,
        )
