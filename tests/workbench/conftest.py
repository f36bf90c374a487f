import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from logit_loom.lens import Lens
from logit_loom.server import Access, Server
from logit_loom.server.workbench import workbench

QUIET = "gpu", "quic", "background-networking", "component-update", "sync"


def find_chromium():
    names = os.environ.get("LOGIT_LOOM_CHROMIUM"), "chromium", "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, filter(None, names))), None)


def install_chromium():
    """Debian's package, where that needs no password: as in a container for CI."""
    if shutil.which("apt-get") and os.geteuid() == 0:
        variables = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update", "-qq"], env=variables)
        install = ["apt-get", "install", "-y", "-qq", "--no-install-recommends"]
        subprocess.run([*install, "chromium", "fonts-dejavu-core"], env=variables)
    return find_chromium()


@pytest.fixture(scope="module")
def browser():
    if not (path := find_chromium() or install_chromium()):
        pytest.fail("these tests need Chromium: install it, or name it in $LOGIT_LOOM_CHROMIUM")
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in QUIET]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def serve():
    """``serve(path)`` gives a lens and the address of its page."""
    with ExitStack() as stack:

        def serve(path):
            lens = stack.enter_context(Lens.open(path, device="cpu", threads=1))
            return lens, stack.enter_context(Server(workbench(lens), Access(port=0), drain=1)).url

        yield serve
