"""The one image step, and how a run gets its first state."""

from collections.abc import Callable
from functools import partial

import numpy as np

from logit_loom.core import BackendError, InvalidInput, digest

from .backend import Branch, Evaluation, ImageModel, Shape
from .checkpoints import State
from .plans import ImagePlan
from .schedules import Schedule
from .solvers import SOLVERS, Move
from .tensors import Tensor, tensor

Denoiser = Callable[[Tensor, float, Branch], Evaluation]


def computed(what: str, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A result that came out of the model, checked as a caller's would be."""
    try:
        return tensor(what, values, shape)
    except InvalidInput as error:
        raise BackendError(f"{error}; the weights, a LoRA or the latent overflow") from None


def begin(
    model: ImageModel, shape: Shape, seed: int, schedule: Schedule, source: Tensor | None
) -> State:
    """Noise at the schedule's first level, over the source's latent if there is one."""
    clean = tensor("the start", np.zeros(shape)) if source is None else source
    sigma = np.float32(schedule.sigmas[0])
    spread = np.float32(schedule.spread or sigma)
    latent = clean * _signal(model, sigma) + model.noise(shape, seed, 0) * spread
    return State(0, computed("the first latent", latent, shape), clean)


def advance(
    model: ImageModel,
    denoiser: Denoiser,
    plan: ImagePlan,
    schedule: Schedule,
    mask: Tensor | None,
    state: State,
) -> State:
    """evaluate → guide → hold the protected cells → solve. It changes nothing that it is given."""
    assert plan.seed is not None
    done, latent, previous, origin = state
    sigma, target = map(np.float32, schedule.sigmas[done : done + 2])
    output, c_skip, c_out = denoiser(latent, float(sigma), "positive")
    negative = denoiser(latent, float(sigma), "negative").output if plan.guided else None
    with np.errstate(all="ignore"):
        if negative is not None:
            output = negative + np.float32(plan.cfg) * (output - negative)
        denoised = output * np.float32(c_out) + latent * np.float32(c_skip)
        if mask is not None and origin is not None:
            denoised = denoised * mask + origin * (1 - mask)
        denoised = computed(f"the prediction of step {done + 1}", denoised, latent.shape)
        earlier = (previous, np.float32(schedule.sigmas[done - 1])) if done else None
        noise = partial(model.noise, latent.shape, plan.seed, done + 1)
        move = Move(latent, denoised, sigma, target, earlier, noise, model.info.topology.flow)
        latent = computed(
            f"the latent of step {done + 1}", SOLVERS[plan.solver](move), latent.shape
        )
    return State(done + 1, latent, denoised, origin)


def renew(
    model: ImageModel, schedule: Schedule, state: State, share: float, seed: int, repeat: int
) -> State:
    """Swap a share of the latent's noise for fresh, at the same level.

    The noise is what the latent has over its predicted signal. Mixing it with the fresh draw as
    ``sqrt(1 - share²)`` to ``share`` keeps its variance.
    """
    sigma = np.float32(schedule.sigmas[state.step])
    # A stream of its own, or the run's own seed would bring back noise that is already in there.
    stream = int(digest("logit-loom/variation/1", [seed, state.step, repeat])[:15], 16)
    fresh = model.noise(state.latent.shape, stream, 0) * sigma
    signal = state.denoised * _signal(model, sigma)
    kept = np.float32(np.sqrt(1 - share**2))
    latent = signal + kept * (state.latent - signal) + np.float32(share) * fresh
    return state._replace(latent=computed("the varied latent", latent, latent.shape))


def _signal(model: ImageModel, sigma: np.float32) -> np.float32:
    return np.float32(1 - sigma if model.info.topology.flow else 1)
