"""Is a catalog profile what its pins say, and does a checkpoint of it go on bit for bit?"""

import tempfile
from pathlib import Path

import runbook
from logit_loom.core import Dry, Sampling
from logit_loom.runtime import Checkpoint, Loom

PROMPT = "Once upon a time"
SAMPLING = Sampling(temperature=0.9, repetition_penalty=1.1, dry=Dry(), seed=7)


def experiment(loom: Loom) -> runbook.Findings:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "paused.loom")
        with loom.session(context=64, exact=True) as session:
            session.replace(PROMPT)
            session.generate(max_tokens=8, sampling=SAMPLING)
            session.checkpoint().save(path)
            original, logits = session.resume(max_tokens=16), session.logits
        with loom.session(context=64, exact=True) as session:
            session.restore(checkpoint := Checkpoint.load(path))
            restored = session.resume(max_tokens=16)
            same_logits = session.logits.tobytes() == logits.tobytes()
    return runbook.Findings(
        checks={
            "generated": bool(original.tokens),
            "same_tokens": restored.tokens == original.tokens,
            "same_logits": same_logits,
            "receipt_replays": bool(loom.replay(restored.receipt)),
        },
        facts={"checkpoint": checkpoint.digest, "batch": restored.receipt.allocation.batch},
        receipts=[original.receipt, restored.receipt],
        output={"text": restored.text},
    )


if __name__ == "__main__":
    runbook.main("profile-replay", experiment, verified=True)
