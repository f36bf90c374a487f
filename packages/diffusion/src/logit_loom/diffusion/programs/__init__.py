"""Image programs: many stages as one checked job."""

from .builder import ProgramBuilder
from .forecast import Forecast
from .program import ImageProgram
from .receipts import ProgramReceipt
from .running import ProgramResult
from .stages import LoraUse

__all__ = [
    "Forecast",
    "ImageProgram",
    "LoraUse",
    "ProgramBuilder",
    "ProgramReceipt",
    "ProgramResult",
]
