import math

import numpy as np
import pytest

from logit_loom.core import (
    BackendError,
    CallbackError,
    Closed,
    Dry,
    InvalidInput,
    Mirostat,
    Sampling,
    Unsupported,
)
from logit_loom.runtime import Each, Loom
from logit_loom.testing import KINDS
from tests.support.faults import Hooked, fail_once
from tests.support.scripted import drift, say
from tests.support.tiny import END

PLAN = Sampling(
    logit_bias={END: -math.inf}, presence_penalty=1, dry=Dry(), mirostat=Mirostat(eta=1), seed=5
)
STATEFUL = {"sampling": PLAN, "transforms": [drift], "metrics": True}


@pytest.fixture
def session(zoo):
    with zoo("dense").session(context=64, branches=4, exact=True) as session:
        session.replace("hello")
        yield session


@pytest.mark.parametrize("sampler", ["loom", "native"])
def test_a_fork_goes_on_as_its_parent_would(session, sampler):
    session.generate(max_tokens=9, sampler=sampler, **STATEFUL)
    before = session.tokens, session.logits.tobytes()
    theirs = session.fork().resume(max_tokens=20)
    assert (session.tokens, session.logits.tobytes()) == before
    ours = session.resume(max_tokens=20)
    assert (theirs.tokens, theirs.metrics) == (ours.tokens, ours.metrics)
    assert [(origin.event, origin.length) for origin in theirs.receipt.lineage] == [("fork", 14)]


def test_a_fork_shares_a_seed_that_was_not_yet_drawn(session):
    session.generate(max_tokens=0, sampling=Sampling(logit_bias={END: -math.inf}))
    assert session.fork().resume(max_tokens=9).tokens == session.resume(max_tokens=9).tokens


def test_a_fork_has_the_held_back_bytes(session):
    session.generate(max_tokens=2, transforms=[say(b"xSTOP")], stop="STOP")
    assert session.fork().resume().stop == session.resume().stop == b"STOP"


def test_another_stream_draws_afresh_and_is_recorded(session):
    session.generate(max_tokens=2, sampling=PLAN)
    outs = [session.fork(stream=stream).resume(max_tokens=12) for stream in (0, 1, 1, 2)]
    assert outs[1].tokens == outs[2].tokens
    assert len({tuple(out.tokens) for out in outs}) == 3
    assert [out.receipt.streams for out in outs[:2]] == [(), ((7, 1),)]


def test_rewind_restores_every_state(session):
    whole = session.generate(max_tokens=20, **STATEFUL)
    for count in (1, 7, 20):
        session.rewind(count)
        again = session.resume(max_tokens=count)
        assert (again.tokens, again.metrics) == (whole.tokens[-count:], whole.metrics[-count:])
    session.rewind(21)
    assert bytes(session.tokens) == b"hell"
    with pytest.raises(InvalidInput, match="no request"):
        session.resume()
    with pytest.raises(InvalidInput, match="0 to 4"):
        session.rewind(5)


def test_rewind_takes_back_an_end_token_and_a_stop(session):
    for ending, finish in ((END, "end"), (46, "stop")):
        out = session.generate(transforms=[say([65, 66, ending])], stop=".")
        session.rewind(len(out.tokens) - 1)
        assert (again := session.resume()).finish == finish
        assert again.text == "B"


def test_the_native_chain_cannot_be_rewound_or_saved(session):
    session.generate(max_tokens=3, sampling=PLAN, sampler="native")
    with pytest.raises(Unsupported, match="saved"):
        session.checkpoint()
    session.rewind(1)
    with pytest.raises(Unsupported, match="rewound"):
        session.resume()


def test_slots_run_out_and_come_back(session):
    forks = [session.fork() for _ in range(3)]
    with pytest.raises(InvalidInput, match="all 4 branches"):
        session.fork()
    forks[0].close()
    with pytest.raises(Closed):
        forks[0].generate()
    del forks[1]
    reused = [session.fork(), session.fork()]
    assert [branch.tokens for branch in reused] == [session.tokens] * 2


def test_closing_a_branch_ends_its_stream(session):
    fork = session.fork()
    next(stream := fork.stream())
    fork.close()
    assert (stream.result.finish, len(session.generate(max_tokens=1).tokens)) == ("cancelled", 1)


def test_keep_prunes_the_rest(session):
    winner, loser = session.fork(), session.fork()
    winner.generate(max_tokens=4, sampling=PLAN)
    tokens, expected = winner.tokens, winner.fork().resume(max_tokens=4).tokens
    session.keep(winner)
    assert (session.tokens, session.resume(max_tokens=4).tokens) == (tokens, expected)
    with pytest.raises(Closed):
        loser.fork()
    assert len([session.fork() for _ in range(3)]) == 3


def test_a_fork_decodes_nothing_and_many_branches_take_one_call_a_step(tiny):
    backend = Hooked(tiny.backend)
    jobs = {"max_tokens": [5, 2, 3], "sampling": [None, Sampling(top_k=4, seed=1), None]}
    with Loom(backend).session(branches=4) as session:
        session.replace("hello")
        forks = [session.fork() for _ in range(3)]
        outs = session.generate_many(forks, **{name: Each(values) for name, values in jobs.items()})
    assert [len(rows) for rows in backend.decodes] == [5, 3, 3, 2, 1, 1]
    for out, count, sampling in zip(outs, *jobs.values(), strict=True):
        assert out.tokens == tiny.complete("hello", max_tokens=count, sampling=sampling).tokens


def test_in_a_batch_only_the_failing_branch_fails(session):
    forks = [session.fork(), session.fork()]
    fragile = Each([[lambda step: 1 / 0 if step.index == 2 else None], []])
    with pytest.raises(CallbackError) as caught:
        session.generate_many(forks, max_tokens=6, transforms=fragile)
    failed, fine = caught.value.results
    assert fine.tokens == session.generate(max_tokens=6).tokens
    assert failed.partial.tokens == fine.tokens[:2]


def test_a_failed_decode_gives_each_branch_its_own_partial(tiny):
    backend = Hooked(tiny.backend)
    with Loom(backend).session(branches=2) as session:
        session.replace([1])
        (fork := session.fork()).append([2])
        backend.after = fail_once(BackendError("no memory"), at=2)
        with pytest.raises(BackendError) as caught:
            session.generate_many([session, fork], max_tokens=3)
        assert [error.partial.receipt.prompt for error in caught.value.results] == [(1,), (1, 2)]
        session.resume_many([session, fork], max_tokens=2)
        assert fork.tokens[2:] == tiny.complete([1, 2], max_tokens=3).tokens


def test_bad_batches(session, tiny):
    fork, stranger = session.fork(), tiny.session()
    for branches, options in (
        ([fork, fork], {}),
        ([stranger], {}),
        ([1], {}),
        ([fork], {"stop": Each([])}),
    ):
        with pytest.raises(InvalidInput):
            session.generate_many(branches, **options)
    assert session.generate_many([]) == []


@pytest.mark.parametrize("kind", KINDS)
def test_going_past_the_context(zoo, kind):
    loom, windows = zoo(kind), []
    out = loom.complete(
        "hello",
        context=32,
        exact=True,
        keep=(3, 8),
        max_tokens=60,
        sampling=PLAN,
        transforms=[
            lambda step: windows.append((step.index, step.history.tolist(), step.logits.copy()))
        ],
    )
    whole = [*b"hello", *out.tokens]
    assert (out.finish, out.receipt.dropped, out.receipt.prompt) == ("length", 42, tuple(b"hello"))
    index, history, logits = windows[-1]
    assert (index, history) == (59, whole[:3] + whole[45:-1])
    with loom.session(exact=True) as fresh:
        fresh.replace(history)
        assert np.array_equal(fresh.logits, logits)


def test_keep_takes_a_long_prompt_and_needs_room(tiny):
    assert tiny.complete([1] * 99, context=16, keep=(2, 4), max_tokens=1).receipt.dropped == 93
    with pytest.raises(InvalidInput, match="no room"):
        tiny.complete([1], context=16, keep=(8, 8))


def test_prompt_length_counts_what_is_left_of_the_prompt(tiny):
    seen = []
    look = [lambda step: seen.append(step.prompt_length)]
    tiny.complete([1] * 12, context=16, keep=(2, 8), max_tokens=11, transforms=look)
    assert seen == [12] * 4 + [6] * 6 + [2]
