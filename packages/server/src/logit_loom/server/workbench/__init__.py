"""The lens's web page. It is given an open lens, so the server itself needs no lens installed."""

from .app import workbench

__all__ = ["workbench"]
