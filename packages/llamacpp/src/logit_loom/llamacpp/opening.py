"""Making a native context with the settings that an allocation calls for."""

import ctypes
import sys
from typing import Any

from logit_loom.core import Allocation, BackendError, InvalidInput, ModelInfo, Unsupported

from .engine import ADAPTER_LIST, Handle, api, recent_errors, uninterrupted

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def new_context(
    model: Handle, info: ModelInfo, allocation: Allocation, *needs: object, **settings: Any
) -> Handle:
    """``needs`` and ``settings`` are kept alive as long as the context."""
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
    if allocation.exact and allocation.attention:
        raise Unsupported(
            "exact mode needs flash attention, which has no weights to show; pick one"
        )
    if allocation.exact or allocation.attention:
        # A shared cache sums and weighs in the order of its cells, whoever had them last.
        params.kv_unified = False
        params.n_ctx = (cells + -cells % 256) * allocation.branches  # As the engine would pad it.
    if allocation.exact:
        # Attention over F16 picks among three kernels by the shape of the batch; over Q8_0, one.
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.type_k = params.type_v = api.GGML_TYPE_Q8_0
    if allocation.attention:
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for name, value in settings.items():
        setattr(params, name, value)
    with ADAPTER_LIST, uninterrupted():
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
        return Handle(pointer, _free_context, (model, needs, settings))


def _free_context(pointer: int) -> None:
    api.llama_free(pointer)
    # glibc keeps a freed cache of up to 32 MB in its heap, where small objects soon pin it.
    if _malloc_trim:
        _malloc_trim(0)
