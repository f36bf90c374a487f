"""Indexed sparse attention: a cheap score decides which pools of positions are attended to."""

import numpy as np

from .batch import Batch
from .ops import Array, Mask, relu, split
from .rope import rotate
from .spec import Indexer, Rope


def indexed(b: Batch, spec: Indexer, rope: Rope, x: Array) -> Mask:
    """[rows, positions] of one branch: each row's best whole pools, and all that follows them."""
    q = split(b.linear("indexer.q_proj", x, spec.heads * spec.size), spec.heads)
    q = rotate(b, rope, b.norm("indexer.q_norm", q), b.positions)
    keys = b.cache("index keys", b.linear("indexer.k_proj", x, spec.size))
    scores = relu(q @ pooled(b, spec, rope, keys).T).sum(axis=1)

    whole = np.arange(scores.shape[1]) < (b.positions[:, None] + 1) // spec.pool
    kept = b.best("pool", np.where(whole, scores, -np.inf), spec.pools_kept) | ~whole
    return np.repeat(kept, spec.pool, axis=1)[:, : len(keys)]


def pooled(b: Batch, spec: Indexer, rope: Rope, keys: Array) -> Array:
    """A pool's key is the mean of its members', normalised, and placed at the first of them."""
    starts = np.arange(0, len(keys), spec.pool)
    means = b.norm("indexer.k_norm", np.add.reduceat(keys, starts) / spec.pool)
    return b.cached("pooled index keys", starts, rotate(b, rope, means[:, None], starts)[:, 0])
