"""What a server needs of the scheduler: scores, streams, other work and news of poisoning."""

import asyncio
import threading

import pytest

from logit_loom.core import Add, InvalidInput, Poisoned, Site
from logit_loom.runtime import Loom
from tests.support.faults import Hooked, fail_once

LONG = [n * 7 % 256 for n in range(600)]


async def drained(stream):
    async for _ in stream:
        pass
    return stream


@pytest.mark.parametrize("kind", ["dense", "sliding-window", "qwen35"])
def test_scores_are_those_of_a_fresh_context_whatever_ran_before(zoo, kind):
    loom, push = zoo(kind), Add(Site("embedding"), [0.5] * 64)
    cases = [(LONG[:n], ()) for n in (600, 257, 1, 600, 256)]
    cases += [([*LONG[:300], 1, 2], ()), (LONG[:300], [push]), (LONG[:2], ())]

    async def main():
        async with loom.scheduler(branches=2, context=1024, exact=True) as scheduler:
            options = {"score": True, "logprobs": 1, "max_tokens": 2}
            streams = [scheduler.stream(p, steering=s, **options) for p, s in cases]
            return await asyncio.gather(*map(drained, streams))

    for (prompt, steering), stream in zip(cases, asyncio.run(main()), strict=True):
        options = {"exact": True, "steering": steering}
        (expected,) = loom.score_many([(prompt[:1], prompt[1:])], **options)
        assert [it.token for it in stream.scores] == prompt[1:]
        assert [it.logprob for it in stream.scores] == pytest.approx(expected.logprobs, abs=1e-6)
        assert stream.result.tokens == loom.complete(prompt, max_tokens=2, **options).tokens


def test_other_work_runs_on_the_workers_thread_and_fails_alone(tiny):
    async def main():
        async with tiny.scheduler(context=64) as scheduler:
            with pytest.raises(InvalidInput, match="needs logprobs"):
                scheduler.stream("a", score=True)
            with pytest.raises(ZeroDivisionError):
                await scheduler.aside(lambda step: 1 / 0)
            threads = [await scheduler.aside(lambda step: threading.get_ident())]
            note = [lambda event: threads.append(threading.get_ident())]
            await scheduler.complete("a", max_tokens=1, observers=note)
            return threads

    ours, theirs = asyncio.run(main())
    assert ours == theirs != threading.get_ident()


def test_poisoning_reaches_those_in_line_and_whoever_watches(tiny):
    backend = Hooked(tiny.backend)
    backend.before = fail_once(RuntimeError("lost"), at=5)

    async def main():
        async with Loom(backend).scheduler(branches=1, context=64) as scheduler:
            with pytest.raises(TimeoutError):  # Giving up on it must not spoil the next wait.
                await asyncio.wait_for(scheduler.poisoned(), 0.001)
            requests = [scheduler.complete("a", max_tokens=9) for _ in range(3)]
            errors = await asyncio.gather(*requests, return_exceptions=True)
            return [*errors, await scheduler.poisoned()]

    errors = asyncio.run(main())
    assert [(type(error), "lost" in str(error)) for error in errors] == [(Poisoned, True)] * 4
    assert len(errors[0].partial.tokens) == 3
