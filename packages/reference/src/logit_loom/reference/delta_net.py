"""The gated delta net (arXiv:2412.06464): a fixed-size associative memory in place of a cache."""

import numpy as np

from .batch import Batch, per_branch
from .ops import Array, flat, l2_norm, sigmoid, silu, softplus, split
from .spec import DeltaNet


def delta_net(b: Batch, spec: DeltaNet, x: Array) -> Array:
    keys, values = spec.key_heads * spec.size, spec.heads * spec.size
    qkv, gate = b.project(x, "attn_qkv_gate", attn_qkv=2 * keys + values, attn_gate=values)
    beta, alpha = b.project(x, "ssm_beta_alpha", ssm_beta=spec.heads, ssm_alpha=spec.heads)

    qkv = silu(convolve(b, "ssm_conv1d", qkv, spec.kernel))
    q, k, v = np.split(qkv, [keys, 2 * keys], axis=-1)
    key_head = np.arange(spec.heads) % spec.key_heads
    q = l2_norm(split(q, spec.key_heads), b.spec.epsilon)[:, key_head] / np.sqrt(spec.size)
    k = l2_norm(split(k, spec.key_heads), b.spec.epsilon)[:, key_head]
    step = softplus(alpha + b.tensor("ssm_dt.bias", spec.heads))
    decay = np.exp(step * b.tensor("ssm_a", spec.heads))

    heads = delta_rule(b, q, k, split(v, spec.heads), decay, sigmoid(beta))
    heads = b.norm("ssm_norm", heads) * spec.gate(split(gate, spec.heads))
    return b.linear("ssm_out", flat(b.site("head_output", heads)), b.spec.width)


@per_branch
def delta_rule(b: Batch, q: Array, k: Array, v: Array, decay: Array, rate: Array) -> Array:
    """Each token fades the state, moves what it holds for the key towards the value, and reads."""
    _, heads, size = v.shape
    state, read = b.recall("state", heads, size, size), np.empty_like(v)
    for t in range(len(v)):
        state = state * decay[t, :, None, None]
        error = v[t] - np.einsum("hvk,hk->hv", state, k[t])
        state = state + np.einsum("h,hv,hk->hvk", rate[t], error, k[t])
        read[t] = np.einsum("hvk,hk->hv", state, q[t])
        state = b.stored_state(t, state)
    b.keep("state", state)
    return read


@per_branch
def convolve(b: Batch, name: str, x: Array, taps: int, spacing: int = 1) -> Array:
    """Filter each channel over time, causally."""
    (rows, channels), reach = x.shape, (taps - 1) * spacing
    kernel = b.tensor(f"{name}.weight", channels, taps)
    past = np.concatenate([b.recall(name, reach, channels), x])
    b.keep(name, past[rows:].copy())
    return sum((past[n * spacing :][:rows] * kernel[:, n] for n in range(taps)), np.zeros_like(x))
