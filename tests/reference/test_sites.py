"""Captures and edits through the runtime: llama.cpp's against the reference's."""

import numpy as np
import pytest

from logit_loom.core import Add, Apply, CallbackError, Scale, Site, Unsupported
from logit_loom.reference import Reference
from logit_loom.runtime import Each, Loom
from logit_loom.testing import FULL_KINDS
from tests.reference.decoding import TOKENS, error, in_float32, tolerance


@pytest.mark.parametrize("kind", FULL_KINDS)
def test_every_site_reads_and_edits_alike(kind, path_of):
    engine = Loom.load(path_of(kind), device="cpu", threads=1)
    reference, topology = Loom(Reference.load(path_of(kind))), engine.info.topology
    only_ours = {site.kind for site in reference.info.topology.sites if site not in topology.sites}
    assert only_ours <= {"embedding", "attention_output", "ffn_output"}
    assert not only_ours or topology.architecture == "qwen4exp"

    def run(loom):
        with loom, in_float32(), loom.session(context=64, branches=1, attention=True) as session:
            with session.capture(topology.sites) as seen:
                session.replace(TOKENS[:36])
                session.generate(max_tokens=2)
            edited = {}
            for site in [None, *topology.sites]:
                with session.steer(Scale(site or topology.sites[0], -0.5 if site else 1)):
                    session.replace(TOKENS[:6])
                    edited[site] = session.logits
            return seen, edited

    (theirs, their_edits), (ours, our_edits) = run(engine), run(reference)
    for site in topology.sites:
        assert ours[site].shape == theirs[site].shape, site
        assert error(ours[site], theirs[site]) < 4 * tolerance(kind), site
        assert error(our_edits[site], their_edits[site]) < 4 * tolerance(kind), site
        assert error(our_edits[site], our_edits[None]) > 8 * tolerance(kind), site


@pytest.fixture
def session(tiny_path):
    with Loom(Reference.load(tiny_path)) as loom, loom.session(context=64, branches=8) as session:
        session.replace(TOKENS)
        yield session


def test_an_edit_leaves_every_bit_of_other_branches(session):
    site, forks = Site("residual", 0), [session.fork() for _ in range(6)]
    steering = [None, Add(site, np.ones(64), scale=0), Add(site, np.ones(64))]
    session.generate_many(forks[:3], max_tokens=3)
    session.generate_many(forks[3:], max_tokens=3, steering=Each(steering))
    assert np.array_equal(forks[3].logits, forks[0].logits)
    assert np.array_equal(forks[4].logits, forks[0].logits)
    assert error(forks[5].logits, forks[0].logits) > 0.1


def test_a_failed_edit_leaves_the_branch_as_it_was(session):
    before = session.logits
    with pytest.raises(CallbackError):
        session.generate(max_tokens=2, steering=Apply("ffn_output:1", lambda rows: 1 / 0))
    assert np.array_equal(session.logits, before)


def test_an_absent_site_is_unsupported(session):
    with pytest.raises(Unsupported, match="no site router_logits:0"):
        session.capture("router_logits:0")
