"""From one checkpoint, does a rank bias change the path, and does the plain path come back?"""

import runbook
from logit_loom.runtime import Generation, Loom
from logit_loom.transforms import RankBias

PROMPT = "The creature opened its eyes and"


def experiment(loom: Loom) -> runbook.Findings:
    with loom.session(context=64, exact=True) as session:
        session.replace(PROMPT)
        checkpoint, logits = session.checkpoint(), session.logits

        def go_on(*transforms: RankBias) -> Generation:
            session.restore(checkpoint)
            return session.generate(max_tokens=16, transforms=transforms)

        plain, jolted, again = go_on(), go_on(RankBias({1: 100.0})), go_on()
    runner_up = int((-logits).argsort(kind="stable")[1])
    return runbook.Findings(
        checks={
            "jolt_takes_the_runner_up": [*jolted.tokens, jolted.end_token][0] == runner_up,
            "paths_differ": jolted.tokens != plain.tokens,
            "plain_path_comes_back": again.tokens == plain.tokens,
            "jolt_replays": bool(loom.replay(jolted.receipt)),
        },
        facts={"checkpoint": checkpoint.digest},
        receipts=[plain.receipt, jolted.receipt, again.receipt],
        output={"plain": plain.text, "jolted": jolted.text},
    )


if __name__ == "__main__":
    runbook.main("fork-and-jolt", experiment)
