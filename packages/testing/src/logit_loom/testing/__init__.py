"""Tiny seeded models for testing on a real engine, and conformance suites for backends."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.text_conformance")

from .adapters import seeded_adapter  # noqa: E402
from .flux2 import tiny_flux2, tiny_lora  # noqa: E402
from .pipelines import tiny_pipeline  # noqa: E402
from .text_conformance import TextConformance  # noqa: E402
from .tiny import FULL_KINDS, KINDS, tiny_model  # noqa: E402

__all__ = [
    "FULL_KINDS",
    "KINDS",
    "TextConformance",
    "seeded_adapter",
    "tiny_flux2",
    "tiny_lora",
    "tiny_model",
    "tiny_pipeline",
]
