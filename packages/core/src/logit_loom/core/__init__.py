"""Plans, receipts, digests, errors, cancellation and the text backend protocol."""

from .backend import (
    AdaptableContext,
    Adapters,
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
    Tap,
    TappableContext,
    TextModel,
    Vocabulary,
)
from .cancellation import CancellationToken
from .digests import digest
from .edits import Add, Apply, Lora, ProjectOut, Replace, Scale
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
from .sites import Site, Topology, group_sites
from .statistics import Statistics
from .vectors import ControlVector, SteeringVector

__all__ = [
    "AdaptableContext",
    "Adapters",
    "Add",
    "Allocation",
    "Apply",
    "BackendError",
    "Busy",
    "CallbackError",
    "CancellationToken",
    "Cancelled",
    "Closed",
    "Context",
    "ControlVector",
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
    "Lora",
    "Marker",
    "Mirostat",
    "ModelInfo",
    "NativeSampling",
    "Placement",
    "Poisoned",
    "ProjectOut",
    "Receipt",
    "Replace",
    "Row",
    "SamplerChain",
    "Sampling",
    "Scale",
    "Site",
    "StageRecord",
    "Statistics",
    "SteeringVector",
    "Tap",
    "TappableContext",
    "Text",
    "TextModel",
    "Topology",
    "Unsupported",
    "Vocabulary",
    "Xtc",
    "digest",
    "file_digest",
    "group_sites",
]
