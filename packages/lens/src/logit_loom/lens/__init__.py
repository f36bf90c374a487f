"""Looking inside a model: how two backends differ, block by block."""

from .comparing import compare
from .comparison import Comparison

__all__ = ["Comparison", "compare"]
