import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logit_loom.core import Dry, InvalidInput, Mirostat, Sampling, Xtc
from logit_loom.transforms import sample
from logit_loom.transforms.ranking import log_normaliser
from logit_loom.transforms.samplers import _invert

LOGITS = np.log([0.15, 0.5, 0.05, 0.3])


@pytest.mark.parametrize(
    ("plan", "weights"),
    [
        (Sampling(), {0: 15, 1: 50, 2: 5, 3: 30}),
        (Sampling(temperature=0), {1: 1}),
        (Sampling(temperature=0.5), {0: 225, 1: 2500, 2: 25, 3: 900}),
        (Sampling(temperature=1e-300), {1: 1}),
        (Sampling(top_k=2), {1: 50, 3: 30}),
        (Sampling(top_p=0.81), {0: 15, 1: 50, 3: 30}),
        (Sampling(top_p=0), {1: 1}),
        (Sampling(top_k=3, top_p=0.81), {1: 50, 3: 30}),
        (Sampling(min_p=0.5), {1: 50, 3: 30}),
        (Sampling(typical_p=0.2), {3: 1}),  # The entropy is 1.14, and -ln 0.3 is 1.20.
        (Sampling(top_n_sigma=1), {1: 50, 3: 30}),  # The deviation is 0.86.
        (Sampling(xtc=Xtc(1, 0.1)), {0: 15, 2: 5}),
        (Sampling(xtc=Xtc(1, 0.1), temperature=0), {0: 1}),
        (Sampling(xtc=Xtc(0, 0.1)), {0: 15, 1: 50, 2: 5, 3: 30}),
        (Sampling(mirostat=Mirostat(2, tau=1)), {1: 50, 3: 30}),
        (Sampling(logit_bias={1: -math.inf, 2: math.log(2)}), {0: 15, 2: 10, 3: 30}),
        (Sampling(repetition_penalty=2), {0: 15, 1: 25, 2: 5, 3: 9}),
        (Sampling(repetition_penalty=2, penalty_window=1), {0: 15, 1: 25, 2: 5, 3: 30}),
        (Sampling(frequency_penalty=math.log(2)), {0: 15, 1: 12.5, 2: 5, 3: 15}),
        (Sampling(presence_penalty=math.log(2)), {0: 15, 1: 25, 2: 5, 3: 15}),
        (
            Sampling(dry=Dry(math.log(3), allowed_length=1, breakers=())),
            {0: 15, 1: 50, 2: 5, 3: 10},
        ),
    ],
)
def test_four_tokens_worked_by_hand(plan, weights):
    draw = sample(LOGITS, plan, history=[1, 3, 1])
    assert draw.candidates.tolist() == list(weights)
    expected = np.array(list(weights.values())) / sum(weights.values())
    assert draw.probabilities == pytest.approx(expected, rel=1e-5)
    assert draw.token in weights


def test_ties_go_to_the_lower_id():
    assert sample([1, 5, 5, 5], Sampling(temperature=0)).token == 1
    assert sample([1, 5, 5, 5], Sampling(top_k=2)).candidates.tolist() == [1, 2]


@pytest.mark.parametrize("size", [4, 3000])
def test_draws_follow_the_distribution(size):
    logits, places = np.full(size, -np.inf), np.linspace(0, size - 1, 4).astype(int)
    logits[places] = LOGITS
    counts = Counter(sample(logits, Sampling(seed=seed)).token for seed in range(3000))
    assert set(counts) == set(places)
    expected = 3000 * np.exp(LOGITS)
    chi_square = sum((counts[p] - e) ** 2 / e for p, e in zip(places, expected, strict=True))
    assert chi_square < 16.3  # The 0.999 quantile at three degrees of freedom.


@given(st.integers(0, 99), st.floats(0, 1, exclude_max=True))
def test_the_blockwise_inverse_is_the_plain_one(seed, uniform):
    rng = np.random.default_rng(seed)
    shares = (rng.random(3000) * (rng.random(3000) < 0.1)).astype(np.float32)
    total = shares.cumsum(dtype=np.float64) / shares.sum(dtype=np.float64)
    index = _invert(shares, uniform)
    assert shares[index] > 0
    assert (total[index - 1] if index else 0) - 1e-6 <= uniform <= total[index] + 1e-6


def test_xtc_fires_at_its_probability():
    plans = (Sampling(xtc=Xtc(0.25), seed=seed) for seed in range(800))
    assert 160 < sum(sample(LOGITS, plan).candidates.size == 2 for plan in plans) < 240


def test_every_token_masked():
    with pytest.raises(InvalidInput, match="every token is masked"):
        sample([-math.inf, 0], Sampling(logit_bias={1: -math.inf}))


EXTREME = [3e38, -3e38, 0.0, 1.0, 1e-40, 200.0, -math.inf]


@given(
    st.lists(st.sampled_from(EXTREME), min_size=2, max_size=6).filter(lambda x: max(x) > -math.inf),
    st.builds(
        Sampling,
        temperature=st.sampled_from([1e-300, 1.0, 1e6]),
        repetition_penalty=st.sampled_from([1e-3, 1, 1e3]),
        logit_bias=st.sampled_from([{}, {0: 1e30}]),
        dry=st.sampled_from([None, Dry(1e3, 1e3, 1, breakers=())]),
        top_n_sigma=st.sampled_from([0, 1e-9, 1e3]),
        typical_p=st.sampled_from([0, 0.5, 1]),
        top_p=st.sampled_from([0, 0.999999, 1]),
        min_p=st.sampled_from([0, 1e-300, 1]),
        xtc=st.sampled_from([None, Xtc(1, 0), Xtc(1, 0.5)]),
        mirostat=st.sampled_from([None, Mirostat(1), Mirostat(1, 0), Mirostat(2, 50)]),
        seed=st.integers(0, 9),
    ),
)
def test_extremes_never_give_nan_or_a_masked_token(logits, plan):
    draw = sample(logits, plan, history=[0, 1] * 30)
    assert logits[draw.token] > -math.inf
    assert draw.probabilities.sum() == pytest.approx(1)


@pytest.mark.parametrize("shift", [-1000, -29, 0, 59, 1000])
def test_the_normaliser_at_any_height(shift):
    logits = (np.random.default_rng(0).normal(0, 4, 5000) - 15).astype(np.float32)
    logits += shift - logits.max()
    expected = np.logaddexp.reduce(logits.astype(np.float64))
    assert log_normaliser(logits) == pytest.approx(expected, abs=1e-6)
