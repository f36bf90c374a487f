"""Tiny seeded models, for testing on a real engine."""

from .tiny import KINDS, tiny_model

__all__ = ["KINDS", "tiny_model"]
