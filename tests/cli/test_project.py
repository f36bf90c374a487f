"""``loom models project`` and ``verify-projection``."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from logit_loom.diffusion import ProjectionManifest
from tests.cli.test_image import loom  # noqa: F401 - the command in this process

PROJECT = "models", "project", "in", "out", "--basis", "u.npy"
VERIFY = "models", "verify-projection", "in", "out"


@pytest.fixture
def command(loom):  # noqa: F811
    save_file({name: np.ones((2, 3), np.float16) for name in ("a.w", "b.w", "c")}, "in")
    np.save("u.npy", [[0.0], [1.0], [0.0]])
    return loom


def test_project_then_verify(command):
    arguments = *PROJECT, "--tensors", "*.w", "--side", "right", "--strength", -0.5
    out, err = command(*arguments)
    assert (out, "b.w: 2 of 6 values changed" in err) == ("out\n", True)
    rows = {name: weight[0].tolist() for name, weight in load_file("out").items()}
    assert rows == {"a.w": [1, 1.5, 1], "b.w": [1, 1.5, 1], "c": [1, 1, 1]}
    assert "never replaced" in command(*arguments, status=2).err
    assert command(*VERIFY).out == "verified  out\n"
    Path("out").write_bytes(Path("in").read_bytes())
    assert "not the manifest's output" in command(*VERIFY, status=1).err


def test_json_and_a_manifest_elsewhere(command):
    more = "--manifest", "m.json", "--json"
    out, _ = command(*PROJECT, "--tensors", "a.w", "--tensors", "c", "--side", "right", *more)
    result = json.loads(out)
    assert result["plan"] == {"tensors": ["a.w", "c"], "side": "right", "strength": 1}
    assert result["digest"] == ProjectionManifest.load(result["manifest"]).digest
    assert command(*VERIFY, *more).out == out
    assert "out.projection.json does not exist" in command(*VERIFY, status=2).err


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setattr("logit_loom.cli.project.find_spec", lambda _: None)
    assert "logit-loom-diffusion" in command(*VERIFY, status=2).err
