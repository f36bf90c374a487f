"""The front ends: an OpenAI-compatible HTTP server and a JSON Lines worker."""

from .app import create_app
from .guards import Access
from .hosting import Server
from .settings import Settings
from .worker import Worker

__all__ = ["Access", "Server", "Settings", "Worker", "create_app"]
