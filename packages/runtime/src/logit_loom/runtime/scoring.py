"""Log-probabilities of given tokens, in batches that share their prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass

from logit_loom.core import CancellationToken, Cancelled
from logit_loom.transforms.ranking import log_normaliser

from .batching import seat
from .decoder import Decoder
from .slot import Slot


@dataclass(frozen=True)
class Score:
    """How a model rates a continuation."""

    tokens: list[int]
    logprobs: list[float]
    greedy: bool
    """Whether greedy decoding would have produced it."""

    @property
    def logprob(self) -> float:
        return sum(self.logprobs, 0.0)


def score_pairs(
    decoder: Decoder, pairs: Sequence[tuple[list[int], list[int]]], cancel: CancellationToken | None
) -> list[Score]:
    """If cancelled, the error's ``partial`` has each pair's score as far as it got."""
    found: list[dict[int, tuple[float, bool]]] = [{} for _ in pairs]

    def scores() -> list[Score]:
        return [
            Score(ending[: len(got)], [p for p, _ in got.values()], all(g for _, g in got.values()))
            for (_, ending), got in zip(pairs, found, strict=True)
        ]

    def poll() -> None:
        if cancel and cancel.cancelled:
            error = Cancelled(f"cancelled after scoring {sum(map(len, found))} tokens")
            error.partial = scores()
            raise error

    # Sorted, pairs that share a prefix are neighbours.
    order = sorted((n for n, (_, ending) in enumerate(pairs) if ending), key=pairs.__getitem__)
    idle = [Slot(index) for index in range(decoder.allocation.branches)]
    for start in range(0, len(order), len(idle)):
        wave: dict[Slot, int] = {}
        members = order[start : start + len(idle)]
        for n, following in zip(members, [*members[1:], None], strict=True):
            context, ending = pairs[n]
            slot = seat(decoder, idle, wave, context[:-1])
            if following is not None and slot.cached < slot.shared(pairs[following][0]):
                # The next pair starts the same way, so decode this now for it to copy.
                decoder.catch_up(slot, cancel)
                poll()
            slot.extend(context[-1:] + ending[:-1])
            wave[slot] = n
        wanted = {slot: len(pairs[n][0]) - 1 for slot, n in sorted(wave.items(), key=_by_number)}
        while any(slot.logits is None for slot in wave):
            poll()
            for slot, position, logits in decoder.fill(wanted):
                token = pairs[wave[slot]][1][position - wanted[slot]]
                logprob = logits.item(token) - log_normaliser(logits)
                found[wave[slot]][position] = logprob, int(logits.argmax()) == token
        idle += wave
    return scores()


def _by_number(item: tuple[Slot, int]) -> int:
    return item[0].index
