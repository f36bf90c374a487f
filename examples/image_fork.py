"""From one checkpoint of a model whose latent is the picture, what does a bias on red do?"""

import tempfile
from pathlib import Path

import numpy as np

import runbook
from logit_loom.core import Unsupported
from logit_loom.diffusion import ChannelBias, ImageCheckpoint, ImageLoom, ImagePlan

PLAN = ImagePlan(steps=12, seed=0)
FORK = 6
RED = 0


def experiment(loom: ImageLoom, plan: ImagePlan) -> runbook.Pictures:
    if not loom.info.topology.direct_rgb:
        raise Unsupported("this model has a VAE; examples/latent_transplant.py is for those")
    unbroken = loom.generate(plan, checkpoint_after=[FORK])
    with tempfile.TemporaryDirectory() as folder:
        unbroken.checkpoints[FORK].save(path := Path(folder, "fork.loom"))
        checkpoint = ImageCheckpoint.load(path)
    biased = loom.resume(checkpoint, interventions=[ChannelBias(RED, 0.15, steps=(FORK + 1,))])
    varied = loom.resume(checkpoint.vary(seed=1, noise=0.8))
    unchanged = loom.resume(checkpoint)
    gain = biased.pixels.mean(axis=(0, 1)) - unbroken.pixels.mean(axis=(0, 1))
    forks = biased, varied, unchanged
    return runbook.Pictures(
        checks={
            "unchanged_has_the_same_bits": np.array_equal(unchanged.latent, unbroken.latent),
            "bias_lifts_red_most": bool(gain[RED] > 0 and gain.argmax() == RED),
            "fresh_noise_differs": not np.array_equal(varied.pixels, unbroken.pixels),
            "forks_run_only_the_rest": {f.receipt.evaluations for f in forks}
            == {checkpoint.total - FORK},
        },
        facts={"checkpoint": checkpoint.digest, "fork": FORK, "steps": checkpoint.total},
        runs={
            "unbroken": unbroken,
            "resumed": unchanged,
            "red + 0.15": biased,
            "fresh noise": varied,
        },
    )


if __name__ == "__main__":
    runbook.image_main("image-fork", experiment, PLAN)
