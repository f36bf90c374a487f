"""The reference as a backend of the ordinary runtime."""

from contextlib import closing

import numpy as np
import pytest

from logit_loom.core import Allocation, BackendError, Incompatible, InvalidInput, Sampling
from logit_loom.reference import Reference, Rounding
from logit_loom.reference.memory import Memory
from logit_loom.runtime import Checkpoint, Loom
from logit_loom.testing import tiny_model
from logit_loom.testing.examiner import rows
from tests.reference.decoding import TOKENS, error, logits

STATEFUL = ["full-gpt-oss", "full-deepseek2", "full-qwen4exp"]


@pytest.mark.parametrize("kind", STATEFUL)
def test_forks_rewinds_and_checkpoints(kind, path_of, tmp_path):
    with (
        Loom.load(path_of(kind), backend="reference") as loom,
        loom.session(context=64, branches=8) as session,
    ):
        session.replace(TOKENS[:20])
        forks = [session.fork(stream=n) for n in range(2)]
        session.generate_many(forks, max_tokens=6, sampling=Sampling(seed=1))
        assert forks[0].tokens != forks[1].tokens
        forks[0].rewind(3)
        forks[1].checkpoint().save(tmp_path / "fork.loom")
        session.restore(Checkpoint.load(tmp_path / "fork.loom"))
        session.append([1])
        for branch in (session, *forks):
            assert error(branch.logits, logits(loom.backend, branch.tokens)[-1]) < 1e-6


@pytest.mark.parametrize("kind", STATEFUL)
def test_exact_mode_is_exact_before_logits_are_rounded_to_float32(kind, path_of):
    evaluator = Reference.load(path_of(kind))._evaluator

    def run(*calls):
        memories, lines = {0: Memory(), 1: Memory()}, []
        for call in calls:
            found, grown = evaluator.run(Allocation(64, exact=True), call, memories)
            memories |= grown
            lines += [line for row, line in zip(call, found, strict=True) if not row.branch]
        return np.array(lines)

    every = rows(0, TOKENS)
    cut = run(every[:1], rows(1, TOKENS[9:]) + every[1:18], every[18:])
    assert cut.dtype == np.float64
    assert np.array_equal(run(every), cut)


def test_a_receipt_replays_only_under_the_same_rounding(tiny_path):
    with Loom(Reference.load(tiny_path)) as loom:
        out = loom.complete(TOKENS, max_tokens=5, sampling=Sampling(seed=3))
        assert loom.replay(out.receipt)
    with pytest.raises(Incompatible):
        Loom(Reference.load(tiny_path, rounding=Rounding(kv="float16"))).replay(out.receipt)


def test_a_saved_branch_is_checked(path_of):
    def opened(kind, size=64):
        return closing(Reference.load(path_of(kind)).open(Allocation(size)))

    with opened("dense") as own, opened("dense", 8) as small, opened("qwen35") as other:
        own.decode(rows(0, TOKENS))
        state = own.save(0)
        for context, data in [(own, state[:-1]), (own, b""), (small, state), (other, state)]:
            with pytest.raises(InvalidInput, match="saved branch"):
                context.load(0, data)
        assert own.save(0) == state


def test_damaged_weights_are_reported(tmp_path):
    def damage(writer, tensors):
        tensors["blk.0.attn_v.weight"][0, 0] = np.nan

    path = tiny_model(tmp_path / "nan.gguf", "mixture-of-experts", edit=damage)
    with pytest.raises(BackendError, match="NaN"):
        Loom(Reference.load(path)).complete(TOKENS)
