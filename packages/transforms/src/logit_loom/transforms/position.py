"""Where a generation stands, and the random numbers that belong to that place."""

import hashlib
import secrets
import struct
from typing import NamedTuple

import numpy as np

from .ranking import TokenIds


class Randomness:
    """Random numbers that are addressed, not consumed.

    Each is a hash of the seed, the stream, the number of tokens so far and its purpose. There is
    no generator state to save, and no draw can shift another.
    """

    def __init__(self, seed: int | None = None, stream: int = 0) -> None:
        self.seed = seed
        """None until a draw needs one, so that a receipt names only a seed that mattered."""
        self.stream = stream

    def fix_seed(self) -> int:
        if self.seed is None:
            self.seed = secrets.randbits(48)
        return self.seed

    def bits(self, length: int, purpose: str) -> bytes:
        address = struct.pack("<3Q", self.fix_seed(), self.stream, length) + purpose.encode()
        return hashlib.blake2b(address, person=b"logit-loom/draw1").digest()


class Position(NamedTuple):
    """The place of the next token."""

    history: TokenIds
    prompt_length: int
    randomness: Randomness

    def uniform(self, purpose: str) -> float:
        """A number in [0, 1)."""
        bits = self.randomness.bits(len(self.history), purpose)
        return (int.from_bytes(bits[:8], "little") >> 11) / 2**53

    def generator(self, purpose: str) -> np.random.Generator:
        bits = self.randomness.bits(len(self.history), purpose)
        return np.random.Generator(np.random.Philox(key=int.from_bytes(bits[:16], "little")))
