"""What goes into a native context, and what comes out."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from logit_loom.core import BackendError, Row
from logit_loom.core.backend import Logits

from .engine import ADAPTER_LIST, Handle, api, recent_errors, uninterrupted


class Batch:
    """The engine's input buffer for one context."""

    def __init__(self, context: Handle) -> None:
        self._handle = Handle(api.llama_batch_ext_init(context), api.llama_batch_ext_free)
        self._position = (ctypes.c_int32 * 4)()
        self._replans = False

    def adapt(self, context: Handle, adapter: Handle | None, scale: float) -> None:
        pointers = (api.llama_adapter_lora_p_ctypes * 1)(adapter and adapter._as_parameter_)
        with uninterrupted():
            scales = (ctypes.c_float * 1)(scale)
            if api.llama_set_adapters_lora(context, pointers, int(bool(adapter)), scales):
                raise BackendError(f"llama.cpp could not set an adapter: {recent_errors()}")
            context.adapter, self._replans = (adapter, scale) if adapter else None, True

    def process(self, context: Handle, rows: Sequence[Row]) -> None:
        batch, position = self._handle, self._position
        api.llama_batch_ext_clear(batch)
        for token, branch, position[0], wanted in rows:
            index = api.llama_batch_ext_add_token(batch, branch, token)
            api.llama_batch_ext_set_pos(batch, index, position)
            if wanted:
                api.llama_batch_ext_set_output_logits(batch, index, True)
        if self._replans:  # Which logs, and reads the model's list of adapters.
            with ADAPTER_LIST, uninterrupted():
                self._replans = False
                status = api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch)
        else:
            status = api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status:
            raise BackendError(f"llama.cpp failed to decode, status {status}: {recent_errors()}")


def read_floats(pointer: Any, *shape: int) -> Logits:
    """A read-only copy of the engine's output, which it overwrites in its next call."""
    if not pointer:
        raise BackendError(f"llama.cpp gave no output: {recent_errors()}")
    return np.ndarray(shape, np.float32, ctypes.string_at(pointer, 4 * math.prod(shape)))
