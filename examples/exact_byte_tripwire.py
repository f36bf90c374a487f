"""Which token completes a stop sequence that starts inside one token and ends inside the next?"""

from itertools import accumulate

import runbook
from logit_loom.core import InvalidInput
from logit_loom.runtime import Loom

PROMPT = "The capital of France is"


def experiment(loom: Loom) -> runbook.Findings:
    free = loom.complete(PROMPT, max_tokens=24)
    pieces = [loom.detokenize([token]) for token in free.tokens]
    ends = list(accumulate(map(len, pieces)))
    # Lay the wire across the first boundary between two tokens that are longer than its halves.
    boundaries = (ends[n] for n in range(len(pieces) - 1) if min(map(len, pieces[n : n + 2])) > 2)
    if (boundary := next(boundaries, None)) is None:
        raise InvalidInput("this model gave no two long tokens in a row to lay a tripwire across")
    wire = free.bytes[boundary - 2 : boundary + 2]
    start = free.bytes.index(wire)
    completing = next(n for n, end in enumerate(ends) if end >= start + len(wire))

    tripped = loom.complete(PROMPT, max_tokens=24, stop=wire)
    return runbook.Findings(
        checks={
            "stopped": (tripped.finish, tripped.stop) == ("stop", wire),
            "at_the_completing_token": tripped.tokens == free.tokens[: completing + 1],
            "bytes_keep_the_whole_token": tripped.bytes == free.bytes[: ends[completing]],
            "text_is_cut_before": tripped.text == free.bytes[:start].decode(errors="replace"),
        },
        facts={"completing_index": completing, "bytes_past": ends[completing] - start - len(wire)},
        receipts=[free.receipt, tripped.receipt],
        output={"stop_hex": wire.hex(), "token": free.tokens[completing], "text": tripped.text},
    )


if __name__ == "__main__":
    runbook.main("exact-byte-tripwire", experiment)
