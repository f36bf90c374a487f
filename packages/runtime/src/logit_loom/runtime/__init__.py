"""The text loop: load a model, generate, fork, batch, search, checkpoint and replay."""

from .bank import Bank
from .branch import Branch
from .capture import Capture
from .checkpoint import Checkpoint
from .each import Each
from .generation import Generation
from .loom import Loom
from .replay import Difference, Replay
from .request import Options
from .scheduler import AsyncStream, Scheduler
from .scoring import Score
from .search import Candidate, beam_search, best_of, tree_search
from .session import Session
from .strategies import ban_phrases, guide, heal
from .stream import Stream

__all__ = [
    "AsyncStream",
    "Bank",
    "Branch",
    "Candidate",
    "Capture",
    "Checkpoint",
    "Difference",
    "Each",
    "Generation",
    "Loom",
    "Options",
    "Replay",
    "Scheduler",
    "Score",
    "Session",
    "Stream",
    "ban_phrases",
    "beam_search",
    "best_of",
    "guide",
    "heal",
    "tree_search",
]
