"""Our sampler against llama.cpp's own chain."""

import math
import pickle

import numpy as np
import pytest

from logit_loom.core import Dry, InvalidInput, Mirostat, Sampling, Unsupported, Xtc
from logit_loom.transforms import mirostat, sample

PLANS = [
    Sampling(),
    Sampling(temperature=0, repetition_penalty=3),
    Sampling(temperature=0.6, top_k=40, top_p=0.95),
    Sampling(top_p=0.9),
    Sampling(min_p=0.02, temperature=1.7),
    Sampling(typical_p=0.7, top_k=300),
    Sampling(top_n_sigma=1.5),
    Sampling(xtc=Xtc(1, 0.02), top_k=20),
    Sampling(
        repetition_penalty=1.3, frequency_penalty=0.2, presence_penalty=-0.4, penalty_window=9
    ),
    Sampling(dry=Dry()),
    Sampling(dry=Dry(0.3, 1.2, 1, window=12, breakers=[" on the"])),
    Sampling(mirostat=Mirostat(1, tau=3)),
    Sampling(mirostat=Mirostat(2, tau=4), temperature=1.2),
    Sampling(logit_bias={260: -math.inf, 28: 4.0}, top_k=8),
    Sampling(
        logit_bias={28: 1.0},
        repetition_penalty=1.1,
        dry=Dry(),
        top_n_sigma=4,
        top_k=100,
        typical_p=0.95,
        top_p=0.97,
        min_p=0.001,
        xtc=Xtc(1, 0.15),
        temperature=0.8,
    ),
]
PROMPTS = [
    "She opened the door and",
    "The cat sat on the mat. The cat sat on the mat. The cat sat",
    "red: one two three\nblue: one two three\ngreen: one two",
]


@pytest.fixture(scope="module")
def situations(smollm):
    with smollm.session(context=64) as session:
        return [(session.replace(p), session.tokens, session.logits)[1:] for p in PROMPTS]


def distribution(draw, size):
    spread = np.zeros(size)
    spread[draw.candidates] = draw.probabilities
    return spread


def agree(loom, plan, history, logits):
    ours = sample(logits, plan, history=history, piece=loom.backend.vocabulary.piece)
    theirs = loom.backend.sampler_chain(plan, history).draw(logits)
    ours, theirs = distribution(ours, logits.size), distribution(theirs, logits.size)
    assert np.array_equal(ours > 1e-30, theirs > 1e-30)
    np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=1e-29)


@pytest.mark.parametrize("plan", PLANS, ids=range(len(PLANS)))
def test_the_same_candidates_and_probabilities_on_real_logits(smollm, situations, plan):
    for history, logits in situations:
        agree(smollm, plan, history, logits)


def test_dry_on_random_repetitive_histories(tiny):
    rng = np.random.default_rng(0)
    for _ in range(300):
        history = rng.choice(list(b"xyz\n"), rng.integers(0, 60), p=[0.6, 0.27, 0.1, 0.03]).tolist()
        breakers = [(), ("\n",), ("zy", "\n")][rng.integers(3)]
        dry = Dry(0.2, 1.1, rng.integers(1, 4), rng.integers(1, 70), breakers)
        logits = rng.normal(size=tiny.info.vocabulary_size).astype(np.float32)
        agree(tiny, Sampling(dry=dry), history, logits)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostats_bound_moves_as_the_engines_does(smollm, situations, version):
    plan, logits = Mirostat(version, tau=3, eta=0.3), situations[0][1]
    chain = smollm.backend.sampler_chain(Sampling(mirostat=plan, seed=1), [])
    probabilities = distribution(sample(logits, Sampling()), logits.size).astype(np.float32)
    mu, sizes = mirostat.initial(plan), set()
    for _ in range(15):
        draw = chain.draw(logits)
        kept = mirostat.truncate(probabilities, plan, mu, logits.size)
        assert set(kept) == set(draw.candidates)
        mu = mirostat.update(plan, mu, probabilities[draw.token] / probabilities[kept].sum())
        sizes.add(kept.size)
    assert len(sizes) > 2


def test_the_chain_refuses_to_be_saved(tiny):
    with pytest.raises(Unsupported, match="cannot be saved"):
        pickle.dumps(tiny.backend.sampler_chain(Sampling(), []))


@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_the_chain_never_sees_logits_it_would_choke_on(tiny, value):
    with pytest.raises(InvalidInput):
        tiny.backend.sampler_chain(Sampling(), []).draw(np.full(263, value, np.float32))
