"""The tokenizers that are compared, each through its quickest call for one document.

They are installed apart from the environment, which has an older tokenizers for transformers.
"""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from .. import environment
from .tokenizer_inputs import LlamaCppTokenizer, pip

Encode: TypeAlias = Callable[[str], Any]

_PINS = "gigatoken==0.10.0 awkward==2.15.1 awkward-cpp==59 tokie==0.1.4 tokenizers==1.0.0"
_THEIR_NEEDS = "importlib-metadata==10.2.0 lazy-importer==0.1.0 zipp==4.1.2"


class Files(NamedTuple):
    json: Path
    gguf: Path


class Peer(NamedTuple):
    module: str
    make: Callable[[Any, Files], Encode]
    ids: Callable[[Any], list[int]] = lambda array: list(array.tolist())
    share: float = 1
    """How much of a text it gets, and we with it. Less for one that would take minutes."""

    def prepare(self) -> Any:
        return importlib.import_module(self.module)

    def load(self, files: Files) -> Encode:
        return self.make(self.prepare(), files)


OURS = "Logit Loom"
RIVALS = {
    "gigatoken": Peer("gigatoken", lambda module, files: module.Tokenizer(files.json).encode),
    "tokenizers": Peer(
        "tokenizers",
        lambda module, files: module.Tokenizer.from_file(files.json).compile().encode,
        lambda encoding: list(encoding.ids),
    ),
    "tokie": Peer(
        "tokie",
        lambda module, files: module.Tokenizer.from_json(str(files.json)).encode,
        lambda encoding: list(encoding.ids),
    ),
    "llama.cpp": Peer("llama_cpp", lambda _, files: LlamaCppTokenizer(files.gguf), list, 1 / 25),
}
_MODULE = "logit_loom.tokenizer"
PEERS = {
    OURS: Peer(_MODULE, lambda module, files: module.Tokenizer.from_file(files.json).encode),
    f"{OURS}, from GGUF": Peer(
        _MODULE, lambda module, files: module.Tokenizer.from_file(files.gguf).encode
    ),
    **RIVALS,
}


def install() -> None:
    folder, pins = environment.VENV / "tokenizer-peers", [*_PINS.split(), *_THEIR_NEEDS.split()]
    if not (stamp := folder / "pins").exists() or stamp.read_text() != repr(pins):
        environment.say("Installing the peers (once).")
        pip("install", "--no-deps", "--upgrade", "--target", folder, *pins)
        stamp.write_text(repr(pins))
    sys.path.insert(0, str(folder))
    os.environ |= {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
