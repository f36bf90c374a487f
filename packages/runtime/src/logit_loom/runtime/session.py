"""A history that stays in the model's cache between calls."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self, Unpack

from logit_loom.core import (
    Allocation,
    Busy,
    CancellationToken,
    Cancelled,
    InvalidInput,
    LoomError,
    TextModel,
)
from logit_loom.core.backend import Logits
from logit_loom.core.prompts import Prompt

from .decoder import Decoder
from .generation import Generation
from .request import Limits, Options, Request, read_cancel, read_limits, read_options
from .run import Progress, Run
from .slot import Slot
from .stream import Stream, drain
from .tokenizing import Tokenizer


class Session:
    """A context on a model, with one history. Make one with ``Loom.session``.

    It serves one caller at a time: a second thread, stream or callback gets ``Busy``.
    """

    def __init__(self, model: TextModel, tokenizer: Tokenizer, allocation: Allocation) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._decoder = Decoder(model, allocation)
        self._slot = Slot(0)
        self._lock = threading.Lock()
        self._last: Run | None = None
        self._stream: Callable[[], Stream | None] = lambda: None

    @property
    def context(self) -> int:
        """The most tokens that the history can hold."""
        return self._decoder.allocation.context

    @property
    def tokens(self) -> list[int]:
        """The history: prompts and generated tokens alike."""
        self._decoder.require_usable()
        tokens: list[int] = self._slot.history.tolist()
        return tokens

    @property
    def logits(self) -> Logits:
        """A copy of the model's logits for the next token."""
        self._decoder.require_usable()
        while (logits := self._slot.logits) is None:
            with self._claim():
                require_prompt(len(self._slot))
                self._decoder.catch_up(self._slot)
        return logits.copy()

    def replace(self, prompt: Prompt, *, cancel: CancellationToken | None = None) -> None:
        """Make ``prompt`` the history. Only what follows the common prefix is decoded.

        If cancelled, this raises ``Cancelled`` and the history is the part that was decoded, so
        the same call goes on from there. After any other error, the history is as before.
        """
        with self._claim():
            tokens = self._tokenizer.prompt(prompt)
            require_prompt(len(tokens))
            self._set_history(tokens, cancel)

    def append(self, prompt: Prompt, *, cancel: CancellationToken | None = None) -> None:
        """Add to the history, as ``replace`` would. The text is tokenized by itself."""
        with self._claim():
            before = self.tokens
            if added := self._tokenizer.prompt(prompt, after=before[-1] if before else None):
                self._set_history(before + added, cancel)

    def generate(self, **options: Unpack[Options]) -> Generation:
        """Generate from the history, and add the tokens to it."""
        return drain(self.stream(**options))

    def stream(self, **options: Unpack[Options]) -> Stream:
        """As ``generate``, one event at a time. The options are checked at once."""
        with self._claim() as claim:
            require_prompt(len(self._slot))
            request, limits = read_options(self._model, self._slot.history, options)
            return self._start(request, limits, Progress.start(request), claim)

    def resume(
        self, *, max_tokens: int | None = None, cancel: CancellationToken | None = None
    ) -> Generation:
        """Go on with the last request as if it had never stopped: same sampler, state and stops.

        After a stop sequence, only new bytes can match. After an end token, nothing follows.
        """
        with self._claim() as claim:
            limits = read_limits(max_tokens, cancel)
            if (last := self._last) is None or last.progress.length != len(self._slot):
                raise InvalidInput(
                    "there is no request to resume: none has run since the history was last set; "
                    "call generate()"
                )
            stream = self._start(last.request, limits, last.progress, claim)
        return drain(stream)

    def close(self) -> None:
        """Free the context, and cancel an open stream. A call in another thread gets ``Closed``."""
        self._decoder.close()
        if stream := self._stream():
            stream.close()

    def __enter__(self) -> Self:
        self._decoder.require_usable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _claim(self) -> Iterator[ExitStack]:
        """Have the session alone, to the end of the block unless the claim is handed on."""
        self._decoder.require_usable()
        with ExitStack() as claim:
            if not self._lock.acquire(blocking=False):
                raise Busy(
                    "this session is in use by another thread or an unfinished stream; "
                    "let that end, close the stream, or open another session"
                )
            claim.callback(self._lock.release)
            yield claim

    def _start(
        self, request: Request, limits: Limits, progress: Progress, claim: ExitStack
    ) -> Stream:
        vocabulary = self._model.vocabulary
        self._last = Run(self._decoder, vocabulary, self._slot, request, limits, progress)
        stream = Stream(self._last, claim.pop_all().close)
        self._stream = weakref.ref(stream)
        return stream

    def _complete(self, tokens: list[int], request: Request, limits: Limits) -> Stream:
        """Serve one request and close. The prompt is left for the first step to decode."""
        with self._claim() as claim:
            claim.callback(lambda: self._decoder.close())  # And keeps this session alive.
            self._slot.extend(tokens)
            return self._start(request, limits, Progress.start(request), claim)

    def _set_history(self, tokens: list[int], cancel: CancellationToken | None) -> None:
        require_room(len(tokens), self.context)
        cancel = read_cancel(cancel)
        slot, before, last = self._slot, self.tokens, self._last
        self._last = None
        try:
            slot.replace(tokens)
            finished = self._decoder.catch_up(slot, cancel)
        except LoomError:
            slot.replace(before)
            self._last = last
            raise
        except BaseException:
            slot.truncate(slot.cached)
            raise
        if not finished:
            slot.truncate(slot.cached)
            raise Cancelled(f"cancelled with {len(slot)} of {len(tokens)} tokens in the history")


def require_prompt(length: int) -> None:
    if not length:
        raise InvalidInput(
            "the prompt is empty and has no BOS token, so there is nothing to go on from; "
            "give some text, or Text('', bos=True)"
        )


def require_room(length: int, context: int) -> None:
    if length > context:
        raise InvalidInput(
            f"the prompt has {length} tokens and the context holds {context}; "
            "shorten it, or use a larger context if the model has one"
        )
