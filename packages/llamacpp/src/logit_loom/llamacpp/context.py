"""A llama.cpp context. Every argument is checked here, since the engine aborts on a bad one."""

import ctypes
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from logit_loom.core import (
    Allocation,
    BackendError,
    Busy,
    InvalidInput,
    ModelInfo,
    Row,
    Unsupported,
    checks,
)
from logit_loom.core.backend import Logits

from .engine import Handle, Owner, api, recent_errors, uninterrupted

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def new_context(model: Handle, info: ModelInfo, allocation: Allocation, **settings: Any) -> Handle:
    if allocation.context > info.trained_context:
        raise InvalidInput(
            f"a context of {allocation.context} tokens is past the {info.trained_context} that "
            "this model was trained for"
        )
    params = api.llama_context_default_params()
    cells = max(allocation.context, -(-allocation.batch // allocation.branches))
    params.n_ctx = cells * allocation.branches
    params.n_seq_max = allocation.branches
    params.n_batch = params.n_ubatch = max(allocation.batch, allocation.branches)
    params.n_threads = params.n_threads_batch = info.placement.threads
    params.offload_kqv = params.op_offload = info.placement.gpu_blocks > 0
    params.kv_unified = True  # So that a copy of a branch shares its cells.
    params.swa_full = True  # So that a sliding-window model can go back to any position.
    params.no_perf = True
    if allocation.exact:
        # A shared cache sums in the order of its cells, whoever had them last. And attention over
        # F16 picks among three kernels by the shape of the batch, while over Q8_0 it has one.
        params.kv_unified = False
        params.n_ctx = (cells + -cells % 256) * allocation.branches  # As the engine would pad it.
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.type_k = params.type_v = api.GGML_TYPE_Q8_0
    for name, value in settings.items():
        setattr(params, name, value)
    with uninterrupted():
        if not (pointer := api.llama_init_from_model(model, params)):
            reason = recent_errors()
            if allocation.exact and "cache type" in reason:
                raise Unsupported(
                    f"exact mode needs a Q8_0 cache, which this model cannot have: {reason}"
                )
            raise BackendError(
                f"llama.cpp could not make a context of {allocation.branches} x "
                f"{allocation.context} tokens ({reason}); try a smaller one"
            )
        return Handle(pointer, _free_context, model)


def _free_context(pointer: int) -> None:
    api.llama_free(pointer)
    # glibc keeps a freed cache of up to 32 MB in its heap, where small objects soon pin it.
    if _malloc_trim:
        _malloc_trim(0)


class Batch:
    """The engine's input buffer for one context."""

    def __init__(self, context: Handle) -> None:
        self._handle = Handle(api.llama_batch_ext_init(context), api.llama_batch_ext_free)
        self._position = (ctypes.c_int32 * 4)()

    def process(self, context: Handle, rows: Sequence[Row]) -> None:
        batch, position = self._handle, self._position
        api.llama_batch_ext_clear(batch)
        for token, branch, position[0], wanted in rows:
            index = api.llama_batch_ext_add_token(batch, branch, token)
            api.llama_batch_ext_set_pos(batch, index, position)
            if wanted:
                api.llama_batch_ext_set_output_logits(batch, index, True)
        if status := api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise BackendError(f"llama.cpp failed to decode, status {status}: {recent_errors()}")


def read_floats(pointer: Any, *shape: int) -> Logits:
    """A read-only copy of the engine's output, which it overwrites in its next call."""
    if not pointer:
        raise BackendError(f"llama.cpp gave no output: {recent_errors()}")
    return np.ndarray(shape, np.float32, ctypes.string_at(pointer, 4 * math.prod(shape)))


class LlamaContext:
    def __init__(self, model: Handle, info: ModelInfo, allocation: Allocation) -> None:
        handle = new_context(model, info, allocation)
        self._memory = api.llama_get_memory(handle)
        if not self._memory or not api.llama_get_causal_attn(handle):
            raise Unsupported(
                f"a {info.topology.architecture} model does not predict the next token, so it "
                "cannot generate or score; an encoder can embed"
            )
        self._owner = Owner("context", handle)
        self._batch = Batch(handle)
        self._allocation = allocation
        self._vocabulary_size = info.vocabulary_size
        self._window = info.topology.sliding_window
        self._lock = threading.Lock()
        self._lengths: dict[int, int] = {}  # As the last decode left them, to save asking.

    def _claim(self) -> threading.Lock:
        if self._lock.locked():
            raise Busy("another thread is using this context")
        return self._lock

    @contextmanager
    def _using(self, *branches: int) -> Iterator[Handle]:
        for branch in branches:
            checks.integer("a branch", branch, 0, self._allocation.branches - 1)
        with self._claim():
            self._lengths = {}
            handle = self._owner.get()  # Held, since `_memory` lives only as long as it does.
            yield handle

    def _length(self, branch: int) -> int:
        return int(api.llama_memory_seq_pos_max(self._memory, branch)) + 1

    def decode(self, rows: Sequence[Row]) -> Logits:
        with self._claim():
            context, lengths, self._lengths = self._owner.get(), self._lengths, {}
            wanted = self._check(rows, lengths)
            self._batch.process(context, rows)
            self._lengths = lengths
            size = self._vocabulary_size
            if not wanted:
                return np.empty((0, size), np.float32)
            return read_floats(api.llama_get_logits(context), wanted, size)

    def _check(self, rows: Sequence[Row], lengths: dict[int, int]) -> int:
        """Check the rows, add them to ``lengths``, and count those that want logits."""
        if not 1 <= len(rows) <= self._allocation.batch:
            raise InvalidInput(
                f"a decode takes 1 to {self._allocation.batch} rows, not {len(rows)}"
            )
        wanted = 0
        for token, branch, position, wants_logits in rows:
            checks.integer("a row's token", token, 0, self._vocabulary_size - 1)
            checks.integer("a row's branch", branch, 0, self._allocation.branches - 1)
            length = lengths[branch] if branch in lengths else self._length(branch)
            if position != length:
                raise InvalidInput(f"branch {branch} goes on at position {length}, not {position}")
            if length >= self._allocation.context:
                raise InvalidInput(f"branch {branch} is full at {length} tokens")
            lengths[branch] = length + 1
            wanted += bool(wants_logits)
        if wanted * self._vocabulary_size >= 2**29:
            raise InvalidInput(f"the logits of {wanted} rows are over the limit of 2 GiB at once")
        return wanted

    def truncate(self, branch: int, length: int) -> bool:
        with self._using(branch):
            length = checks.integer("length", length, 0, self._length(branch))
            # A saved state holds only the window, so after a load the way back is gone.
            oldest = api.llama_memory_seq_pos_min(self._memory, branch) if self._window else 0
            if 0 < length < self._length(branch) and oldest > max(length - self._window, 0):
                return False
            return bool(api.llama_memory_seq_rm(self._memory, branch, length, -1))

    def drop(self, branch: int) -> None:
        with self._using(branch):
            api.llama_memory_seq_rm(self._memory, branch, -1, -1)

    def copy(self, source: int, target: int) -> None:
        if source == target:
            return
        if self._allocation.exact:
            # Between separate caches, the engine puts off its own copy until the next decode,
            # and a save or a load before that would get in its way.
            self.load(target, self.save(source))
            return
        with self._using(source, target):
            if self._length(target):
                api.llama_memory_seq_rm(self._memory, target, -1, -1)
            api.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def save(self, branch: int) -> bytes:
        with self._using(branch) as context:
            size = api.llama_state_seq_get_size(context, branch)
            buffer = (ctypes.c_uint8 * size)()
            if api.llama_state_seq_get_data(context, buffer, size, branch) != size:
                raise BackendError(f"llama.cpp could not save a branch: {recent_errors()}")
            return bytes(buffer)

    def load(self, branch: int, state: bytes) -> None:
        with self._using(branch) as context:
            data = ctypes.cast(state, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
            api.llama_memory_seq_rm(self._memory, branch, -1, -1)
            if not api.llama_state_seq_set_data(context, data, len(state), branch):
                raise BackendError(f"llama.cpp could not load a branch: {recent_errors()}")

    def close(self) -> None:
        self._owner.close()
