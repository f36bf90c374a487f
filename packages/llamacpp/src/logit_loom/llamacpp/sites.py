"""Finding sites in a graph.

Names are a poor guide: they differ by architecture, and a later one overwrites an earlier. So most
sites are found by what reads them, and what a block adds to the residual by the sums themselves.
"""

import re
from functools import cached_property

from logit_loom.core import Site

from .graph import Graph, Node

_BLOCK_MATRIX = re.compile(r"blk\.(\d+)\.(ffn_)?")
_PROJECTIONS = {"head_output": ("attn_output", "ssm_out"), "ffn_activations": ("ffn_down",)}
_NAMES = {
    "residual": ("l_out", "l_last"),
    "router_logits": ("ffn_moe_logits_biased", "ffn_moe_logits"),
    "attention_weights": ("kq_soft_max",),
}
_BEFORE_BLOCKS = (-1, False)


class Finder:
    """The nodes of one graph that are sites."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def find(self, site: Site) -> Node | None:
        kind, block = site.kind, site.block or 0
        if kind == "final_norm":
            return self._graph.named("result_norm")
        if kind == "router_logits":
            # Where the softmax comes after the choice (gpt-oss), the biased logits lose their name.
            scores = self._graph.named(f"ffn_moe_probs-{block}")
            if scores is not None and scores.operation == "ADD":
                return scores
        if kind == "expert_weights":
            product = self._graph.named(f"ffn_moe_weighted-{block}")
            if product is None or self.ranking(block) is None:
                return None
            outputs, weights = (self._graph.input(product, n) for n in (0, 1))
            return None if outputs.operation == "REPEAT" else weights  # Llama 4 weighs the inputs.
        if kind in _NAMES:
            found = (self._graph.named(f"{name}-{block}") for name in _NAMES[kind])
            return next((node for node in found if node is not None), None)
        if kind in _PROJECTIONS:
            matrices = (f"blk.{block}.{name}.weight" for name in _PROJECTIONS[kind])
            uses = [node for matrix in matrices for node in self._products.get(matrix, ())]
            return self._graph.input(uses[0], 1) if len(uses) == 1 else None
        if (output := self.find(Site("residual", block))) is None:
            return None
        if not (terms := self._terms(output, block)) or kind == "embedding":
            return terms[0] if terms else None
        parts = {self._depths.get(term.address): term for term in terms[1:]}
        if len(terms) != 3 or parts.keys() != {(block, False), (block, True)}:
            return None
        return parts[block, kind == "ffn_output"]

    def ranking(self, block: int) -> Node | None:
        """Each row's experts, best first, if the weights are those of the first few."""
        chosen = self._graph.named(f"ffn_moe_topk-{block}")
        weights = self._graph.named(f"ffn_moe_weights-{block}")
        if chosen is None or weights is None or chosen.operation != "VIEW":
            return None
        if self._graph.input(weights, -1).address != chosen.address:
            return None
        return Node.from_address(chosen.view_src)

    def _terms(self, node: Node, block: int) -> list[Node]:
        """If a node is the block's input plus other terms: that input, and then those."""
        node = self._whole(node)
        if node.name == f"l_out-{block - 1}".encode():
            return [node]
        if self._depths.get(node.address) == _BEFORE_BLOCKS:
            return [] if block else [node]
        if node.operation == "ADD":
            one, other = self._graph.inputs[node.address]
            for stream, term in ((one, other), (other, one)):
                if terms := self._terms(stream, block):
                    return [*terms, self._whole(term)]
        return []

    def _whole(self, node: Node) -> Node:
        """The last block keeps only the rows that need logits. This is the node before that."""
        if node.operation == "GET_ROWS":
            source, chosen = self._graph.inputs[node.address]
            if b"out_ids" in chosen.name:
                return source
        return node

    @cached_property
    def _products(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for matrix, node in self._graph.products():
            found.setdefault(matrix, []).append(node)
        return found

    @cached_property
    def _depths(self) -> dict[int, tuple[int, bool]]:
        """The last matrix that each node depends on, as its block and whether it is the FFN's."""
        own = {
            node.address: (int(match[1]), bool(match[2]))
            for matrix, nodes in self._products.items()
            if (match := _BLOCK_MATRIX.match(matrix))
            for node in nodes
        }
        depths: dict[int, tuple[int, bool]] = {}
        for address, inputs in self._graph.inputs.items():
            inherited = [depths.get(node.address, _BEFORE_BLOCKS) for node in inputs]
            depths[address] = max([own.get(address, _BEFORE_BLOCKS), *inherited])
        return depths
