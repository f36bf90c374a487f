"""Build the distributions, and check that they work as users will install them."""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from . import environment
from .environment import ENGINE_WHEELS, PACKAGES, ROOT, pyproject, say, scripts
from .small_model import small_model

# Imports every module of a package, so that an undeclared dependency cannot hide behind a lazy one.
_IMPORT_ALL = """
import importlib, importlib.resources, pkgutil, sys
package = importlib.import_module(sys.argv[1])
assert package.__file__.startswith(sys.prefix), package.__file__
assert importlib.resources.files(package).joinpath("py.typed").is_file()
assert sys.modules["logit_loom"].__file__ is None, "logit_loom must stay a namespace"
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
for name in package.__all__:
    getattr(package, name)
"""


def build(target: Path) -> None:
    """Build each sdist, and each wheel from its sdist."""
    for folder in PACKAGES:
        _run(sys.executable, "-m", "build", "--no-isolation", "--outdir", target, folder)
        say(f"built {pyproject(folder)['project']['name']}")


def check() -> None:
    """Install each wheel alone outside the checkout and import it; then generate with one."""
    model = small_model()
    with tempfile.TemporaryDirectory() as name:
        outside = Path(name)
        build(wheels := outside / "wheels")
        # With every wheel in one folder and no index, a name of ours can only be our own build.
        fetch = ["-w", str(wheels), *map(str, ENGINE_WHEELS.glob("*.whl"))]
        environment.pip("Collecting dependencies", "wheel", *fetch, *environment.libraries())
        for folder in PACKAGES:
            venv.create(place := outside / folder.name, symlinks=os.name != "nt")
            python, name = scripts(place) / "python", pyproject(folder)["project"]["name"]
            install = ["install", "--no-index", "--no-compile", "--find-links", str(wheels), name]
            _run(sys.executable, "-m", "pip", "--python", python, *install)
            _run(python, "-I", "-c", _IMPORT_ALL, f"logit_loom.{folder.name}", cwd=outside)
            say(f"{name} installs alone and imports")
        loom = scripts(outside / "cli") / "loom"
        text = _run(loom, "run", model, "The capital of France is", "-n", "4", cwd=outside)
    if "Paris" not in text:
        sys.exit(f"the installed command generated {text!r}")
    say(f"the installed command generated {text.strip()!r}")


def _run(*command: str | Path, cwd: Path = ROOT) -> str:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {' '.join(map(str, command))}")
    return done.stdout


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        shutil.rmtree(ROOT / "dist", ignore_errors=True)
        build(ROOT / "dist")
