"""Steering vectors as values, their files, and their training."""

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest

from logit_loom.core import (
    ControlVector,
    Incompatible,
    InvalidInput,
    SteeringVector,
    Unsupported,
)
from logit_loom.runtime import Bank
from tests.runtime.test_steering import FIRST, LAST, TOKENS, V, W, logits

DATA = Path(__file__).parents[1] / "data"
SITES = FIRST, LAST


@pytest.fixture
def topology(zoo):
    return zoo("dense").info.topology


def test_the_laws(zoo, topology):
    a, b = SteeringVector({FIRST: V, LAST: W}, topology), SteeringVector({LAST: V})
    assert a + b == b + a == SteeringVector({LAST: V + W, FIRST: V}, topology)
    assert a + a == 2 * a == np.float32(2) * a == a / 0.5 != a
    assert a - a == 0 * a == -(0 * a)
    assert np.linalg.norm(a.normalized()[LAST]) == pytest.approx(1)
    assert list(a.only(LAST)) == [LAST]
    loom = zoo("dense")
    assert np.array_equal(logits(loom, TOKENS, a - a), logits(loom, TOKENS))
    assert np.array_equal(logits(loom, TOKENS, 2 * a), logits(loom, TOKENS, ControlVector(a, 2)))
    assert np.array_equal(
        logits(loom, TOKENS, a.only(LAST)), logits(loom, TOKENS, ControlVector(a, blocks=[1]))
    )
    with pytest.raises(ValueError, match="read-only"):
        a[FIRST][0] = 1


@pytest.mark.parametrize("name", ["vector.safetensors", "vector.gguf"])
def test_a_file_keeps_the_vector_and_its_model(zoo, topology, tmp_path, name):
    (vector := SteeringVector({LAST: V}, topology)).save(tmp_path / name)
    assert SteeringVector.load(tmp_path / name) == vector
    with pytest.raises(Incompatible, match="for another model, a llama"):
        zoo("qwen35").score(TOKENS, steering=ControlVector(tmp_path / name))
    with pytest.raises(Incompatible, match="different models"):
        _ = vector + SteeringVector({LAST: V}, zoo("qwen35").info.topology)
    data = (tmp_path / name).read_bytes()
    for size in (0, 3, 40, len(data) - 40):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(InvalidInput):
            SteeringVector.load(tmp_path / "cut")


def test_what_a_file_cannot_hold_or_has_lost(tmp_path, zoo):
    with pytest.raises(Unsupported, match="blocks 1 and up, not residual:0"):
        SteeringVector({FIRST: V}).save(tmp_path / "v.gguf")
    with pytest.raises(InvalidInput, match="not a control vector"):
        ControlVector(zoo.path("dense"))
    SteeringVector({FIRST: V}).save(path := tmp_path / "v")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(Incompatible, match="damaged"):
        SteeringVector.load(path)


def test_another_tools_control_vector(tmp_path):
    with closing(gguf.GGUFWriter(tmp_path / "v.gguf", "controlvector")) as writer:
        writer.add_string("controlvector.model_hint", "mistral")
        writer.add_tensor("direction.1", V)
        writer.add_tensor("direction.1.more", W)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    assert np.array_equal(SteeringVector.load(tmp_path / "v.gguf")[LAST], V + W)


def test_the_samples_still_open():
    assert SteeringVector.load(DATA / "steering-vector-1.loom")[LAST].tolist() == list(range(64))
    bank = Bank.load(DATA / "activation-bank-1.loom")
    assert bank.counts == {"yes": 2, "no": 2}
    assert bank.difference("yes", "no")[LAST].tolist() == [-128] * 64


@pytest.mark.parametrize("keep", ["rows", "statistics"])
def test_means_ignore_batching_and_survive_a_file(topology, tmp_path, keep):
    yes, no = np.random.default_rng(0).normal(size=(2, 9, 2, 64)).astype(np.float32)
    whole, pieces = Bank(topology, SITES), Bank(topology, SITES, keep=keep)
    whole.add("yes", yes), whole.add("no", no)
    pieces.add("no", {FIRST: no[:, 0], LAST: no[:, 1]}), pieces.add("yes", yes[:4])
    pieces.save(tmp_path / "bank")
    (pieces := Bank.load(tmp_path / "bank")).add("yes", yes[4:])
    assert pieces.difference("yes", "no") == whole.difference("yes", "no")
    np.testing.assert_allclose(pieces.mean("yes")[LAST], yes[:, 1].mean(0), atol=1e-6)
    np.testing.assert_allclose(
        whole.difference("yes", "no")[FIRST], (yes - no)[:, 0].mean(0), atol=1e-6
    )


@pytest.mark.parametrize("paired", [True, False])
def test_pca_finds_a_planted_direction_and_points_to_the_positive(topology, paired):
    rng, unit = np.random.default_rng(1), V / np.linalg.norm(V)
    common = rng.normal(size=(50, 1, 1)) * W * (9 if paired else 0) + 4
    bank = Bank(topology, LAST)
    for label, sign in (("yes", 1), ("no", -1)):
        bank.add(label, common + sign * 3 * unit + rng.normal(0, 0.1, (50, 1, 64)))
    assert bank.pca("yes", "no", paired=paired)[LAST] @ unit > 0.99
    assert bank.pca("no", "yes", paired=paired)[LAST] @ unit < -0.99


def test_with_no_lean_the_largest_element_is_positive(topology):
    for sign in (1, -1):
        bank = Bank(topology, LAST)
        bank.add("a", {LAST: [sign * V, -sign * V]}), bank.add("b", np.zeros((2, 1, 64)))
        assert bank.pca("a", "b")[LAST][abs(V).argmax()] > 0


def test_training_is_the_bank_on_captures(zoo, topology):
    loom, bank = zoo("dense"), Bank(topology, SITES)
    sides = {"yes": [TOKENS[:n] for n in (5, 9, 7)], "no": [TOKENS[n:] for n in (5, 9, 7)]}
    with loom.session(context=32, exact=True) as session:
        for label, prompts in sides.items():
            for prompt in prompts:
                with session.capture(SITES, positions=[-2, -1]) as seen:
                    session.replace(prompt)
                bank.add(label, seen)
    for method in ("difference", "pca"):
        trained = loom.train_vector(
            *sides.values(), SITES, method=method, positions=[-2, -1], exact=True
        )
        assert trained == getattr(bank, method)("yes", "no")


def test_refusals(zoo, topology):
    bank = Bank(topology, SITES, budget=4096)
    bank.add("yes", np.ones((2, 2, 64))), bank.add("no", np.ones((1, 2, 64)))
    for call, error, match in [
        (lambda: bank.add("no", np.ones((6, 2, 64))), InvalidInput, "budget"),
        (lambda: bank.add("no", np.ones((1, 2, 60))), Incompatible, "shape"),
        (lambda: bank.add("no", {FIRST: [V]}), InvalidInput, "residual:1"),
        (lambda: bank.mean("yess"), InvalidInput, "did you mean 'yes'"),
        (lambda: bank.pca("yes", "no"), InvalidInput, "not pairs"),
        (lambda: bank.pca("yes", "no", paired=False), InvalidInput, "do not differ"),
        (lambda: zoo("dense").train_vector([[1]], [], LAST), InvalidInput, "at least one"),
        (lambda: SteeringVector({LAST: V[:9]}, topology), Incompatible, "shape"),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert bank.counts == {"yes": 2, "no": 1}
