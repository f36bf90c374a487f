"""The checkout's own virtual environment, in layers, each installed when a task first needs it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
STATE = ROOT / ".xtask"
VENV = STATE / "venv"
ENGINE_WHEELS = STATE / "engine"
CONSTRAINTS = ROOT / "constraints.txt"
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
ENGINE = "llama-cpp-python"

_HEARTBEAT = 30


def scripts(folder: Path) -> Path:
    return folder / ("Scripts" if os.name == "nt" else "bin")


PYTHON = scripts(VENV) / "python"


def pyproject(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))


def libraries() -> list[str]:
    """What the packages need from outside this repository, the engine included."""
    needs = {need for folder in PACKAGES for need in pyproject(folder)["project"]["dependencies"]}
    return sorted(need for need in needs if not need.startswith("logit-loom"))


def tools() -> list[str]:
    return list(pyproject(ROOT)["dependency-groups"]["dev"])


def ensure(*layers: str) -> None:
    """Bring the packages, and each named layer, up to date."""
    if not _is_current("venv", [sys.base_prefix, str(ROOT)], pinned=False):
        say(f"Making an environment in {VENV.relative_to(ROOT)} (once).")
        venv.create(VENV, clear=True, with_pip=True, symlinks=os.name != "nt")
        _mark("venv", [sys.base_prefix, str(ROOT)], pinned=False)
    inputs = [pyproject(folder) for folder in PACKAGES], tools()
    installers = {"packages": _install_packages, "engine": _install_engine, "dev": _install_tools}
    for layer in ("packages", *layers):
        key = os.environ.get("CMAKE_ARGS", "") if layer == "engine" else inputs
        if not _is_current(layer, key):
            installers[layer]()
            _mark(layer, key)


def _install_packages() -> None:
    needs = [need for need in libraries() if not need.startswith(ENGINE)]
    pip("Installing libraries", "install", "pip", *needs)
    editable = [part for folder in PACKAGES for part in ("-e", str(folder))]
    pip("Installing this checkout's packages", "install", "--no-deps", *editable)


def _install_engine() -> None:
    say(
        "llama.cpp is compiled for this machine the first time, which needs a C++ compiler and\n"
        "takes 5 to 15 minutes on two cores. pip caches the result for later checkouts."
    )
    shutil.rmtree(ENGINE_WHEELS, ignore_errors=True)
    # pip's cache knows nothing of CMAKE_ARGS, and would answer with a build made without them.
    fresh = ["--no-cache-dir"] if os.environ.get("CMAKE_ARGS") else []
    pip("Building llama.cpp", "wheel", "-v", "--no-deps", *fresh, "-w", str(ENGINE_WHEELS), ENGINE)
    (wheel,) = map(str, ENGINE_WHEELS.glob("*.whl"))
    pip("Installing llama.cpp", "install", "--no-deps", "--force-reinstall", wheel)
    pip("Installing what it needs", "install", wheel)


def _install_tools() -> None:
    pip("Installing the development tools (torch, a test oracle, is large)", "install", *tools())


def pip(doing: str, command: str, *arguments: str) -> None:
    """Run pip quietly, with a sign of life every half minute and its output if it fails."""
    say(f"{doing}...")
    began = time.monotonic()
    line = [str(PYTHON), "-m", "pip", command, "-c", str(CONSTRAINTS), *arguments]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "pip.log")
        with log.open("wb") as sink, subprocess.Popen(line, stdout=sink, stderr=sink) as process:
            while process.returncode is None:
                try:
                    process.wait(_HEARTBEAT)
                except subprocess.TimeoutExpired:
                    steps = re.findall(r"\[(\d+)/(\d+)\] ", log.read_text(errors="replace"))
                    at = f", step {steps[-1][0]} of {steps[-1][1]}" if steps else ""
                    say(f"  still at it after {time.monotonic() - began:.0f} s{at}")
        if process.returncode:
            sys.exit(f"{log.read_text(errors='replace')[-6000:]}\n{doing} failed; see above.")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _fingerprint(key: object, pinned: bool) -> str:
    return hashlib.sha256(repr((key, pinned and CONSTRAINTS.read_bytes())).encode()).hexdigest()


def _is_current(layer: str, key: object, *, pinned: bool = True) -> bool:
    stamp = VENV / f"{layer}.stamp"
    return stamp.exists() and stamp.read_text() == _fingerprint(key, pinned)


def _mark(layer: str, key: object, *, pinned: bool = True) -> None:
    (VENV / f"{layer}.stamp").write_text(_fingerprint(key, pinned))
