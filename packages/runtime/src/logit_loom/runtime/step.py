"""The text step. Everything that generates drives this one function."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from logit_loom.core import Draw, LoomError
from logit_loom.core.backend import Logits
from logit_loom.core.receipts import Finish
from logit_loom.transforms import Event, Metrics, measures
from logit_loom.transforms.candidates import all_ids
from logit_loom.transforms.pipeline import transform
from logit_loom.transforms.position import Position

from .decoder import Decoder
from .run import Progress, Run


class Proposal(NamedTuple):
    """A drawn token with all that follows from it. Nothing has changed yet."""

    run: Run
    token: int
    event: Event
    progress: Progress
    stop: bytes | None


def advance(decoder: Decoder, runs: Sequence[Run]) -> None:
    """Give each unfinished run one more token or its end, with one decode call for them all.

    A failure ends only the run that it belongs to, and is left in that run's ``error``.
    """
    proposals = []
    for run in runs:
        try:
            if run.result is None and (proposal := _propose(decoder, run)):
                proposals.append(proposal)
        except LoomError as error:
            run.fail(error)
    if not proposals:
        return
    try:
        decoder.push([p.run.slot for p in proposals], [p.token for p in proposals])
    except LoomError as error:
        for proposal in proposals:
            proposal.run.fail(_own_copy(error))
        return
    for proposal in proposals:
        proposal.run.progress, proposal.run.stop = proposal.progress, proposal.stop
        proposal.run.events.append(proposal.event)
    for proposal in proposals:
        _announce(proposal.run, proposal.event)


def _propose(decoder: Decoder, run: Run) -> Proposal | None:
    """Draw the next token, or end the run."""
    slot, request, progress, cancel = run.slot, run.request, run.progress, run.limits.cancel
    if finish := _limit(run):
        run.end(finish)
        return None
    if (cancel and cancel.cancelled) or not decoder.catch_up(slot, cancel):
        run.end("cancelled")
        return None

    assert slot.logits is not None
    raw = logits = slot.logits
    position = Position(slot.history, request.prompt_length, request.randomness)
    stages = progress.stages
    if request.transforms:
        logits = raw.copy()
        stages = transform(request.transforms, stages, logits, all_ids(raw.size), position)
    draw, sampler = request.sampler.draw(logits, position, progress.sampler)
    if draw.token in decoder.info.end_tokens:
        run.progress = progress._replace(stages=stages, sampler=sampler, end_token=draw.token)
        run.end("end")
        return None

    piece = run.vocabulary.piece(draw.token)
    text, held, stop = request.stops.feed(progress.held, piece)
    count = request.logprobs
    logprob = None if count is None else measures.logprob(raw, draw.token, count)
    metrics, surprisals = _measure(run, raw, draw)
    event = Event(draw.token, piece, len(slot), text, logprob, metrics)
    after = Progress(len(slot) + 1, stages, sampler, held, *surprisals)
    return Proposal(run, draw.token, event, after, stop)


def _measure(run: Run, raw: Logits, draw: Draw) -> tuple[Metrics | None, tuple[float, float]]:
    """The token's metrics, and the running totals of surprisal with it."""
    request, count = run.request, len(run.slot) + 1 - run.request.prompt_length
    of_model, of_draw = run.progress.model_surprisal, run.progress.sampled_surprisal
    model = sampled = None
    if request.model_metrics:
        model = measures.of_model(raw, draw.token, of_model, count)
        of_model += model.surprisal
    if request.sampled_metrics:
        sampled = measures.of_draw(draw, of_draw, count)
        of_draw += sampled.surprisal
    return Metrics(model, sampled) if model or sampled else None, (of_model, of_draw)


def _announce(run: Run, event: Event) -> None:
    """Tell the observers of a token that the model has taken, and see whether that ends it."""
    try:
        halted = run.request.observers.notify(event)
    except LoomError as error:
        run.fail(error)
        return
    if finish := "stop" if run.stop else "cancelled" if halted else _limit(run):
        run.end(finish)


def _limit(run: Run) -> Finish | None:
    if run.progress.end_token is not None:
        return "end"
    if len(run.events) == run.limits.max_tokens:
        return "length"
    return "context" if len(run.slot) == run.decoder.allocation.context else None


def _own_copy(error: LoomError) -> LoomError:
    """Each run's error carries its own partial output."""
    twin = copy.copy(error).with_traceback(error.__traceback__)
    twin.__cause__ = error.__cause__
    return twin
