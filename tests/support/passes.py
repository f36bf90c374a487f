"""Logits by the runtime's public calls, to hold the lens against."""

import numpy as np

PROMPT = "Why this token?"


def logits_after(loom, tokens, *edits, **options):
    with loom.session(context=len(tokens), **options) as session, session.steer(*edits):
        session.replace(tokens)
        return session.logits.astype(np.float64)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def direction(seed, width=64):
    return np.random.default_rng(seed).normal(size=width)
