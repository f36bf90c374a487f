"""Arrays in a safetensors file, under a document that holds their digests."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from .digests import digest
from .documents import Document
from .errors import Incompatible, InvalidInput
from .files import StrPath, atomic_write, reading

_KEY = "logit-loom"


class TensorHeader(Document, frozen=True, kw_only=True):
    tensors: dict[str, str]
    """The digest of each tensor, which brings them under this header's own."""


H = TypeVar("H", bound=TensorHeader)


def tensor_digests(tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {
        name: digest(f"logit-loom/tensor/1/{tensor.dtype.name}/{list(tensor.shape)}", tensor)
        for name, tensor in tensors.items()
    }


def save_tensors(path: StrPath, header: TensorHeader, tensors: Mapping[str, np.ndarray]) -> None:
    from safetensors.numpy import save

    dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    with atomic_write(path) as temporary:
        temporary.write_bytes(save(dense, {_KEY: header.to_json()}))


def load_tensors(path: StrPath, kind: type[H]) -> tuple[H, dict[str, np.ndarray]]:
    from safetensors import SafetensorError, safe_open

    try:
        with reading(path) as file, safe_open(file, "np") as stored:
            if _KEY not in (metadata := stored.metadata() or {}):
                raise InvalidInput(f"{file} is a safetensors file, but not a {kind.FORMAT}")
            header = kind.from_json(metadata[_KEY])
            tensors = {name: stored.get_tensor(name) for name in header.tensors}
    except (SafetensorError, TypeError, AttributeError) as error:
        raise InvalidInput(
            f"{path} is truncated, damaged or not a {kind.FORMAT}: {error}"
        ) from None
    for name, found in tensor_digests(tensors).items():
        if found != header.tensors[name]:
            raise Incompatible(f"{path} is damaged: its tensor {name} does not match its digest")
    return header, tensors
