"""The model and its stack, as the page draws them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from logit_loom.core import Add, Scale, Site

if TYPE_CHECKING:
    from logit_loom.lens import Lens

_UNITS = {"head_output": "head", "ffn_activations": "neuron", "expert_weights": "expert"}


def describe_model(lens: "Lens") -> dict[str, Any]:
    topology, facts = lens.loom.info.topology, lens.inspect()
    blocks: list[dict[str, int]] = [{} for _ in range(topology.blocks)]
    for site in topology.sites:
        if site.kind in _UNITS:
            blocks[site.block or 0][_UNITS[site.kind]] = topology.shape(site)[0]
    return {
        "name": lens.model.name.encode(errors="replace").decode(),
        "architecture": facts.architecture,
        "parameters": facts.parameters,
        "quantisation": next(iter(facts.quantisation)),
        "chat": facts.template is not None,
        "blocks": blocks,
    }


def describe_stack(lens: "Lens") -> dict[str, Any]:
    stack = lens.edits
    entries = [
        {"label": it.label, "on": it.on, "strength": it.strength if it.adjustable else None}
        for it in stack
    ]
    return {
        "entries": entries,
        "touched": [part for change in stack.changes for part in _touched(change)],
        "undo": stack.can_undo,
        "redo": stack.can_redo,
        "vectors": {name: len(vector) for name, vector in list(stack.vectors.items())},
    }


def _touched(change: object) -> Iterator[dict[str, Any]]:
    """The parts of the map that a change is for. No indices means all."""
    for site in change.sites if isinstance(change, Scale | Add) else ():
        if isinstance(change, Scale) and site.kind in _UNITS:
            yield {"unit": _UNITS[site.kind], "block": site.block, "indices": change.indices}
        elif isinstance(change, Add) and site.kind == "router_logits":
            indices = np.flatnonzero(change.vector.values).tolist()
            yield {"unit": "expert", "block": site.block, "indices": indices}
        elif isinstance(change, Scale) and site == Site("ffn_output", site.block or 0):
            yield {"unit": "skip", "block": site.block, "indices": None}
