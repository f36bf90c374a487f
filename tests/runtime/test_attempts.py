"""Attempts: whatever becomes of one that is not accepted, the branch is as it was."""

import numpy as np
import pytest

from logit_loom.core import CallbackError, CancellationToken, InvalidInput, Receipt, Regex, Sampling
from logit_loom.runtime import Attempts
from logit_loom.transforms import Stage

DIGITS, PLAN = Regex("[0-9]{6}"), Sampling(seed=1, temperature=5)


@pytest.fixture
def session(zoo):
    with zoo("qwen35").session(context=64, exact=True) as session:
        session.replace("Once")
        session.generate(max_tokens=3, sampling=Sampling(seed=2))
        yield session


def test_only_the_accepted_attempt_stays_and_the_receipt_lists_all(zoo, session):
    verdicts, before = iter([False, "too small", True]), session.tokens
    attempts = Attempts(session, DIGITS, Stage(lambda out: next(verdicts), id="v/1"), limit=5)
    ran = [
        attempts.run(sampling=PLAN, max_tokens=2),
        *(attempts.run(sampling=PLAN) for _ in range(3)),
    ]
    assert list(map(bool, ran)) == [False, False, False, True]
    assert len({attempt.generation.text for attempt in ran}) == 4
    assert session.tokens == before + ran[-1].generation.tokens
    receipt = Receipt.from_json(ran[-1].generation.receipt.to_json())
    assert receipt == attempts.receipt
    assert (receipt.constraint, receipt.projection.validator) == (DIGITS, "v/1")
    assert [(a.outcome, a.reason) for a in receipt.projection.attempts] == [
        ("rejected", "the output is incomplete (length)"),
        ("rejected", None),
        ("rejected", "too small"),
        ("accepted", None),
    ]
    assert zoo("qwen35").replay(receipt)
    with pytest.raises(InvalidInput, match="no attempt remains"):
        attempts.run()


@pytest.mark.parametrize("fate", ["rejected", "cancelled", "failed", "interrupted", "odd"])
def test_the_branch_is_restored_exactly(session, fate):
    def validator(out):
        if fate in ("failed", "interrupted"):
            raise RuntimeError if fate == "failed" else KeyboardInterrupt
        return None if fate == "odd" else False

    before, logits, cancel = session.checkpoint().digest, session.logits, CancellationToken()
    attempts = Attempts(session, DIGITS, Stage(validator, id="v/1"), limit=1)
    options = {"cancel": cancel, "observers": [lambda _: cancel.cancel()] * (fate == "cancelled")}
    if fate in ("rejected", "cancelled"):
        assert attempts.run(**options).outcome == fate
    else:
        with pytest.raises(KeyboardInterrupt if fate == "interrupted" else CallbackError):
            attempts.run(**options)
    assert (attempts.remaining, len(attempts.receipt.projection.attempts)) == (0, 1)
    assert np.array_equal(session.logits, logits)
    assert session.checkpoint().digest == before
    assert session.resume(max_tokens=1).receipt.sampling.seed == 2


def test_feedback_sees_bytes_and_may_bias_or_reject(zoo, session):
    seen = []

    def feedback(data):
        seen.append(data)
        return "enough" if len(seen) == 3 else {b"7" if len(data) % 2 else "3": 999}

    attempts = Attempts(
        session, DIGITS, Stage(lambda _: True, id="v/1"), feedback=Stage(feedback, id="f/1")
    )
    first, second = attempts.run(), attempts.run()
    assert (first.outcome, first.reason, seen[:4]) == (
        "rejected",
        "enough",
        [b"", b"3", b"37", b""],
    )
    assert (second.generation.text, attempts.receipt.projection.feedback) == ("373737", "f/1")
    assert zoo("qwen35").replay(attempts.receipt, transforms=attempts.transforms)


def test_refusals(session):
    with pytest.raises(InvalidInput, match="validator needs an identity"):
        Attempts(session, DIGITS, bool)
    attempts = Attempts(session, DIGITS, Stage(bool, id="v/1"))
    with pytest.raises(InvalidInput, match="unknown option"):
        attempts.run(max_token=3)
    assert attempts.remaining == 3
    session.append("x")
    with pytest.raises(InvalidInput, match="has changed"):
        attempts.run()
