"""The reference backend: a GGUF's forward pass in float64 numpy. Start reading at forward.py."""

from .model import Reference
from .rounding import Rounding

__all__ = ["Reference", "Rounding"]
