"""The Hugging Face diffusers image backend."""

from .model import Diffusers

__all__ = ["Diffusers"]
