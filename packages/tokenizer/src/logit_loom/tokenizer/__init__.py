"""Exact byte-level BPE from a GGUF, a tokenizer.json or a tiktoken rank file."""

from .chunking import Chunk
from .qualification import Mismatch, Qualification
from .tokenizer import Tokenizer

__all__ = ["Chunk", "Mismatch", "Qualification", "Tokenizer"]
