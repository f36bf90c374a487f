"""Tiny seeded models for testing on a real engine, and conformance suites for backends."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.text_conformance")

from .text_conformance import TextConformance  # noqa: E402
from .tiny import FULL_KINDS, KINDS, tiny_model  # noqa: E402

__all__ = ["FULL_KINDS", "KINDS", "TextConformance", "tiny_model"]
