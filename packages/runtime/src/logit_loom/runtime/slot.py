"""One branch's tokens, and how much of them the backend holds."""

from collections.abc import Sequence

import numpy as np

from logit_loom.core.backend import Logits
from logit_loom.transforms.ranking import TokenIds


class Slot:
    """The history is the truth. The backend's cache may lag it, and the decoder catches up.

    So a rewind, an interrupt and a failed decode all have one remedy: lower ``cached``, set
    ``ragged``, and let the next decode compute what is missing.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        """The branch's number in the backend's context."""
        self.cached = 0
        """How many leading tokens of the history the backend is known to hold."""
        self.ragged = False
        """Whether the backend may hold something after those."""
        self.closed = False
        self.logits: Logits | None = None
        """The next-token logits, if they are up to date. Never written to."""
        self.plain: int | None = None
        """The prompt's length, while the cache is that of one prompt and then single steps."""
        self._buffer = np.empty(0, np.int32)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def history(self) -> TokenIds:
        """A read-only view, in constant time. What it shows never changes afterwards."""
        view = self._buffer[: self._length]
        view.flags.writeable = False
        return view

    def extend(self, tokens: Sequence[int]) -> None:
        if not tokens:
            return
        end = self._length + len(tokens)
        if end > self._buffer.size:
            self._grow(end)
        self._buffer[self._length : end] = tokens
        self.logits = None
        self._length = end

    def take(self, token: int, logits: Logits) -> None:
        """Record one token that the backend has just decoded."""
        if self._length == self._buffer.size:
            self._grow(self._length)
        self._buffer[self._length] = token
        self.logits = None
        self._length += 1
        self.cached, self.ragged, self.logits = self._length, False, logits

    def _grow(self, spare: int) -> None:
        self._buffer = np.concatenate([self.history, np.empty(spare + 64, np.int32)])

    def truncate(self, length: int) -> None:
        if length < self._length:
            self.logits = None
            self.forget(length)
            # With no room to spare, `extend` moves to a new buffer and old views stay true.
            self._buffer, self._length = self._buffer[:length], length

    def replace(self, tokens: Sequence[int]) -> None:
        """Set the history, keeping the cache of the prefix that it has in common."""
        self.truncate(self.shared(tokens))
        self.extend(tokens[self._length :])

    def shared(self, tokens: Sequence[int]) -> int:
        """How many leading tokens the history has in common with these."""
        common = min(len(tokens), self._length)
        (different,) = (self._buffer[:common] != tokens[:common]).nonzero()
        return int(different[0]) if different.size else common

    def assume(self, history: TokenIds, logits: Logits | None) -> None:
        """Take on another's history, with nothing cached. The memory is shared until it grows."""
        self.cached, self.ragged, self.plain, self.logits = 0, True, None, None
        self._buffer, self._length = history, len(history)
        self.logits = logits

    def forget(self, length: int) -> None:
        """Count on the backend for no more than ``length`` tokens."""
        if length < self.cached:
            self.ragged, self.cached, self.plain = True, length, None
