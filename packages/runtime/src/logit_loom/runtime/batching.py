"""Continuous batching: many unrelated prompts over a few slots, sharing their prefixes."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from logit_loom.core import Allocation, LoomError

from .decoder import Decoder
from .request import Limits, Request
from .run import Run
from .slot import Slot
from .speculation import longest_draft
from .step import advance
from .trail import Trail

_POLLED = 1024


def seat(
    decoder: Decoder, idle: list[Slot], busy: Iterable[Slot], tokens: Sequence[int], trail: Trail
) -> Slot:
    """Take a slot from ``idle`` for this history, with the longest prefix that any slot has cached.

    ``idle`` is in the order in which its slots came free, so the stalest is overwritten.
    """
    useful = {slot: min(slot.shared(tokens, trail), slot.cached) for slot in (*idle, *busy)}
    source = max(useful, key=useful.__getitem__)
    slot = source if source in idle else idle[0]
    if slot is not source:
        decoder.copy(source, slot)
    idle.remove(slot)
    slot.replace(tokens, trail)
    return slot


@dataclass(eq=False)
class Job:
    request: Request
    limits: Limits
    halted: bool = False
    """Set from any thread to end it at the next step."""

    def __post_init__(self) -> None:
        self.trail = self.request.steering.trail(len(self.request.prompt))

    def require_room(self, allocation: Allocation) -> None:
        self.request.require_room(allocation.context)
        if self.request.drafter:
            longest_draft(self.request.drafter, allocation)

    def check(self, decoder: Decoder) -> None:
        self.require_room(decoder.allocation)
        decoder.admit(self.request.steering.items)


class Batcher:
    """Steps all running jobs together, and gives each slot that comes free to the next in line."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._idle = [Slot(index) for index in range(decoder.allocation.branches)]
        self._running: dict[Job, Run] = {}
        self.waiting: deque[Job] = deque()

    def __bool__(self) -> bool:
        return bool(self._running or self.waiting)

    def step(self) -> list[tuple[Job, Run]]:
        """One step. Gives the jobs that took part; those whose run has a result are done."""
        touched = self._admit()
        runs = sorted(self._running.values(), key=lambda run: run.slot.index)
        for job, run in self._running.items():
            run.halted = job.halted
        advance(self._decoder, runs)
        touched += self._running.items()
        for job, run in list(self._running.items()):
            if run.result:
                self._idle.append(self._running.pop(job).slot)
        return touched

    def _admit(self) -> list[tuple[Job, Run]]:
        """Start waiting jobs. Gives those that ended without ever having a slot."""
        decoder, ended = self._decoder, []
        # Only the front of the line is polled, so that a long line costs a step nothing.
        for job in [job for job in islice(self.waiting, _POLLED) if _is_cancelled(job)]:
            self.waiting.remove(job)
            ended.append((job, self._unseated(job)))
            ended[-1][1].end("cancelled")
        # One prompt at a time is decoded, so that the next can share what it has in common.
        while self.waiting and self._idle and not any(map(_is_prefilling, self._running.values())):
            if _is_cancelled(self.waiting[0]):
                break
            job, busy = self.waiting.popleft(), (run.slot for run in self._running.values())
            try:
                slot = seat(decoder, self._idle, busy, job.request.prompt.tolist(), job.trail)
            except LoomError as error:
                ended.append((job, self._unseated(job)))
                ended[-1][1].fail(error)
                continue
            run = self._running[job] = Run(decoder, slot, job.request, job.limits)
            try:
                run.begin()
                if slot.logits is None and len(slot) <= decoder.allocation.context:
                    decoder.fill({slot: len(slot) - 1}).checked()
            except LoomError as error:
                run.fail(error)
        return ended

    def _unseated(self, job: Job) -> Run:
        (slot := Slot(-1)).assume(job.request.prompt, None, job.trail)
        return Run(self._decoder, slot, job.request, job.limits)


def _is_cancelled(job: Job) -> bool:
    return job.halted or bool(job.limits.cancel and job.limits.cancel.cancelled)


def _is_prefilling(run: Run) -> bool:
    return run.result is None and run.slot.logits is None
