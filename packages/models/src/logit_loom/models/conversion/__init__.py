"""From a Hugging Face safetensors folder to a GGUF, without torch."""

from .converter import convert

__all__ = ["convert"]
