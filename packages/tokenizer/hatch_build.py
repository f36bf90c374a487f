"""Compile the kernel into a wheel, or carry its source into an sdist.

Run this file to rebuild the kernel of an editable install after a change to native/bpe.
"""

import hashlib
import re
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from cffi import FFI  # type: ignore[import-untyped]
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
PACKAGE = "logit_loom/tokenizer"
# An sdist has its own copy. A checkout has it at the top.
NATIVE = HERE / "bpe" if (HERE / "bpe").is_dir() else HERE.parent.parent / "native" / "bpe"
SOURCES = sorted(NATIVE.glob("*.[ch]"))


def source_digest() -> str:
    """Compiled in, so that a test can tell a stale build."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()


def compile_kernel(scratch: Path) -> Path:
    # Side by side under relative names, so that no path of this machine gets into the binary.
    for path in SOURCES:
        shutil.copy(path, scratch)
    header = (NATIVE / "bpe.h").read_text(encoding="utf-8")
    ffi = FFI()
    ffi.cdef(re.sub(r"(?m)^#.*", "", header) + "static char *const source_digest;")
    ffi.set_source(
        "_bpe",
        f'#include "bpe.h"\nstatic char *const source_digest = "{source_digest()}";',
        sources=[path.name for path in SOURCES if path.suffix == ".c"],
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-g0"],
        py_limited_api=not sysconfig.get_config_var("Py_GIL_DISABLED"),
    )
    return Path(ffi.compile(str(scratch)))


def install_in_place(kernel: Path) -> None:
    target = HERE / "src" / PACKAGE / kernel.name
    target.unlink(missing_ok=True)  # A running process may have the old one mapped.
    shutil.copy(kernel, target)


class KernelHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            build_data["force_include"] |= {str(path): f"bpe/{path.name}" for path in SOURCES}
            return
        self._scratch = tempfile.TemporaryDirectory()  # It goes when this hook does.
        kernel = compile_kernel(Path(self._scratch.name))
        if version == "editable":
            install_in_place(kernel)
            return
        build_data["force_include"][str(kernel)] = f"{PACKAGE}/{kernel.name}"
        build_data["pure_python"] = False
        build_data["infer_tag"] = True


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        install_in_place(compile_kernel(Path(folder)))
