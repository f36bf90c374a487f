"""The logits after every position of a prompt."""

from contextlib import closing

import numpy as np
import pytest

from logit_loom.core import Add, Busy, CancellationToken, Cancelled, InvalidInput, Site, Text
from logit_loom.reference import Reference
from logit_loom.runtime import Loom
from tests.support.passes import direction, logits_after

TOKENS = list(range(40, 51))


@pytest.fixture
def session(tiny):
    with tiny.session(context=16, batch=4) as session:
        yield session


def test_a_scan_is_each_prefix_alone_whatever_was_cached(session, tiny_path):
    site, truth = Site("residual", 0), Loom(Reference.load(tiny_path))
    edit = Add(site, direction(0), 0.3)
    expected = [logits_after(truth, TOKENS[:n], edit) for n in range(1, 12)]
    with session.steer(edit):
        first = list(session.scan(TOKENS))
        with session.capture(site, positions=-1) as seen:
            again = list(session.scan(TOKENS, start=-3))
        assert np.array_equal(session.logits, again[-1])
    np.testing.assert_allclose(first, expected, atol=0.05)
    np.testing.assert_allclose(again, expected[-3:], atol=0.05)
    assert (session.tokens, seen.positions) == (TOKENS, [10])


def test_a_scan_that_ends_early_keeps_what_was_decoded(session):
    with closing(session.scan(TOKENS)) as lines:
        next(lines)
        with pytest.raises(Busy):
            session.replace(TOKENS)
    assert session.tokens == TOKENS[:4]
    cancel = CancellationToken()
    with pytest.raises(Cancelled, match="after 8 of 11"):
        [cancel.cancel() for _ in session.scan(TOKENS, start=5, cancel=cancel)]
    assert session.tokens == TOKENS[:8]


@pytest.mark.parametrize(
    ("prompt", "start", "message"), [("", 0, "empty"), ("x" * 17, 0, "17"), ([1, 2], 2, "-2 to 1")]
)
def test_a_refused_scan_changes_nothing(session, prompt, start, message):
    session.replace(TOKENS)
    with pytest.raises(InvalidInput, match=message):
        list(session.scan(prompt, start=start))
    assert session.tokens == TOKENS


def test_prompt_tokens(tiny_spm):
    plain = tiny_spm.tokenize("hi")
    assert tiny_spm.prompt_tokens("hi") == [tiny_spm.info.bos_token, *plain]
    assert tiny_spm.prompt_tokens(Text("hi", bos=False)) == tiny_spm.prompt_tokens(plain) == plain
