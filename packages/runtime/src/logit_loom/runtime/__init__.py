"""The text loop: load a model, generate, fork, batch, search, checkpoint and replay."""

from .attempts import Attempt, Attempts
from .bank import Bank
from .branch import Branch
from .capture import Capture
from .checkpoint import Checkpoint
from .drafters import DraftFunction, DraftModel, Eagle3, Mtp, PromptLookup
from .each import Each
from .generation import Generation
from .loom import Loom
from .plans import CapturePlan, Chat, TextPlan, VectorFile
from .replay import Difference, Replay
from .replies import Reply, ToolCall
from .request import Options
from .running import PlanResult
from .scheduler import AsyncStream, Scheduler
from .scoring import Score
from .search import Candidate, beam_search, best_of, tree_search
from .session import Session
from .strategies import ban_phrases, guide, heal
from .stream import Stream

__all__ = [
    "AsyncStream",
    "Attempt",
    "Attempts",
    "Bank",
    "Branch",
    "Candidate",
    "Capture",
    "CapturePlan",
    "Chat",
    "Checkpoint",
    "Difference",
    "DraftFunction",
    "DraftModel",
    "Each",
    "Eagle3",
    "Generation",
    "Loom",
    "Mtp",
    "Options",
    "PlanResult",
    "PromptLookup",
    "Replay",
    "Reply",
    "Scheduler",
    "Score",
    "Session",
    "Stream",
    "TextPlan",
    "ToolCall",
    "VectorFile",
    "ban_phrases",
    "beam_search",
    "best_of",
    "guide",
    "heal",
    "tree_search",
]
