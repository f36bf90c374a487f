import pytest

from logit_loom.core import CallbackError, CancellationToken, Cancelled, InvalidInput
from logit_loom.tokenizer import Mismatch, Qualification, Tokenizer
from tests.tokenizer.support import hugging_face
from xtask.bench import tokenizer_inputs as inputs
from xtask.environment import ROOT

STORED = ROOT / "tests/data/tokenizer-qualification-1.json"


def test_the_stored_receipt_is_what_a_new_run_gives(gpt2):
    """So the format, the identity and the seeded texts are all as they were."""
    receipt = gpt2.qualify(hugging_face(inputs.gpt2_json()), name="tokenizers")
    assert receipt.passed
    assert receipt == Qualification.load(STORED)
    assert receipt.tokenizer == gpt2.identity


def test_the_seeded_texts_leave_out_what_the_vocabulary_lacks(smollm_path, smollm):
    assert Tokenizer.from_file(smollm_path).qualify(smollm.tokenize)


def test_a_mismatch_is_located_and_the_text_is_not_told(gpt2):
    answers = {"same": [31642], "my secret": [1820, 9], "é x": [2634], "a": [64, 64]}
    receipt = gpt2.qualify(answers.get, list(answers), special=True)
    assert not receipt
    assert (receipt.texts, receipt.mismatches, receipt.special) == (4, 3, (50256,))
    assert receipt.first == (Mismatch(1, 1, 2), Mismatch(2, 1, 2), Mismatch(3, 1, 1))
    written = receipt.to_json()
    assert "secret" not in written
    assert Qualification.from_json(written) == receipt

    many = gpt2.qualify(lambda text: [], map(str, range(150)))
    assert (many.mismatches, len(many.first)) == (150, 100)
    assert many.corpus != receipt.corpus


def test_failures(gpt2):
    with pytest.raises(CallbackError, match="text 0") as caught:
        gpt2.qualify(lambda text: 1 / 0, ["a"])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(CallbackError, match="must be a list"):
        gpt2.qualify(str, ["a"])
    with pytest.raises(InvalidInput, match="no texts"):
        gpt2.qualify(gpt2.encode, [])
    with pytest.raises(InvalidInput, match="text 1: "):
        gpt2.qualify(gpt2.encode, ["a", "\ud800"])
    (cancel := CancellationToken()).cancel()
    with pytest.raises(Cancelled):
        gpt2.qualify(gpt2.encode, cancel=cancel)
