"""What a model computes, as data. architectures.py reads one of these from a file's metadata."""

from collections.abc import Callable
from dataclasses import dataclass

from .ops import Array, softmax, swiglu


@dataclass(frozen=True)
class Rope:
    size: int
    """How many leading values of a head are rotated."""
    base: float
    adjacent: bool
    """Whether a pair is two neighbours, or one value from each half."""
    stretch: float
    """How many times slower than in training the pairs turn."""
    yarn: bool
    magnitude: float
    original_context: int
    still: tuple[int, ...] = ()
    """The pairs that text leaves unturned, in a rope that has several axes."""


@dataclass(frozen=True)
class Indexer:
    """Picks the positions that sparse attention may see, in pools of neighbours."""

    heads: int
    size: int
    pool: int
    pools_kept: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    size: int
    rope: Rope
    scale: float
    window: int = 0
    cap: float = 0.0
    qk_norm: bool = False
    sinks: bool = False
    gated: bool = False
    indexer: Indexer | None = None


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    plain_size: int
    """The part of a query or key that is not rotated."""
    value_size: int
    rank: int
    query_rank: int
    """0 if queries are projected in one step."""
    rope: Rope
    scale: float
    temperature: float
    """How fast queries grow with the logarithm of the position, counted in periods."""
    temperature_period: int


@dataclass(frozen=True)
class DeltaNet:
    heads: int
    key_heads: int
    size: int
    kernel: int
    gate: Callable[[Array], Array]


@dataclass(frozen=True)
class Dense:
    width: int
    activation: Callable[[Array, Array], Array] = swiglu


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    each: Dense
    groups: int
    groups_used: int
    gating: Callable[[Array], Array] = softmax
    normalise: bool = True
    scale: float = 1.0
    shared: Dense | None = None
    shared_gated: bool = False


@dataclass(frozen=True)
class Ngrams:
    """Per-layer embeddings: table rows found by hashing the last few tokens."""

    multipliers: tuple[int, ...]
    """One for each token of the longest n-gram, the newest first."""
    ranges: tuple[tuple[int, int], ...]
    """Each head's first row and number of rows. The heads of 2-grams come first."""
    size: int
    kernel: int
    boundary: int
    """The token that no n-gram reaches across."""


@dataclass(frozen=True)
class Streams:
    """Hyper-connections: several residual streams in place of one."""

    count: int
    rank: int


@dataclass(frozen=True)
class Block:
    mixer: Attention | LatentAttention | DeltaNet
    ffn: Dense | Experts
    ngrams: Ngrams | None = None


@dataclass(frozen=True)
class Spec:
    width: int
    vocabulary_size: int
    epsilon: float
    blocks: tuple[Block, ...]
    embedding_scale: float = 1.0
    logit_cap: float = 0.0
    ffn_norm: str = "ffn_norm"
    """What the file calls the norm before the FFN."""
    post_norms: bool = False
    """Whether what a sublayer adds to the residual is normalised too."""
    streams: Streams | None = None
