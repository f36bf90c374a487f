"""The llama.cpp text backend, on llama-cpp-python's low-level binding."""

from .model import LlamaCpp

__all__ = ["LlamaCpp"]
