"""A request under way on one slot: its state, its output so far, and its receipt."""

import time
from typing import Any, NamedTuple

import msgspec

from logit_loom.core import LoomError, Receipt, Sampling, Vocabulary, digest
from logit_loom.core.receipts import Finish
from logit_loom.transforms import Event, pipeline, stages
from logit_loom.transforms.samplers import FunctionSampler
from logit_loom.transforms.stops import Held

from .decoder import Decoder
from .generation import Generation
from .request import Limits, NativeSampler, Request
from .slot import Slot


class Progress(NamedTuple):
    """Everything that a request carries from one token to the next. Replaced, never changed."""

    length: int
    """The length of the history to which this belongs."""
    stages: pipeline.States
    sampler: Any
    held: Held = Held()
    model_surprisal: float = 0.0
    sampled_surprisal: float = 0.0
    end_token: int | None = None

    @classmethod
    def start(cls, request: Request) -> "Progress":
        fresh = (stages.NEW,) * len(request.transforms)
        return cls(request.prompt_length, fresh, request.sampler.initial)


class Run:
    """One call's worth of a request."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        slot: Slot,
        request: Request,
        limits: Limits,
        progress: Progress,
    ) -> None:
        self.decoder = decoder
        self.vocabulary = vocabulary
        self.slot = slot
        self.request = request
        self.limits = limits
        self.progress = progress
        self.events: list[Event] = []
        self.stop: bytes | None = None
        self.rest = ""
        """The text that was still held back at the end."""
        self.result: Generation | None = None
        self.error: LoomError | None = None
        self._prompt = slot.history
        self._began = time.perf_counter()

    def end(self, finish: Finish) -> Generation:
        """Settle the result. Only the first call counts."""
        if self.result is None:
            request, events = self.request, self.events
            self.rest, held, _ = request.stops.flush(self.progress.held)
            self.progress = self.progress._replace(held=held)
            tokens = [event.token for event in events if event.token is not None]
            data = b"".join(event.piece for event in events)
            measured = request.model_metrics or request.sampled_metrics
            logprobs = [event.logprob for event in events if event.logprob]
            self.result = Generation(
                text="".join(event.text for event in events) + self.rest,
                tokens=tokens,
                bytes=data,
                finish=finish,
                stop=self.stop,
                end_token=self.progress.end_token,
                logprobs=None if request.logprobs is None else logprobs,
                metrics=[event.metrics for event in events if event.metrics] if measured else None,
                receipt=self._receipt(tokens, data, finish),
            )
        return self.result

    def fail(self, error: LoomError) -> None:
        error.partial = self.end("error")
        self.error = error

    def _receipt(self, tokens: list[int], data: bytes, finish: Finish) -> Receipt:
        request, progress, info = self.request, self.progress, self.decoder.info
        seed, sampler = request.randomness.seed, request.sampler
        sampling: Sampling | None = msgspec.structs.replace(request.sampling, seed=seed)
        named: Any = "native" if isinstance(sampler, NativeSampler) else "loom"
        if isinstance(sampler, FunctionSampler):
            named = stages.record(sampler.stage, progress.sampler.calls)
            sampling = None if seed is None else Sampling(seed=seed)
        return Receipt(
            identity=info.identity,
            placement=info.placement,
            allocation=self.decoder.allocation,
            prompt=tuple(self._prompt.tolist()),
            resumed=len(self._prompt) - request.prompt_length,
            max_tokens=self.limits.max_tokens,
            sampling=sampling,
            sampler=named,
            stops=request.stops.sequences,
            transforms=pipeline.records(request.transforms, progress.stages),
            observers=request.observers.records,
            tokens=tuple(tokens),
            output=digest("logit-loom/output/1", data),
            finish=finish,
            end_token=progress.end_token,
            stop=self.stop,
            seconds=round(time.perf_counter() - self._began, 6),
        )
