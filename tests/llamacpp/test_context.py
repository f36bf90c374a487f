import numpy as np
import pytest

from logit_loom.core import Allocation, BackendError, Closed, InvalidInput, Row
from logit_loom.llamacpp import LlamaCpp


def feed(context, branch, tokens, start=0):
    return context.decode([Row(t, branch, at, True) for at, t in enumerate(tokens, start)])


@pytest.fixture
def context(tiny):
    context = tiny.backend.open(Allocation(8, branches=3, batch=16))
    yield context
    context.close()


def test_logits_come_back_in_the_order_of_the_rows(context):
    alone = feed(context, 2, [5, 6])[1], feed(context, 1, [7])[0]
    context.drop(1), context.drop(2)
    mixed = context.decode([Row(5, 1, 0, False), Row(6, 1, 1, True), Row(7, 0, 0, True)])
    np.testing.assert_allclose(mixed, alone, atol=0.01)


def test_copy_truncate_save_and_load(context):
    expected = feed(context, 0, [1, 2, 3, 4])[-1]
    assert context.truncate(0, 3)
    feed(context, 1, [9])
    context.copy(0, 1)
    context.load(2, context.save(0))
    context.drop(0)
    for branch in (1, 2):
        np.testing.assert_allclose(feed(context, branch, [4], 3)[0], expected, atol=0.01)


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [Row(263, 0, 0, True)],
        [Row(-1, 0, 0, True)],
        [Row(1, 3, 0, True)],
        [Row(1, 0, 1, True)],
        [Row(1, 0, at, False) for at in range(9)],
        [Row(1, branch, at, False) for branch in range(3) for at in range(6)],
    ],
    ids=range(7),
)
def test_bad_rows_change_nothing(context, rows):
    with pytest.raises(InvalidInput):
        context.decode(rows)
    assert feed(context, 0, [1]).shape == (1, 263)


def test_a_state_that_does_not_load_is_an_error(context):
    feed(context, 0, [1, 2])
    with pytest.raises(BackendError):
        context.load(1, context.save(0)[:-9])


def test_a_context_outlives_the_closing_of_its_model(tiny, tiny_path):
    model = LlamaCpp.load(tiny_path, device="cpu")
    context = model.open(Allocation(4))
    model.close(), model.close()
    assert np.isfinite(feed(context, 0, [1])).all()
    context.close(), context.close()
    for use in (lambda: context.drop(0), lambda: model.vocabulary.tokenize(b"a")):
        with pytest.raises(Closed):
            use()
