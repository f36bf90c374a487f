"""The files of a model, checked and identified before the engine sees them."""

import re
from pathlib import Path
from typing import NamedTuple

from logit_loom.core import GgufHeader, InvalidInput, digest, file_digest
from logit_loom.core.files import StrPath

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf", re.DOTALL)


class Source(NamedTuple):
    path: Path
    header: GgufHeader
    digest: str
    shapes: dict[str, tuple[int, ...]]
    """Of the tensors in all its parts."""


def read_source(path: StrPath) -> Source:
    header = GgufHeader(path)
    if header.get("split.count", 1) in (0, 1):
        if not header.tensors:
            raise InvalidInput(f"{header.path} holds no tensors, so it is not a model")
        return Source(header.path, header, file_digest(path), _shapes([header]))
    if not (match := _FIRST_PART.fullmatch(header.path.name)):
        raise InvalidInput(
            f"{header.path} is part of a split model; give the part named *-00001-of-*.gguf"
        )
    stem, count = match.groups()
    names = (f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1))
    parts = [GgufHeader(header.path.with_name(name)) for name in names]
    whole = digest("logit-loom/split-model/1", [file_digest(part.path) for part in parts])
    return Source(header.path, header, whole, _shapes(parts))


def _shapes(parts: list[GgufHeader]) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for part in parts for name, tensor in part.tensors.items()}
