"""Plans, receipts, digests, errors, cancellation and the text backend protocol."""

from .backend import (
    Allocation,
    Context,
    Draw,
    Embedding,
    Identity,
    Marker,
    ModelInfo,
    NativeSampling,
    Placement,
    Row,
    SamplerChain,
    TextModel,
    Topology,
    Vocabulary,
)
from .cancellation import CancellationToken
from .digests import digest
from .errors import (
    BackendError,
    Busy,
    CallbackError,
    Cancelled,
    Closed,
    DownloadError,
    Incompatible,
    InvalidInput,
    LoomError,
    LoomWarning,
    Poisoned,
    Unsupported,
)
from .files import file_digest
from .gguf import GgufHeader
from .prompts import Text
from .receipts import Receipt, StageRecord
from .sampling import Dry, Mirostat, Sampling, Xtc

__all__ = [
    "Allocation",
    "BackendError",
    "Busy",
    "CallbackError",
    "CancellationToken",
    "Cancelled",
    "Closed",
    "Context",
    "DownloadError",
    "Draw",
    "Dry",
    "Embedding",
    "GgufHeader",
    "Identity",
    "Incompatible",
    "InvalidInput",
    "LoomError",
    "LoomWarning",
    "Marker",
    "Mirostat",
    "ModelInfo",
    "NativeSampling",
    "Placement",
    "Poisoned",
    "Receipt",
    "Row",
    "SamplerChain",
    "Sampling",
    "StageRecord",
    "Text",
    "TextModel",
    "Topology",
    "Unsupported",
    "Vocabulary",
    "Xtc",
    "digest",
    "file_digest",
]
