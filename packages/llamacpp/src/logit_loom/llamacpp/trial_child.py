"""The child process of a trial: load a file and use it in each way that the engine might die of."""

import json
import sys
from contextlib import suppress

import msgspec

from logit_loom.core import Allocation, LoomError, Row, Unsupported

from . import heads
from .model import LlamaCpp
from .source import read_source
from .survey import Found, survey
from .trial import PASSED, REFUSED


def exercise(model: LlamaCpp) -> bool:
    """True if it is a model that generates."""
    for sample in ("a", " ", "\n", "It's 42.", "é東🧵"):
        with suppress(LoomError):
            model.vocabulary.tokenize(sample.encode())
    # The lowest and highest id, since the embedding table may be smaller than the vocabulary.
    tokens = [0, model.info.vocabulary_size - 1][: model.info.trained_context]
    try:
        context = model.open(Allocation(len(tokens)))
    except Unsupported:
        with suppress(Unsupported):
            model.embed([tokens], "mean", None)
        return False
    context.decode([Row(token, 0, at, True) for at, token in enumerate(tokens)])
    context.close()
    return True


def main(path: str, options: str) -> int:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    settings, sites = json.loads(options), list[Found]()
    head = settings.pop("head")
    try:
        model = LlamaCpp(source := read_source(path), (), **settings)
        generates = exercise(model)
        if head is not None:
            sites = survey(model._owner.get(), model.info, source.header)
            model.close()
            with suppress(Unsupported):  # Which the parent finds again, and says as such.
                heads.exercise(LlamaCpp(source, sites, **settings)._load_head(head))
    except LoomError as error:
        print(json.dumps(str(error)))
        return REFUSED
    print(PASSED, flush=True)
    with suppress(LoomError):
        if generates:
            sites = sites or survey(model._owner.get(), model.info, source.header)
            print(msgspec.json.encode(sites).decode())
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
