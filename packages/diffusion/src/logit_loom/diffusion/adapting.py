"""A LoRA stack that lasts for one request."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from logit_loom.core import (
    Incompatible,
    InvalidInput,
    LoomWarning,
    Poisoned,
    Unsupported,
    checks,
    file_digest,
)
from logit_loom.core.files import StrPath

from .backend import Adaptable, ImageModel, Lora
from .receipts import LoraRecord

MAX_LORAS = 64


def as_loras(loras: Iterable[Lora | StrPath]) -> tuple[Lora, ...]:
    given = checks.sequence("loras", loras, MAX_LORAS)
    return tuple(lora if isinstance(lora, Lora) else Lora(lora) for lora in given)


def match_loras(
    what: str, wanted: Sequence[LoraRecord], offered: Iterable[Lora | StrPath]
) -> tuple[Lora, ...]:
    """The recorded stack, with its order and scales, out of files that may have moved."""
    given = [(file_digest(lora.path), lora) for lora in as_loras(offered)]
    files = {sha256: lora.path for sha256, lora in given}
    for record in wanted:
        if record.sha256 not in files:
            raise Incompatible(f"the {what} needs the LoRA whose SHA-256 is {record.sha256}")
    for sha256, lora in given:
        if not any(r.sha256 == sha256 and lora.scale in (1, r.scale) for r in wanted):
            raise Incompatible(f"the {what} was made without {lora.path} at scale {lora.scale:g}")
    return tuple(Lora(files[record.sha256], record.scale) for record in wanted)


@contextmanager
def adapted(model: ImageModel, loras: tuple[Lora, ...]) -> Iterator[tuple[LoraRecord, ...]]:
    if not loras:
        yield ()
        return
    if not isinstance(model, Adaptable):
        raise Unsupported(f"the backend {model.info.identity.backend} takes no LoRAs")
    hashes = [file_digest(lora.path) for lora in loras]
    try:
        records = []
        for lora, sha256, (tensors, used) in zip(loras, hashes, model.adapt(loras), strict=True):
            family = model.info.topology.family
            if not used:
                raise InvalidInput(f"the LoRA {lora.path} touches no tensor of this {family} model")
            if used < tensors:
                message = f"{tensors - used} of the {tensors} tensors of {lora.path} fit nothing"
                warnings.warn(f"{message} in this {family} model", LoomWarning, stacklevel=2)
            records.append(LoraRecord(sha256, lora.scale, used))
        yield tuple(records)
    finally:
        with suppress(Poisoned):  # The error that poisoned it is the one to tell.
            model.adapt(())
