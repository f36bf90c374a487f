"""Do an observer's events rebuild the exact output, even where a token is part of a character?"""

import runbook
from logit_loom.runtime import Loom
from logit_loom.transforms import Event

PROMPT = "🧵 東京 🧵 東京 🧵 東京 🧵"


def experiment(loom: Loom) -> runbook.Findings:
    events: list[Event] = []
    with loom.stream(PROMPT, max_tokens=24, observers=[events.append]) as stream:
        shown = "".join(event.text for event in stream)
    out = stream.result
    start = len(out.receipt.prompt)
    fragments = [e for e in events if e.piece.decode(errors="ignore").encode() != e.piece]
    return runbook.Findings(
        checks={
            "generated": bool(events),
            "ids_match": [event.token for event in events] == out.tokens,
            "bytes_match": b"".join(e.piece for e in events) == loom.detokenize(out.tokens),
            "positions_follow": all(e.position == at for at, e in enumerate(events, start)),
            "text_matches": shown == out.bytes.decode(errors="replace"),
        },
        facts={"tokens": len(events), "bytes": len(out.bytes), "fragments": len(fragments)},
        receipts=[out.receipt],
        output={
            "text": out.text,
            "events": [{"token": e.token, "hex": e.piece.hex(), "text": e.text} for e in events],
        },
    )


if __name__ == "__main__":
    runbook.main("token-byte-microscope", experiment)
