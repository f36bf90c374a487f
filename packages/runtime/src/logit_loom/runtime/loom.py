"""A loaded model, and everything that can be done with one in a single call."""

import inspect
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, Self, SupportsIndex, Unpack, get_args

import numpy as np
from numpy.typing import NDArray

from logit_loom.core import (
    Allocation,
    BackendError,
    CancellationToken,
    Cancelled,
    Closed,
    Embedding,
    InvalidInput,
    ModelInfo,
    Text,
    TextModel,
    Unsupported,
    checks,
)
from logit_loom.core.backend import Logits, Pooling
from logit_loom.core.files import StrPath
from logit_loom.core.prompts import Prompt
from logit_loom.transforms.ranking import log_normaliser

from .backends import find_backend
from .decoder import Decoder
from .generation import Generation
from .request import Options, read_cancel, read_options
from .session import Session, require_prompt, require_room
from .slot import Slot
from .stream import Stream, drain
from .tokenizing import Tokenizer

DEFAULT_CONTEXT = 4096
DEFAULT_BATCH = 256
MAX_TEXTS = 2**24


class Loom:
    """A model. Its sessions share one copy of the weights, and any thread may call it.

    ``Loom(backend)`` takes over a loaded backend, and closes it when it closes.
    """

    def __init__(self, backend: TextModel) -> None:
        if not isinstance(backend, TextModel):
            raise InvalidInput(
                f"{checks.show(backend)} is not a text backend; for a file, use Loom.load(path)"
            )
        self._backend = backend
        self._tokenizer: Tokenizer | None = Tokenizer(backend)
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._lock = threading.Lock()

    @classmethod
    def load(cls, path: StrPath, *, backend: str = "llamacpp", **options: Any) -> Self:
        """Load a model file. ``options`` are the backend's, such as ``device`` and ``threads``."""
        load = find_backend(backend).load
        try:
            inspect.signature(load).bind(path, **options)
        except TypeError as error:
            raise InvalidInput(f"the {backend} backend's load() {error}") from None
        return cls(load(path, **options))

    @property
    def backend(self) -> TextModel:
        """The way down, to contexts and the vocabulary."""
        return self._backend

    @property
    def info(self) -> ModelInfo:
        return self._backend.info

    @property
    def _text(self) -> Tokenizer:
        if self._tokenizer is None:
            raise Closed("this Loom is closed; load the model again")
        return self._tokenizer

    def tokenize(
        self, text: str | bytes, *, add_bos: bool = False, special: bool = False
    ) -> list[int]:
        """With ``special``, the spelling of a control token becomes that token."""
        return self._text.encode(checks.utf8("the text", text), special=special, bos=add_bos)

    def detokenize(self, tokens: Iterable[SupportsIndex]) -> bytes:
        """The tokens' exact bytes. A control token gives its spelling."""
        checked = checks.token_ids("tokens", tokens, self.info.vocabulary_size)
        return b"".join(map(self._text.vocabulary.piece, checked))

    def chat_tokens(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final: bool = False,
        generation_prompt: bool = True,
    ) -> list[int]:
        """Render messages with the model's chat template, or with the Jinja source ``template``.

        The result ends where the assistant's reply begins; with ``continue_final``, at the end of
        the last message's text; with ``generation_prompt=False``, after the last message. Text in
        a message stays text, unless it is given as ``Text(..., special=True)``.
        """
        from .chat import chat_tokens  # Jinja is slow to import.

        return chat_tokens(
            self._text, messages, tools, template, variables, continue_final, generation_prompt
        )

    def session(self, *, context: int | None = None, batch: int = DEFAULT_BATCH) -> Session:
        """Open a session of ``context`` tokens: 4,096 by default, or what the model has if less.

        A prompt is decoded ``batch`` tokens at a time, and can be cancelled between them.
        """
        if context is None:
            context = min(DEFAULT_CONTEXT, self.info.trained_context)
        session = Session(self._backend, self._text, Allocation(context, batch=batch))
        with self._lock:
            self._sessions.add(session)
        return session

    def complete(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Generate from a prompt in a context of its own, so that no earlier call affects it.

        The context has room for ``max_tokens``, or without that for 4,096, if the model does.
        """
        return drain(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """As ``complete``, one event at a time. The prompt and options are checked at once."""
        tokens = self._prompt(prompt)
        request, limits = read_options(self._backend, np.array(tokens, np.int32), options)
        room = DEFAULT_CONTEXT if limits.max_tokens is None else limits.max_tokens
        session = self.session(context=min(len(tokens) + room, self.info.trained_context))
        return session._complete(tokens, request, limits)

    def score(
        self, prompt: Prompt, *, cancel: CancellationToken | None = None
    ) -> NDArray[np.float64]:
        """The log-probability of each token after the first, given those before it."""
        tokens, cancel = self._prompt(prompt), read_cancel(cancel)
        scores = np.empty(len(tokens) - 1)

        def note(position: int, logits: Logits) -> None:
            scores[position] = float(logits[tokens[position + 1]]) - log_normaliser(logits)

        slot = Slot(0)
        slot.extend(tokens[:-1])
        allocation = Allocation(len(tokens), batch=DEFAULT_BATCH)
        with closing(Decoder(self._backend, allocation)) as decoder:
            if not decoder.catch_up(slot, cancel, note):
                error = Cancelled(f"cancelled after {slot.cached} of {scores.size} tokens")
                error.partial = scores[: slot.cached]
                raise error
        return scores

    def embed(
        self,
        texts: str | bytes | Text | Iterable[Prompt],
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        cancel: CancellationToken | None = None,
    ) -> NDArray[np.float32]:
        """Pooled final hidden states: ``[width]`` for one text, ``[texts, width]`` for a list.

        ``pooling`` is the model's own by default, or "mean" if it names none. Text gets the tokens
        that the model expects around it, such as BERT's [CLS] and [SEP]; token ids go as they are.
        """
        if isinstance(texts, str | bytes | Text):
            vector: Logits = self.embed(
                [texts], pooling=pooling, normalize=normalize, cancel=cancel
            )[0]
            return vector
        if not isinstance(self._backend, Embedding):
            raise Unsupported(f"the {self.info.identity.backend} backend has no embeddings")
        pooling = (self.info.pooling or "mean") if pooling is None else pooling
        checks.one_of("pooling", pooling, get_args(Pooling))
        closer = self.info.closing_token
        framed = []
        for text in checks.sequence("texts", texts, MAX_TEXTS):
            framed.append(tokens := self._text.prompt(text))
            if (
                closer is not None
                and isinstance(text, str | bytes | Text)
                and tokens[-1:] != [closer]
            ):
                tokens.append(closer)
        vectors = self._backend.embed(framed, pooling, read_cancel(cancel))
        if not np.isfinite(vectors).all():
            raise BackendError("the model computed a non-finite vector; its weights may be damaged")
        if normalize:
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            np.divide(vectors, lengths, out=vectors, where=lengths > 0)
        return vectors

    def close(self) -> None:
        """Close every session, and free the weights."""
        self._tokenizer = None
        with self._lock:
            sessions = list(self._sessions)
        for session in sessions:
            session.close()
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prompt(self, prompt: Prompt) -> list[int]:
        tokens = self._text.prompt(prompt)
        require_prompt(len(tokens))
        require_room(len(tokens), self.info.trained_context)
        return tokens
