"""The two kinds of noise schedule that diffusers' models are trained on."""

import math
from typing import Any

import numpy as np

import diffusers
from logit_loom.core import Unsupported
from logit_loom.diffusion import Schedule

SCHEDULES = ("karras", "exponential")


def _overrides(name: str | None) -> dict[str, bool]:
    kinds = (*SCHEDULES, "beta")
    return {} if name is None else {f"use_{kind}_sigmas": kind == name for kind in kinds}


class Betas:
    """A model trained on discrete timesteps, seen in terms of sigma, whatever its own scheduler."""

    def __init__(self, config: dict[str, Any]) -> None:
        if "beta_schedule" not in config:
            raise Unsupported(f"the scheduler {config.get('_class_name')} has no beta schedule")
        self._config = config | {"final_sigmas_type": "zero", "timestep_type": "discrete"}
        scheduler = self._scheduler(None)
        self._prediction = scheduler.config.prediction_type
        if self._prediction not in ("epsilon", "v_prediction", "sample"):
            raise Unsupported(f"the prediction type {self._prediction!r} is not known")
        alphas = scheduler.alphas_cumprod
        self._trained = (((1 - alphas) / alphas) ** 0.5).numpy()

    def schedule(self, name: str | None, steps: int) -> Schedule:
        scheduler = self._scheduler(name)
        scheduler.set_timesteps(steps)
        return Schedule(scheduler.sigmas.tolist(), float(scheduler.init_noise_sigma))

    def timestep(self, sigma: float) -> float:
        return float(np.interp(sigma, self._trained, np.arange(len(self._trained))))

    def scalings(self, sigma: float) -> tuple[float, float, float]:
        """c_in, c_skip and c_out."""
        c_in = 1 / math.sqrt(sigma**2 + 1)
        if self._prediction == "v_prediction":
            return c_in, c_in**2, -sigma * c_in
        return (c_in, 1.0, -sigma) if self._prediction == "epsilon" else (c_in, 0.0, 1.0)

    def _scheduler(self, name: str | None) -> Any:
        return diffusers.EulerDiscreteScheduler.from_config(self._config | _overrides(name))


def flow_schedule(config: dict[str, Any], name: str | None, steps: int, shift: float) -> Schedule:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(config | _overrides(name))
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)
    return Schedule(scheduler.sigmas.tolist())
