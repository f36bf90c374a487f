import numpy as np


def say(tokens):
    """A transform that makes the model say these tokens; for the tiny model, these bytes."""

    def script(step):
        step.logits.fill(-np.inf)
        step.logits[tokens[step.index]] = 0

    return script


def log_softmax(logits):
    wide = np.asarray(logits, np.float64)
    return wide - np.logaddexp.reduce(wide)


def drift(step):
    """A transform whose effect depends on its state and on its random numbers."""
    step.state["bias"] = step.state.get("bias", 0) + step.rng.normal(0, 0.3, step.logits.size)
    step.logits += step.state["bias"]
