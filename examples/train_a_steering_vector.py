"""Does a vector from contrasting prompts move the model their way, in step with its strength?"""

import numpy as np

import runbook
from logit_loom.core import ControlVector, Site
from logit_loom.runtime import Each, Loom

SUBJECTS = ["The film was", "My day has been", "The food here is", "I think this book is"]
PRAISE = [" wonderful", " delightful", " excellent", " lovely"]
BLAME = [" terrible", " miserable", " awful", " horrible"]
PROMPT = "I went to the new cafe yesterday, and it was"
UNSEEN = " great", " bad"
STRENGTHS = -1.5, 0.0, 1.5


def experiment(loom: Loom) -> runbook.Findings:
    positive, negative = ([s + word for s in SUBJECTS for word in side] for side in (PRAISE, BLAME))
    site = Site("residual", loom.info.topology.blocks * 2 // 3)
    vector = loom.train_vector(positive, negative, site, exact=True)
    sweep = [ControlVector(vector, strength) for strength in STRENGTHS]

    with loom.session(context=64, branches=1 + len(sweep), exact=True) as session:
        session.replace(PROMPT)
        forks = [session.fork() for _ in sweep]
        outs = session.generate_many(forks, max_tokens=20, steering=Each(sweep))
        plain = session.generate(max_tokens=20)
    good, bad = (
        [s.logprob for s in loom.score_many([(PROMPT, word)] * len(sweep), steering=Each(sweep))]
        for word in UNSEEN
    )
    return runbook.Findings(
        checks={
            "odds_follow_the_strength": bool((np.diff(np.subtract(good, bad)) > 0).all()),
            "outputs_differ": len({out.text for out in outs}) == len(outs),
            "zero_does_nothing": outs[STRENGTHS.index(0)].tokens == plain.tokens,
            "steered_run_replays": bool(loom.replay(outs[-1].receipt)),
        },
        facts={"vector": vector.digest, "site": str(site), "pairs": len(positive)},
        receipts=[out.receipt for out in outs],
        output={f"{s:+g}": out.text for s, out in zip(STRENGTHS, outs, strict=True)},
    )


if __name__ == "__main__":
    runbook.main("train-a-steering-vector", experiment)
