import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logit_loom.core import CallbackError, InvalidInput
from logit_loom.transforms import (
    AllowOnly,
    Ban,
    Pipeline,
    RankBias,
    Stage,
    TokenBias,
    from_llama_cpp,
    from_transformers,
)
from logit_loom.transforms.ranking import best

OFF = -math.inf


def count(step):
    step.state["calls"] = step.state.get("calls", 0) + 1
    step.logits[0] = step.state["calls"]


def test_stages_run_in_order_on_a_copy():
    logits = np.array([1, 2], np.float32)
    double = lambda step: step.logits * 2  # noqa: E731
    assert Pipeline([TokenBias({0: 1}), double]).apply(logits).tolist() == [4, 4]
    assert Pipeline([double, TokenBias({0: 1})]).apply(logits).tolist() == [3, 4]
    assert logits.tolist() == [1, 2]


def test_a_stage_may_rebind_its_logits():
    def rebind(step):
        step.logits = step.logits.astype(np.float64)[::-1]

    result = Pipeline([rebind]).apply([1, 2])
    assert (result.tolist(), result.dtype) == ([2, 1], np.float32)


@pytest.mark.parametrize(
    ("stage", "full", "candidates"),
    [
        (TokenBias({3: 1.5, 0: OFF}), [OFF, 7, 7, 2.5], [6.5, 7, 7, 1]),
        (RankBias({0: -9, 1: 1}), [5, -2, 8, 1], [5, 8, -2, 1]),
        (Ban([2, 0]), [OFF, 7, OFF, 1], [5, 7, OFF, 1]),
        (AllowOnly([3, 1]), [OFF, 7, OFF, 1], [5, OFF, OFF, OFF]),
    ],
)
def test_the_shipped_stages_worked_by_hand(stage, full, candidates):
    assert Pipeline([stage]).apply([5, 7, 7, 1]).tolist() == full
    assert Pipeline([stage]).apply([5, 7, 7, 1], token_ids=[3, 90, 2, 40]).tolist() == candidates


def test_top_k_shows_the_best_with_ties_by_id_and_leaves_the_rest():
    seen = []

    def look(step):
        seen.append(step.token_ids.tolist())
        return step.logits + 10

    pipeline = Pipeline([Stage(look, top_k=2)])
    assert pipeline.apply([3, 5, 3, 3]).tolist() == [13, 15, 3, 3]
    assert pipeline.apply([3, 5, 3, 3], token_ids=[9, 8, 7, 6]).tolist() == [3, 15, 3, 13]
    assert seen == [[1, 0], [8, 6]]


@given(st.integers(0, 2**32), st.integers(1, 5000), st.integers(1, 300), st.integers(1, 10_000))
def test_best_equals_a_stable_sort(seed, size, k, levels):
    logits = np.random.default_rng(seed).integers(0, levels, size).astype(np.float32)
    logits[logits == 0] = OFF
    assert best(logits, k).tolist() == sorted(range(size), key=lambda i: (-logits[i], i))[:k]


@pytest.mark.parametrize("live", [0, 3, 39, 40, 41, 200, 20_001])
@pytest.mark.parametrize("k", [1, 40, 64, 65])
def test_best_of_a_whole_vocabulary_that_is_mostly_masked(live, k):
    random, logits = np.random.default_rng(live), np.full(20_001, OFF, np.float32)
    for places in (np.arange(live), random.permutation(logits.size)[:live]):
        (line := logits.copy())[places] = random.integers(0, 50, live)
        assert best(line, k).tolist() == np.lexsort((np.arange(line.size), -line))[:k].tolist()


def test_each_stage_has_its_own_state():
    pipeline = Pipeline([count, count])
    assert [pipeline.apply([0])[0] for _ in range(3)] == [1, 2, 3]


def keep_an_object(step):
    step.state["x"] = object()


def keep_a_cycle(step):
    step.state["x"] = step.state


@pytest.mark.parametrize(
    ("misdeed", "message"),
    [
        (lambda step: 1 / 0, "ZeroDivisionError"),
        (lambda step: step.logits.put(1, math.nan), "token 1 has the logit NaN"),
        (lambda step: np.array([0, math.inf]), r"token 1 has the logit \+inf"),
        (lambda step: np.array([0, 1e300]), r"\+inf"),
        (lambda step: np.zeros(3), "shape"),
        (lambda step: "text", "real numbers"),
        (lambda step: step.history.put(0, 1), "read-only"),
        (lambda step: step.token_ids.put(0, 1), "read-only"),
        (keep_an_object, "holds a object"),
        (keep_a_cycle, "circular"),
    ],
)
def test_a_failing_stage_is_named_and_commits_nothing(misdeed, message):
    armed = True
    pipeline = Pipeline([count, Stage(lambda step: misdeed(step) if armed else None, name="bad")])
    with pytest.raises(CallbackError, match=rf"transform 1 \(bad\).*{message}"):
        pipeline.apply([0, 0], history=[1])
    assert [record.calls for record in pipeline.records] == [0, 0]
    armed = False
    assert pipeline.apply([0, 0])[0] == 1


def test_nested_state_is_rolled_back():
    def grow(step):
        step.state.setdefault("list", []).append(1)
        step.state.setdefault("array", np.zeros(1))[0] += 1
        return [len(step.state["list"]), step.state["array"][0]] if step.index else 1 / 0

    pipeline = Pipeline([grow])
    pipeline.apply([0, 0], history=[1])
    with pytest.raises(CallbackError) as caught:
        pipeline.apply([0, 0])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert pipeline.apply([0, 0], history=[1]).tolist() == [2, 2]


def test_calls_are_bounded():
    pipeline = Pipeline([Stage(count, max_calls=2)])
    pipeline.apply([0]), pipeline.apply([0])
    with pytest.raises(CallbackError, match="count.*all its 2 calls"):
        pipeline.apply([0])


def test_records_give_an_identity_or_say_there_is_none():
    records = Pipeline([Ban([2, 1, 1]), count, Stage(count, id="count/1")]).records
    assert [(r.name, r.id) for r in records] == [
        ("Ban", Ban([1, 2]).digest),
        ("count", None),
        ("count", "count/1"),
    ]
    assert Ban([1]).digest != AllowOnly([1]).digest
    assert TokenBias({1: 1}).digest != RankBias({1: 1}).digest


def test_rng_depends_on_seed_position_and_stage_only():
    def draws(seed, history):
        seen = []
        note = lambda step: seen.append(step.rng.random())  # noqa: E731
        Pipeline([note, note], seed=seed).apply([0], history=history)
        return seen

    assert draws(1, [5]) == draws(1, [5])
    assert len({*draws(1, [5]), *draws(2, [5]), *draws(1, [5, 5])}) == 6


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Pipeline([]).apply([]),
        lambda: Pipeline([]).apply([[1.0]]),
        lambda: Pipeline([]).apply([math.nan]),
        lambda: Pipeline([]).apply([1, 2], token_ids=[4, 4]),
        lambda: Pipeline([]).apply([1, 2], token_ids=[4]),
        lambda: Pipeline(count),
        lambda: Pipeline([3]),
        lambda: AllowOnly([]),
        lambda: TokenBias({1: math.nan}),
    ],
)
def test_bad_input(misuse):
    with pytest.raises(InvalidInput):
        misuse()


@pytest.mark.parametrize("stage", [TokenBias({2: 1}), RankBias({2: 1}), Ban([2]), AllowOnly([2])])
def test_a_token_or_rank_past_the_vocabulary_is_an_error(stage):
    with pytest.raises(CallbackError, match="2"):
        Pipeline([stage]).apply([0, 0])


def test_a_hugging_face_processor():
    import transformers

    processors = transformers.LogitsProcessorList(
        [transformers.RepetitionPenaltyLogitsProcessor(2.0), transformers.TopKLogitsWarper(3)]
    )
    pipeline = Pipeline([from_transformers(processors)])
    assert pipeline.apply([4, -1, 3, -3], history=[0, 1]).tolist() == [2, -2, 3, OFF]
    assert pipeline.records[0].name == "LogitsProcessorList"


def test_a_llama_cpp_python_processor():
    import llama_cpp

    def ban_last(input_ids, scores):
        scores[input_ids[-1]] = OFF
        return scores

    stage = from_llama_cpp(llama_cpp.LogitsProcessorList([ban_last]))
    assert Pipeline([stage]).apply([1, 2], history=[1]).tolist() == [1, OFF]


def test_the_pure_packages_load_no_engine():
    code = (
        "import sys, logit_loom.runtime, logit_loom.models, logit_loom.cli;"
        "print(sorted({'llama_cpp', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
