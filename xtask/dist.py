"""Build the distributions, and check that they work as users will install them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from logit_loom.testing import tiny_flux2

from .environment import PACKAGES, ROOT, pyproject, say, scripts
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
    """Install each wheel alone outside the checkout and import it; then generate with some."""
    with tempfile.TemporaryDirectory() as name:
        outside = Path(name)
        build(wheels := outside / "wheels")
        for folder in PACKAGES:
            venv.create(place := outside / folder.name, symlinks=os.name != "nt")
            _install(name := pyproject(folder)["project"]["name"], place, wheels)
            if folder.name == "testing":  # One of its modules belongs to an extra.
                _run(
                    scripts(place) / "python", "-I", "-c", "import logit_loom.testing", cwd=outside
                )
                _install(f"{name}[image]", place, wheels)
            importing = _IMPORT_ALL, f"logit_loom.{folder.name}"
            _run(scripts(place) / "python", "-I", "-c", *importing, cwd=outside)
            say(f"{name} installs alone and imports")
        _generate(outside / "cli", wheels)


def _generate(place: Path, wheels: Path) -> None:
    loom = scripts(place) / "loom"
    text = _run(loom, "run", small_model(), "The capital of France is", "-n", "4", cwd=place)
    if "Paris" not in text:
        sys.exit(f"the installed command generated {text!r}")
    say(f"the installed command generated {text.strip()!r}")

    files = tiny_flux2(place / "flux2")
    model = files["path"], "--tae", files["tae"]
    image = (
        loom,
        "image",
        *model,
        "a fox",
        "--width=32",
        "--height=32",
        "--steps=2",
        "-o",
        "fox.png",
    )
    if "logit-loom[sdcpp]" not in (refusal := _run(*image, cwd=place, status=2)):
        sys.exit(f"without its extra, `loom image` said {refusal!r}")
    _install("logit-loom[sdcpp]", place, wheels)
    _run(*image, cwd=place)
    _run(loom, "replay", "fox.png", "--model", *model, cwd=place)
    say("with its extra, the installed command made a picture and replayed it")


def _install(requirement: str, place: Path, wheels: Path) -> None:
    """Install our wheels with pip. The libraries that they declare, and only those, are linked in
    from this environment, where pip finds them: copying torch and the rest would take minutes."""
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(place)}))
    for library in _libraries(Requirement(requirement), set()):
        for top in {file.parts[0] for file in library.files or ()} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(Path(str(library.locate_file(top))))
    # With no index, a name of ours can only be our own build.
    install = ["install", "--no-index", "--no-compile", "--find-links", str(wheels), requirement]
    _run(sys.executable, "-m", "pip", "--python", scripts(place) / "python", *install)


def _libraries(requirement: Requirement, seen: set[str]) -> Iterator[metadata.Distribution]:
    """All that a requirement brings from outside this repository."""
    found = metadata.distribution(requirement.name)
    if not found.name.startswith("logit-loom"):
        yield found
    extras = ("", *requirement.extras)
    for need in map(Requirement, found.requires or ()):
        wanted = not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras)
        if wanted and str(need) not in seen:
            seen.add(str(need))
            yield from _libraries(need, seen)


def _run(*command: str | Path, cwd: Path = ROOT, status: int = 0) -> str:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {' '.join(map(str, command))}")
    return done.stderr if status else done.stdout


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        shutil.rmtree(ROOT / "dist", ignore_errors=True)
        build(ROOT / "dist")
