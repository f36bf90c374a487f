import json
import math

import numpy as np
import pytest

from logit_loom.core import (
    CallbackError,
    Dry,
    InvalidInput,
    Mirostat,
    Receipt,
    Sampling,
    Unsupported,
    Xtc,
    file_digest,
)
from logit_loom.runtime import Loom
from logit_loom.transforms import Ban, Pipeline, Stage, TokenBias, measures
from tests.support.faults import Hooked
from tests.support.scripted import drift, log_softmax, say
from tests.support.tiny import AB, END, LONG, LONG_PIECE, NULS, SIZE

NO_END = {END: -math.inf}


def test_a_trained_model_with_a_transform_an_observer_and_a_receipt(smollm, smollm_path, tmp_path):
    plain = smollm.complete("The capital of France is", max_tokens=4)
    assert plain.text.startswith(" Paris")
    events, ban = [], Ban(plain.tokens[:1])
    out = smollm.complete(
        "The capital of France is", max_tokens=4, transforms=[ban], observers=[events.append]
    )
    assert not out.text.startswith(" Paris")
    assert [(e.token, e.position) for e in events] == list(
        zip(out.tokens, range(5, 9), strict=True)
    )
    assert b"".join(event.piece for event in events) == out.bytes

    out.receipt.save(tmp_path / "receipt.json")
    receipt = Receipt.load(tmp_path / "receipt.json")
    assert receipt == out.receipt
    assert (receipt.identity.model, receipt.placement.devices) == (
        file_digest(smollm_path),
        ("cpu",),
    )
    assert [(r.id, r.calls) for r in receipt.transforms + receipt.observers] == [
        (ban.digest, 4),
        (None, 4),
    ]
    assert smollm_path.name not in receipt.to_json()


def test_the_same_request_has_the_same_receipt_whatever_came_between(tiny):
    first = tiny.complete("hello", max_tokens=9)
    tiny.complete("hello there", max_tokens=9)
    assert tiny.complete("hello", max_tokens=9).receipt.digest == first.receipt.digest


@pytest.mark.parametrize("sampler", ["loom", "native"])
def test_a_missing_seed_is_drawn_and_recorded(tiny, sampler):
    def run(sampling):
        return tiny.complete("a", max_tokens=20, sampling=sampling, sampler=sampler)

    one, two = run(Sampling(logit_bias=NO_END)), run(Sampling(logit_bias=NO_END))
    assert one.tokens != two.tokens
    assert run(one.receipt.sampling).receipt.digest == one.receipt.digest
    assert one.receipt.sampler == sampler


def test_a_seed_that_only_a_transform_used_is_recorded(tiny):
    def noise(step):
        step.logits += step.rng.normal(0, 9, SIZE)

    out = tiny.complete("a", max_tokens=9, transforms=[noise])
    again = tiny.complete("a", max_tokens=9, transforms=[noise], sampling=out.receipt.sampling)
    assert again.tokens == out.tokens
    assert tiny.complete("a", max_tokens=9).receipt.sampling.seed is None


def test_what_a_transform_sees(tiny):
    seen = []

    def look(step):
        seen.append((step.history, step.prompt_length, step.index, step.logits.dtype))

    out = tiny.complete([1, 2], max_tokens=3, transforms=Pipeline([look]))
    assert [(h.tolist(), *rest) for h, *rest in seen] == [
        ([1, 2, *out.tokens[:n]], 2, n, np.float32) for n in range(3)
    ]


def test_an_end_token_is_reported_apart_and_never_decoded(tiny):
    events = []
    with tiny.session() as session:
        session.replace([1])
        out = session.generate(transforms=[say([65, END])], observers=[events.append], logprobs=0)
        assert (out.tokens, out.end_token, out.finish, out.text) == ([65], END, "end", "A")
        assert (session.tokens, len(events), len(out.logprobs)) == ([1, 65], 1, 1)
        after = session.resume(max_tokens=5)
        assert (after.tokens, after.finish) == ([], "end")


def test_max_tokens_0_generates_nothing(tiny):
    out = tiny.complete("a", max_tokens=0, transforms=[lambda step: 1 / 0])
    assert (out.tokens, out.text, out.finish) == ([], "", "length")


def test_a_full_context_has_its_own_finish(tiny):
    with tiny.session(context=5) as session:
        session.replace([1, 2])
        out = session.generate(max_tokens=9)
        assert (len(out.tokens), out.finish) == (3, "context")
        assert session.generate().tokens == []
    assert tiny.complete([1] * 2046, max_tokens=10**12).finish == "context"


@pytest.mark.parametrize(
    ("tokens", "stop", "text", "data", "matched"),
    [
        (b"one\n\ntwo", "\n\n", "one", b"one\n\n", b"\n\n"),
        ([120, AB, 121], ["zz", "a"], "x", b"xab", b"a"),
        ([120, AB, 121], "by", "xa", b"xaby", b"by"),
        ("aé!".encode(), b"\xa9", "a\ufffd", "aé".encode(), b"\xa9"),
        ([NULS, LONG, 33], "!", "\0\0" + "x" * 700, b"\0\0" + LONG_PIECE + b"!", b"!"),
    ],
    ids=range(5),
)
def test_stop_sequences_match_on_bytes(tiny, tokens, stop, text, data, matched):
    stream = tiny.stream("a", transforms=[say(tokens)], stop=stop)
    assert "".join(event.text for event in stream) == text
    out = stream.result
    assert (out.text, out.bytes, out.stop, out.finish) == (text, data, matched, "stop")


def test_a_stream_holds_back_half_characters_and_possible_stops(tiny):
    stream = tiny.stream("a", max_tokens=4, transforms=[say("éST".encode())], stop="STOP")
    events = [(event.token, event.text) for event in stream]
    assert events == [(0xC3, ""), (0xA9, "é"), (83, ""), (84, ""), (None, "ST")]
    assert stream.result.text == "éST"


def test_all_observers_are_polled_in_order_and_any_can_stop(tiny):
    calls = []

    def observer(name, answer):
        return lambda event: calls.append(name) or (event.position == 2 and answer)

    observers = [observer("a", 7), observer("b", np.True_), observer("c", False)]
    out = tiny.complete([1], max_tokens=9, observers=observers)
    assert ("".join(calls), len(out.tokens), out.finish) == ("abcabc", 2, "cancelled")
    assert [record.stopped for record in out.receipt.observers] == [False, True, False]


def test_logprobs_come_from_the_raw_logits(tiny):
    raw = []
    out = tiny.complete(
        "a",
        max_tokens=5,
        transforms=[lambda step: raw.append(log_softmax(step.logits)), TokenBias({7: 50})],
        sampling=Sampling(temperature=0.5, presence_penalty=1, seed=1),
        logprobs=3,
    )
    for entry, expected in zip(out.logprobs, raw, strict=True):
        assert (entry.token, entry.logprob) == (7, pytest.approx(expected[7], abs=1e-5))
        best = np.argsort(-expected)[:3]
        assert entry.top == [(t, pytest.approx(expected[t], abs=1e-5)) for t in best]


def test_score_agrees_with_generation_across_chunks(tiny):
    sampling = Sampling(seed=1, logit_bias=NO_END)
    out = tiny.complete([1], max_tokens=300, sampling=sampling, logprobs=0)
    expected = [entry.logprob for entry in out.logprobs]
    assert tiny.score([1, *out.tokens]) == pytest.approx(expected, abs=0.05)
    assert tiny.score([1]).size == 0


def test_metrics_of_both_distributions(tiny):
    raw = []
    out = tiny.complete(
        "a",
        max_tokens=6,
        sampling=Sampling(top_k=5, temperature=2, seed=3),
        transforms=[lambda step: raw.append(step.logits.copy())],
        metrics=True,
    )
    sampled = [np.where(line >= np.sort(line)[-5], line / 2, -1e4) for line in raw]
    for name, lines in (("model", raw), ("sampled", sampled)):
        surprisals = []
        for metrics, line, token in zip(
            out.metrics, map(log_softmax, lines), out.tokens, strict=True
        ):
            surprisals.append(-line[token])
            expected = -(np.exp(line) * line).sum(), surprisals[-1], np.exp(np.mean(surprisals))
            assert getattr(metrics, name) == pytest.approx(expected, rel=1e-4)
    assert json.loads(json.dumps(out.to_dict()))["metrics"][0]["model"]["entropy"] > 0


def test_only_what_is_asked_for_is_computed(tiny, monkeypatch):
    monkeypatch.delattr(measures, "log_normaliser")
    out = tiny.complete("a", max_tokens=2)
    assert (out.logprobs, out.metrics) == (None, None)
    assert tiny.complete("a", max_tokens=1, metrics="sampled").metrics == [(None, (0, 0, 1))]


def test_a_callers_sampler_runs_after_the_masks_and_keeps_state(tiny):
    def next_allowed(step):
        allowed = step.token_ids[step.logits > -np.inf]
        step.state["last"] = allowed[allowed > step.state.get("last", 0)][0]
        return step.state["last"]

    out = tiny.complete(
        "a", max_tokens=3, transforms=[Ban([2])], sampler=Stage(next_allowed, id="n")
    )
    assert out.tokens == [1, 3, 4]
    assert (out.receipt.sampler.id, out.receipt.sampler.calls) == ("n", 3)


@pytest.mark.parametrize("token", [SIZE, -1, 1.0, None, 2])
def test_a_callers_sampler_must_give_an_allowed_token(tiny, token):
    with pytest.raises(CallbackError, match="sampler"):
        tiny.complete("a", transforms=[Ban([2])], sampler=lambda step: token)


def test_the_native_chain_keeps_its_own_history(tiny):
    plan = Sampling(temperature=0, repetition_penalty=2, dry=Dry(3, allowed_length=1))
    ours = tiny.complete("hello", max_tokens=60, sampling=plan).tokens
    assert tiny.complete("hello", max_tokens=60, sampling=plan, sampler="native").tokens == ours
    assert tiny.complete("hello", max_tokens=60).tokens != ours
    with pytest.raises(Unsupported, match="native"):
        Loom(Hooked(tiny.backend)).complete("a", sampler="native")


@pytest.mark.parametrize("sampler", ["loom", "native"])
def test_resuming_after_any_token_equals_an_unbroken_run(tiny, sampler):
    plan = Sampling(
        logit_bias=NO_END,
        presence_penalty=1,
        dry=Dry(),
        xtc=Xtc(),
        mirostat=Mirostat(eta=1),
        seed=5,
    )
    options = {"sampling": plan, "sampler": sampler, "transforms": [drift], "metrics": True}
    whole = tiny.complete("a", max_tokens=12, **options)
    for count in range(13):
        with tiny.session(context=16) as session:
            session.replace("a")
            first = session.generate(max_tokens=count, **options)
            rest = session.resume(max_tokens=12 - count)
        assert first.tokens + rest.tokens == whole.tokens
        assert first.metrics + rest.metrics == whole.metrics
        assert (list(rest.receipt.resumed), rest.receipt.transforms[0].calls) == (first.tokens, 12)


def test_resuming_finds_a_stop_across_the_pause_and_then_only_new_bytes(tiny):
    with tiny.session() as session:
        session.replace("a")
        assert session.generate(max_tokens=2, transforms=[say(b"x...y..")], stop="..").text == "x."
        assert (session.resume().bytes, session.resume().bytes) == (b".", b".y..")
        session.append("z")
        with pytest.raises(InvalidInput, match="no request"):
            session.resume()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_token": 1}, "did you mean 'max_tokens'"),
        ({"sampling": {"top_k": 1}}, "Sampling"),
        ({"sampling": Sampling(logit_bias={SIZE: 1})}, "263"),
        ({"sampling": Sampling(logit_bias={SIZE: 1}), "sampler": "native"}, "263"),
        ({"sampling": Sampling(top_k=1), "sampler": lambda step: 1}, "replaces"),
        ({"sampler": "fast"}, "native"),
        ({"logprobs": SIZE + 1}, "logprobs"),
        ({"metrics": "all"}, "metrics"),
        ({"transforms": drift}, "list"),
        ({"observers": [None]}, "callable"),
        ({"cancel": True}, "CancellationToken"),
        ({"stop": ""}, "stop"),
    ],
)
def test_bad_options_are_refused_before_any_token(tiny, options, message):
    with tiny.session() as session:
        session.replace([1])
        with pytest.raises(InvalidInput, match=message):
            session.stream(**options)
        assert len(session.generate(max_tokens=1).tokens) == 1
