"""Activation programs: reading and editing the hidden states of an image model."""

from .captured import Activations
from .operations import AddVector, Capture, RemoveProjection, ScaleBlock, Transplant

__all__ = ["Activations", "AddVector", "Capture", "RemoveProjection", "ScaleBlock", "Transplant"]
