"""Projected components: a safetensors file written again with a subspace taken out of matrices."""

from .manifest import ProjectionManifest
from .projecting import project, verify_projection

__all__ = ["ProjectionManifest", "project", "verify_projection"]
