"""Looking inside a model: why it chose a token, how to change that, and how two backends differ."""

from .ablation import Sweep
from .attribution import Explanation
from .baking import Baked
from .changes import Bias, Embed
from .comparing import compare
from .comparison import Comparison
from .continuing import Continuation, SideBySide
from .inspection import Inspection
from .jobs import Job
from .lens import Lens
from .logit_lens import Trace
from .patching import Patching
from .stack import EditStack, Snapshot
from .tensor_stats import Stats
from .token_view import TokenView
from .trained import Trained

__all__ = [
    "Baked",
    "Bias",
    "Comparison",
    "Continuation",
    "EditStack",
    "Embed",
    "Explanation",
    "Inspection",
    "Job",
    "Lens",
    "Patching",
    "SideBySide",
    "Snapshot",
    "Stats",
    "Sweep",
    "TokenView",
    "Trace",
    "Trained",
    "compare",
]
