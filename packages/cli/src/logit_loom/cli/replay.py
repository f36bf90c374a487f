"""``loom replay``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from logit_loom.core import Receipt
from logit_loom.models import locate
from logit_loom.runtime import Loom

from .output import AsJson, Directory, note, write, write_json


def replay(
    path: Annotated[Path, typer.Argument(metavar="RECEIPT", help="A receipt of a generation.")],
    model: Annotated[str, typer.Option(help="A GGUF file, or the id of a fetched profile.")],
    directory: Directory = None,
    as_json: AsJson = False,
) -> None:
    """Run a receipt again. Exits 1 at the first token or identity that differs."""
    receipt = Receipt.load(path)
    was = receipt.placement
    on_cpu, split = was.devices == ("cpu",), was.gpu_blocks and "cpu" in was.devices
    with Loom.load(
        locate(model, directory),
        device="cpu" if on_cpu else "gpu",
        threads=None if receipt.allocation.exact else was.threads,
        gpu_blocks=was.gpu_blocks if split else None,
    ) as loom:
        result = loom.replay(receipt)
        if as_json:
            write_json({"same": bool(result), **asdict(result)})
        elif differs := result.difference:
            expected, actual = (
                "nothing" if token is None else f"{token} {loom.detokenize([token])!r}"
                for token in (differs.expected, differs.actual)
            )
            write(
                f"token {differs.index} differs: the receipt has {expected}, the replay {actual}\n"
            )
        else:
            write(f"the same {result.matched} tokens\n")
    if not result:
        if not result.promised:
            note("this receipt did not promise a replay; one from `loom run --exact` does")
        raise typer.Exit(1)
