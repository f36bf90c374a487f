"""The text loop: load a model, open sessions, generate, stream, score and embed."""

from .generation import Generation
from .loom import Loom
from .request import Options
from .session import Session
from .stream import Stream

__all__ = ["Generation", "Loom", "Options", "Session", "Stream"]
