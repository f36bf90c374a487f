"""Per-layer embeddings: a large table, addressed by hashes of the latest tokens."""

import numpy as np

from .batch import Batch, per_branch
from .delta_net import convolve
from .ops import Array, Ints, flat, sigmoid, signed_root, silu, split
from .spec import Ngrams


def ngram_embedding(b: Batch, spec: Ngrams, x: Array, tokens: Ints) -> Array:
    """What to add to the streams: each takes the value as far as it agrees with the key."""
    _, streams, width = x.shape
    found = flat(embeddings(b, spec, tokens))
    key = split(b.linear("ple_key", found, streams * width), streams)
    key = b.norm("ple_norm_key", key, each=True)
    query = b.norm("ple_norm_query", x, each=True)
    agreement = np.sum(key * query, axis=-1, keepdims=True) / np.sqrt(width)
    value = sigmoid(signed_root(agreement)) * b.linear("ple_value", found, width)[:, None]

    normed = flat(b.norm("ple_norm_conv", value, each=True))
    smoothed = convolve(b, "ple_conv1d", normed, spec.kernel, len(spec.multipliers))
    return value + split(silu(smoothed), streams)


@per_branch
def embeddings(b: Batch, spec: Ngrams, tokens: Ints) -> Array:
    """[rows, heads, size]."""
    history, longest = b.log("tokens", tokens).tolist(), len(spec.multipliers)
    latest = (history[max(end - longest, 0) : end] for end in b.positions + 1)
    rows = np.array([table_rows(spec, ngram[::-1]) for ngram in latest])
    length = max(first + count for first, count in spec.ranges)
    return b.in_block(None).look_up("per_layer_token_embd", rows, length, spec.size)


def table_rows(spec: Ngrams, newest_first: list[int]) -> list[int]:
    """One row for each head. From a boundary back, as before the start, all reads as boundary."""
    ngram = newest_first + [spec.boundary] * len(spec.multipliers)
    heads_each = len(spec.ranges) // (len(spec.multipliers) - 1)
    mixed, hashes = ngram[0] * spec.multipliers[0], []
    for back, multiplier in enumerate(spec.multipliers[1:], 1):
        mixed ^= multiplier * (spec.boundary if spec.boundary in ngram[1:back] else ngram[back])
        hashes += [mixed % 2**64] * heads_each
    return [first + h % count for h, (first, count) in zip(hashes, spec.ranges, strict=True)]
