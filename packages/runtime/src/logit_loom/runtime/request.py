"""The options of a generation, checked whole before anything runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, SupportsIndex, TypeAlias, TypedDict, TypeVar

import msgspec

from logit_loom.core import (
    CancellationToken,
    Draw,
    InvalidInput,
    NativeSampling,
    Sampling,
    TextModel,
    Unsupported,
    checks,
)
from logit_loom.core.backend import Logits
from logit_loom.transforms import Observers, Stage, Step
from logit_loom.transforms.observers import Observer
from logit_loom.transforms.pipeline import Transform, as_stages
from logit_loom.transforms.position import Position, Randomness
from logit_loom.transforms.ranking import TokenIds
from logit_loom.transforms.samplers import FunctionSampler, PlanSampler, Sampler
from logit_loom.transforms.stages import as_stage
from logit_loom.transforms.stops import Stop, Stops

GREEDY = Sampling(temperature=0)

T = TypeVar("T")

SamplerOption: TypeAlias = Literal["loom", "native"] | Stage | Callable[[Step], SupportsIndex]


class Options(TypedDict, total=False):
    """The keywords of ``complete``, ``generate`` and ``stream``. None means the default."""

    max_tokens: int | None
    """By default, go on until an end token, a stop or a full context."""
    sampling: Sampling | None
    """Greedy by default."""
    sampler: SamplerOption | None
    """Ours by default; "native" for the engine's own; or a function from a step to a token."""
    transforms: Iterable[Transform] | None
    observers: Iterable[Observer] | None
    stop: Stop | None
    logprobs: int | None
    """Report each token's log-probability, and this many of the best."""
    metrics: bool | Literal["model", "sampled"] | None
    """Report entropy, surprisal and perplexity of one distribution, or with True of both."""
    cancel: CancellationToken | None


@dataclass(frozen=True)
class Request:
    """What stays the same when a generation is resumed."""

    prompt_length: int
    sampling: Sampling
    randomness: Randomness
    sampler: Sampler
    transforms: tuple[Stage, ...]
    observers: Observers
    stops: Stops
    logprobs: int | None
    model_metrics: bool
    sampled_metrics: bool


@dataclass(frozen=True)
class Limits:
    """What ends one call, apart from the request's own stops."""

    max_tokens: int | None
    cancel: CancellationToken | None


def read_limits(max_tokens: int | None, cancel: CancellationToken | None) -> Limits:
    if max_tokens is not None:
        max_tokens = checks.integer("max_tokens", max_tokens, 0, 2**63 - 1)
    return Limits(max_tokens, read_cancel(cancel))


def read_cancel(cancel: CancellationToken | None) -> CancellationToken | None:
    return None if cancel is None else checks.instance("cancel", cancel, CancellationToken)


def read_options(model: TextModel, prompt: TokenIds, options: Options) -> tuple[Request, Limits]:
    for name in options:
        checks.one_of("option", name, Options.__annotations__)
    given = {name: value for name, value in options.items() if value is not None}
    sampling = checks.instance("sampling", given.get("sampling", GREEDY), Sampling)
    randomness = Randomness(sampling.seed)
    sampler = _sampler(model, options, sampling, randomness, prompt)

    if (logprobs := options.get("logprobs")) is not None:
        logprobs = checks.integer("logprobs", logprobs, 0, model.info.vocabulary_size)
    if not isinstance(metrics := given.get("metrics", False), bool):
        checks.one_of("metrics", metrics, ("model", "sampled"))
    if metrics in (True, "sampled") and isinstance(sampler, FunctionSampler):
        raise Unsupported('a sampler function has no known distribution; use metrics="model"')

    request = Request(
        prompt_length=len(prompt),
        sampling=sampling,
        randomness=randomness,
        sampler=sampler,
        transforms=as_stages(_or_empty(options.get("transforms"))),
        observers=Observers(_or_empty(options.get("observers"))),
        stops=Stops(_or_empty(options.get("stop"))),
        logprobs=logprobs,
        model_metrics=metrics in (True, "model"),
        sampled_metrics=metrics in (True, "sampled"),
    )
    return request, read_limits(options.get("max_tokens"), options.get("cancel"))


def _or_empty(value: T | None) -> T | tuple[()]:
    return () if value is None else value


def _sampler(
    model: TextModel, options: Options, plan: Sampling, randomness: Randomness, prompt: TokenIds
) -> Sampler:
    choice = options.get("sampler")
    if choice is not None and not isinstance(choice, str):
        if options.get("sampling") is not None and plan != Sampling(seed=plan.seed):
            raise InvalidInput(
                "a sampler function replaces the sampling plan; pass only Sampling(seed=...), "
                "which seeds step.rng"
            )
        return FunctionSampler(as_stage(choice))
    if choice is None or checks.one_of("sampler", choice, ("loom", "native")) == "loom":
        return PlanSampler(plan, model.info.vocabulary_size, model.vocabulary.piece)
    if not isinstance(model, NativeSampling):
        raise Unsupported(f"the {model.info.identity.backend} backend has no native sampler")
    if plan.temperature or plan.xtc:
        plan = msgspec.structs.replace(plan, seed=randomness.fix_seed())
    return NativeSampler(model, plan, prompt)


class NativeSampler:
    """An engine's own chain as a sampler. The state only counts draws, to notice a rewind."""

    initial = 0

    def __init__(self, model: NativeSampling, plan: Sampling, prompt: TokenIds) -> None:
        self._chain = model.sampler_chain(plan, prompt.tolist())
        self._draws = 0

    def draw(self, logits: Logits, position: Position, state: int) -> tuple[Draw, int]:
        if state != self._draws:
            raise Unsupported(
                "the native sampler drew a token that was not kept, and it cannot be rewound; "
                "start a new request, or use the default sampler"
            )
        draw = self._chain.draw(logits)
        self._draws += 1
        return draw, self._draws
