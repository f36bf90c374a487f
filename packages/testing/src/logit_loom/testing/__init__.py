"""Tiny seeded models, for testing on a real engine."""

from .tiny import FULL_KINDS, KINDS, tiny_model

__all__ = ["FULL_KINDS", "KINDS", "tiny_model"]
