"""A step commits whole or not at all."""

import math

import numpy as np
import pytest

from logit_loom.core import (
    BackendError,
    CallbackError,
    InvalidInput,
    Mirostat,
    Poisoned,
    Sampling,
    Unsupported,
)
from logit_loom.runtime import Loom
from tests.support.faults import Hooked, fail_once
from tests.support.tiny import END, SIZE

PLAN = Sampling(mirostat=Mirostat(eta=1), logit_bias={END: -math.inf}, seed=3)


def stateful(step):
    step.state["n"] = step.state.get("n", 0) + 1
    step.logits[step.state["n"] :: 7] += 3


def misbehave_once(at, misdeed):
    calls = iter(range(1, 1000))
    return lambda argument: misdeed(argument) if next(calls) == at else None


def interrupt(_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def clean(tiny):
    return tiny.complete([1], max_tokens=8, sampling=PLAN, transforms=[stateful]).tokens


@pytest.mark.parametrize(
    ("role", "misdeed", "error", "kept"),
    [
        ("transforms", lambda _: 1 / 0, CallbackError, 2),
        ("transforms", lambda step: step.logits * np.nan, CallbackError, 2),
        ("transforms", lambda step: np.full(SIZE, -np.inf), InvalidInput, 2),
        ("transforms", interrupt, KeyboardInterrupt, 2),
        ("observers", lambda _: 1 / 0, CallbackError, 3),
        ("observers", interrupt, KeyboardInterrupt, 3),
    ],
)
def test_after_a_callback_fails_the_run_resumes_as_if_it_had_not(
    tiny, clean, role, misdeed, error, kept
):
    options = {"transforms": [stateful], "observers": []}
    options[role].append(misbehave_once(3, misdeed))
    with tiny.session() as session:
        session.replace([1])
        with pytest.raises(error) as caught:
            session.generate(max_tokens=8, sampling=PLAN, **options)
        assert session.tokens == [1, *clean[:kept]]
        if error is not KeyboardInterrupt:
            partial = caught.value.partial
            assert (partial.tokens, partial.finish) == (clean[:kept], "error")
        assert session.resume(max_tokens=8 - kept).tokens == clean[kept:]


def test_an_observers_error_does_not_hide_the_token_from_the_next(tiny):
    seen = []
    with pytest.raises(CallbackError, match="observer 0"):
        tiny.complete([1], observers=[lambda event: 1 / 0, seen.append])
    assert len(seen) == 1


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("error", [BackendError("no memory"), KeyboardInterrupt()])
@pytest.mark.parametrize("truncates", [True, False])
def test_after_a_decode_fails_the_run_resumes_as_if_it_had_not(tiny, clean, when, error, truncates):
    backend = Hooked(tiny.backend)
    backend.truncates = truncates
    with Loom(backend).session() as session:
        session.replace([1])
        setattr(backend, when, fail_once(error, at=4))
        with pytest.raises(type(error)):
            session.generate(max_tokens=8, sampling=PLAN, transforms=[stateful])
        assert session.tokens == [1, *clean[:3]]
        assert session.resume(max_tokens=5).tokens == clean[3:]


def test_a_failed_replace_loses_nothing(tiny):
    backend = Hooked(tiny.backend)
    with Loom(backend).session(batch=4) as session:
        session.replace("hello")
        before = session.logits
        backend.after = fail_once(BackendError("no memory"), at=2)
        with pytest.raises(BackendError):
            session.replace("help is on the way")
        assert bytes(session.tokens) == b"hello"
        np.testing.assert_allclose(session.logits, before, atol=0.02)


def test_an_unknown_failure_poisons_the_session_alone(tiny):
    backend = Hooked(tiny.backend)
    loom = Loom(backend)
    with loom.session() as session:
        session.replace([1])
        backend.after = fail_once(OSError("device lost"), at=2)
        with pytest.raises(Poisoned, match="device lost") as caught:
            session.generate()
        assert len(caught.value.partial.tokens) == 1
        with pytest.raises(Poisoned, match="device lost"):
            session.replace([1])
    assert loom.complete([1], max_tokens=1).tokens


def test_the_native_chain_refuses_to_take_a_draw_back(tiny):
    backend = Hooked(tiny.backend)
    backend.sampler_chain = tiny.backend.sampler_chain
    with Loom(backend).session() as session:
        session.replace([1])
        backend.before = fail_once(BackendError("no memory"))
        with pytest.raises(BackendError):
            session.generate(sampling=PLAN, sampler="native")
        with pytest.raises(Unsupported, match="cannot be rewound"):
            session.resume()
