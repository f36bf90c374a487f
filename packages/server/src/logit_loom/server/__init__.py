"""The front ends: an OpenAI-compatible HTTP server and a JSON Lines worker."""

from .guards import Access
from .hosting import Server

__all__ = ["Access", "Server"]
