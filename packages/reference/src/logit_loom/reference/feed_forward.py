"""Gated feed-forward networks, alone and as a mixture of experts."""

import numpy as np

from .batch import Batch
from .ops import Array, Mask, sigmoid, split
from .spec import Dense, Experts

_LEAST_TOTAL = 2.0**-14  # llama.cpp normalises the experts' weights by no less than this.


def dense(b: Batch, spec: Dense, x: Array, suffix: str = "") -> Array:
    sizes = {f"ffn_gate{suffix}": spec.width, f"ffn_up{suffix}": spec.width}
    hidden = spec.activation(*b.project(x, f"ffn_gate_up{suffix}", **sizes))
    if not suffix:
        hidden = b.site("ffn_activations", hidden)
    return b.linear(f"ffn_down{suffix}", hidden, b.spec.width)


def mixture_of_experts(b: Batch, spec: Experts, x: Array) -> Array:
    scores = spec.gating(b.site("router_logits", b.linear("ffn_gate_inp", x, spec.count)))
    chosen = choose(b, spec, scores)
    weights = np.where(chosen, scores, 0)
    if spec.normalise:
        weights /= np.maximum(weights.sum(axis=-1, keepdims=True), _LEAST_TOTAL)
    weights = b.site("expert_weights", spec.scale * weights)

    y = shared_expert(b, spec, x)
    for expert in np.flatnonzero(chosen.any(axis=0)).tolist():
        rows = np.flatnonzero(chosen[:, expert])
        output = dense(b.only(rows).member(expert, spec.count), spec.each, x[rows], "_exps")
        y[rows] += weights[rows, expert, None] * output
    return y


def choose(b: Batch, spec: Experts, scores: Array) -> Mask:
    """The best experts of the best groups. A bias sways the choice, but not the weights."""
    if b.has("exp_probs_b.bias"):
        scores = scores + b.tensor("exp_probs_b.bias", spec.count)
    if spec.groups > 1:
        two_best = np.sort(split(scores, spec.groups))[..., -2:].sum(axis=-1)
        groups = b.best("expert group", two_best, spec.groups_used)
        scores = np.where(np.repeat(groups, spec.count // spec.groups, axis=-1), scores, -np.inf)
    return b.best("expert", scores, spec.used)


def shared_expert(b: Batch, spec: Experts, x: Array) -> Array:
    if not spec.shared:
        return np.zeros_like(x)
    y = dense(b, spec.shared, x, "_shexp")
    return y * sigmoid(b.linear("ffn_gate_inp_shexp", x, 1)) if spec.shared_gated else y
