"""The reference backend: a GGUF's forward pass in float64 numpy. Start reading at forward.py."""

from .model import Reference
from .referee import NearCall
from .rounding import Rounding

__all__ = ["NearCall", "Reference", "Rounding"]
