"""Tiny targets that walk a cycle of 64 tokens, and heads that follow from hidden states alone.

Each token of the cycle has an axis of the residual to itself. A head ignores its token, and turns
the axis of the state that it is given. So with rows that are one position off, it is always wrong.
"""

from contextlib import closing

import gguf
import numpy as np

from logit_loom.testing import tiny_model
from logit_loom.testing.vocabulary import SIZE, write_vocabulary

CYCLE = list(range(48, 112))
TURN = np.roll(np.eye(64, dtype=np.float32), 1, axis=0)


def turning(wrong):
    """The turn to the next axis, except that the ``wrong`` ones stay where they are."""
    matrix = TURN.copy()
    matrix[:, wrong] = np.eye(64)[:, wrong]
    return matrix


def walk(writer, tensors):
    for name, values in tensors.items():
        if name.endswith(("attn_output.weight", "ssm_out.weight", "ffn_down.weight")):
            values *= 0.02
    tensors["output_norm.weight"][:] = 1
    tensors["token_embd.weight"][CYCLE] = 8 * np.eye(64)
    tensors["output.weight"] *= 0.1
    tensors["output.weight"][CYCLE] = 0.9 * TURN


def cycle_model(path, kind="dense"):
    return tiny_model(path, kind, weights="q8_0", edit=walk)


def mtp_model(path, wrong=(), heads=1):
    def add_head(writer, tensors):
        walk(writer, tensors)
        writer.kv_data[0]["qwen35.block_count"].value = 2 + heads
        writer.add_uint32("qwen35.nextn_predict_layers", heads)
        for block in range(2, 2 + heads):
            last = {k[6:]: v for k, v in tensors.items() if k.startswith("blk.1.")}
            last["nextn.eh_proj.weight"] = np.hstack([0 * TURN, turning(list(wrong))])
            last["nextn.enorm.weight"] = last["nextn.hnorm.weight"] = np.ones(64, np.float32)
            tensors |= {f"blk.{block}.{name}": values for name, values in last.items()}

    return tiny_model(path, "qwen35", weights="q8_0", edit=add_head)


def eagle_head(path, wrong=(), *, width=64, layers=(0, 1, 2), ids=None):
    """With ``ids``, it has an embedding of its own and an output for those tokens alone."""
    rng, eye = np.random.default_rng(0), np.eye(64)
    writer = gguf.GGUFWriter(path, "eagle3")
    sizes = {"context_length": 2048, "embedding_length": 64, "feed_forward_length": 64}
    sizes |= {"block_count": 1, "attention.head_count": 2, "attention.head_count_kv": 2}
    for key, value in {**sizes, "target_hidden_size": width}.items():
        writer.add_uint32(f"eagle3.{key}", value)
    writer.add_array("eagle3.target_layers", list(layers))
    writer.add_bool("eagle3.norm_before_residual", True)
    writer.add_layer_norm_rms_eps(1e-5)
    write_vocabulary(writer, False)
    block = {f"attn_{part}": rng.normal(0, 0.1, (64, 128)) for part in "qkv"}
    block |= dict.fromkeys(("attn_norm", "attn_norm_2", "ffn_norm"), np.ones(64))
    block |= {
        "attn_output": 0.02 * eye,
        "ffn_gate": eye,
        "ffn_up": eye,
        "ffn_down": turning(list(wrong)),
    }
    tensors = {f"blk.0.{name}": values for name, values in block.items()}
    tensors |= {"fc": np.tile(np.eye(64, width), 3), "output_norm": np.ones(64)}
    if ids is not None:
        tensors |= {"token_embd": rng.normal(size=(SIZE, 64)), "output": TURN}
        writer.add_tensor("d2t", np.array(ids, np.int64))
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path
