"""From one starting point, does an adapter change the path, and does it leave nothing behind?"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import runbook
from logit_loom.core import Lora
from logit_loom.models import locate
from logit_loom.runtime import Generation, Loom
from logit_loom.testing import seeded_adapter

PROMPT = "The creature opened its eyes and"


def experiment(loom: Loom) -> runbook.Findings:
    with tempfile.TemporaryDirectory() as folder, loom.session(context=64) as session:
        if not (path := os.environ.get("ADAPTER")):
            model = next(argument for argument in sys.argv[1:] if not argument.startswith("--"))
            path = str(seeded_adapter(Path(folder, "adapter.gguf"), locate(model), strength=1))
        adapter = Lora(path)
        session.replace(PROMPT)
        checkpoint = session.checkpoint()

        def go_on(*adapters: Lora) -> tuple[Generation, np.ndarray]:
            session.restore(checkpoint)
            with session.steer(*adapters):
                return session.generate(max_tokens=16), session.logits

        (base, before), (adapted, during), (again, after) = go_on(), go_on(adapter), go_on()
    spans = adapted.receipt.applied.spans if adapted.receipt.applied else ()
    first = min((span.start for span in spans if span.edits), default=-1)
    return runbook.Findings(
        checks={
            "adapter_changes_the_logits": not np.array_equal(during, before),
            "it_applies_from_the_last_prompt_token": first == len(checkpoint.tokens) - 1,
            "base_path_comes_back": again.tokens == base.tokens,
            "base_logits_come_back": np.array_equal(after, before),
        },
        facts={"checkpoint": checkpoint.digest, "adapter": str(adapter.sha256)},
        receipts=[base.receipt, adapted.receipt, again.receipt],
        output={"base": base.text, "adapted": adapted.text, "again": again.text},
    )


if __name__ == "__main__":
    runbook.main("lora-transplant", experiment)
