"""When one observer cancels, does the next see it at the same token, with none after it?"""

import runbook
from logit_loom.core import CancellationToken
from logit_loom.runtime import Loom
from logit_loom.transforms import Event

PROMPT = "Once upon a time"
TRIP_AFTER = 5


def experiment(loom: Loom) -> runbook.Findings:
    cancel = CancellationToken()
    witnessed: list[bool] = []
    taken: list[bool] = []
    with loom.session() as session:
        session.replace(PROMPT)
        prompt = session.tokens

        def breaker(event: Event) -> None:
            if event.position == len(prompt) + TRIP_AFTER - 1:
                cancel.cancel()

        def witness(event: Event) -> None:
            witnessed.append(cancel.cancelled)
            taken.append(session.tokens[event.position :] == [event.token])

        out = session.generate(max_tokens=32, observers=[breaker, witness], cancel=cancel)
        history = session.tokens
    return runbook.Findings(
        checks={
            "cancelled": out.finish == "cancelled",
            "seen_at_the_same_boundary": witnessed == [False] * (TRIP_AFTER - 1) + [True],
            "model_took_each_token_first": all(taken),
            "nothing_after": len(out.tokens) == TRIP_AFTER and history == prompt + out.tokens,
        },
        facts={"tokens": len(out.tokens), "finish": out.finish},
        receipts=[out.receipt],
        output={"text": out.text, "tokens": out.tokens},
    )


if __name__ == "__main__":
    runbook.main("causal-circuit-breaker", experiment)
