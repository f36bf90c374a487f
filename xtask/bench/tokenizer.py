"""The tokenizer against its peers: one document a call, on one core, and then on several.

Cold is a tokenizer's first pass over the text, straight after loading. Warm is a later pass over
the same text. Every peer's ids are compared with ours before it is timed.
"""

import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from logit_loom.tokenizer import Tokenizer

from ..environment import ROOT
from . import tokenizer_inputs as inputs
from . import tokenizer_peers as peers
from .harness import Contender, Report, Settings, resident_bytes, speed
from .tokenizer_peers import OURS, PEERS, Encode, Files

PAIRS = 11
SIZE = 10_000_000
SCALING_PAIRS = 41  # These runs are short, and each is at the mercy of the scheduler.


class Corpus(NamedTuple):
    name: str
    documents: list[str]
    size: int

    @classmethod
    def of(cls, name: str, documents: list[str]) -> "Corpus":
        return cls(name, documents, sum(len(document.encode()) for document in documents))

    def megabytes_a_second(self, work: Callable[[list[str]], Iterator[object]]) -> float:
        def run() -> int:
            for _ in work(self.documents):
                pass
            return self.size

        return speed(run) / 1e6


def cold(load: Callable[[], Encode], corpus: Corpus) -> Contender:
    return lambda: corpus.megabytes_a_second(partial(map, load()))


def warm(load: Callable[[], Encode], corpus: Corpus) -> Contender:
    return partial(corpus.megabytes_a_second, partial(map, load()))


@contextmanager
def on_one_core() -> Iterator[None]:
    """Some peers start threads of their own for a long document."""
    if sys.platform != "linux":
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def against(report: Report, name: str, files: Files, corpus: Corpus) -> None:
    peer = PEERS[name]
    if peer.share < 1:
        corpus = Corpus.of(corpus.name, corpus.documents[:: round(1 / peer.share)])
    ours, theirs = partial(PEERS[OURS].load, files), partial(peer.load, files)
    mine, other = ours(), theirs()
    if differing := sum(peer.ids(other(text)) != mine(text).tolist() for text in corpus.documents):
        report.line(f"{corpus.name}, {name}", f"other ids for {differing} documents")
    fastest = name == "gigatoken"
    pair = cold(ours, corpus), cold(theirs, corpus)
    report.compare(
        f"{corpus.name}, cold, {name}", *pair, 1.0 if fastest else None, slow=not fastest
    )
    pair = warm(lambda: mine, corpus), warm(lambda: other, corpus)
    report.compare(f"{corpus.name}, warm, {name}", *pair, slow=not fastest)


def scaling(report: Report, files: Files, corpus: Corpus, threads: int) -> None:
    kept = Tokenizer.from_file(files.json)

    def batch(make: Callable[[], Tokenizer], threads: int) -> Contender:
        return lambda: corpus.megabytes_a_second(partial(make().encode_batch, threads=threads))

    # A copy has an empty cache.
    for state, make in ("cold", partial(copy.copy, kept)), ("warm", lambda: kept):
        target = 1.7 if threads == 2 and state == "cold" else None
        report.compare(f"{corpus.name}, {state}", batch(make, threads), batch(make, 1), target)


def ceiling(report: Report, files: Files, corpus: Corpus, threads: int) -> None:
    """What this machine's cores can give: one call each, with nothing shared and no Python."""
    text = "".join(corpus.documents).encode()[: corpus.size // threads]
    tokenizers = [Tokenizer.from_file(files.json) for _ in range(threads)]

    def on(count: int) -> Contender:
        def work(_: object) -> Iterator[int]:
            with ThreadPoolExecutor(count) as pool:
                return pool.map(lambda tokenizer: tokenizer.count(text), tokenizers)

        return partial(corpus.megabytes_a_second, work)

    report.compare(f"for scale: {threads} tokenizers that share nothing", on(threads), on(1))


def measure_load(name: str, json_file: str, gguf_file: str) -> None:
    """In a process of its own, whose memory no other tokenizer has used."""
    peers.install()
    files, documents = Files(Path(json_file), Path(gguf_file)), inputs.code(SIZE)
    PEERS[name].prepare()
    before, began = resident_bytes(), time.perf_counter()
    encode = PEERS[name].load(files)
    seconds, loaded = time.perf_counter() - began, resident_bytes()
    for document in documents[:: round(1 / PEERS[name].share)]:
        encode(document)
    print(json.dumps([seconds, loaded - before, resident_bytes() - before]))


def loading(report: Report, files: Files) -> None:
    for name in PEERS:
        command = [sys.executable, "-m", __name__, name, *map(str, files)]
        runs = [json.loads(subprocess.check_output(command, cwd=ROOT)) for _ in range(3)]
        seconds, loaded, used = map(statistics.median, zip(*runs, strict=True))
        figure = (
            f"{seconds * 1e3:.0f} ms, {loaded / 1e6:.0f} MB; {used / 1e6:.0f} MB after the code"
        )
        report.line(name, figure)


def run(settings: Settings) -> bool:
    peers.install()
    report = Report(settings)
    corpora = [
        Corpus.of(read.__name__, read(SIZE)) for read in (inputs.code, inputs.prose, inputs.cjk)
    ]
    for corpus in corpora:
        print(f"{corpus.name}: {len(corpus.documents)} documents, {corpus.size / 1e6:.1f} MB")
    gpt2 = Files(inputs.gpt2_json(), inputs.gguf_vocabulary("gpt-2"))
    with on_one_core(), tempfile.TemporaryDirectory() as folder:
        print("GPT-2's vocabulary: our speed over the peer's, and both in MB")
        for corpus in corpora:
            for name in peers.RIVALS:
                against(report, name, gpt2, corpus)
        print("Qwen 2's vocabulary")
        qwen = Files(Path(folder, "tokenizer.json"), inputs.gguf_vocabulary("qwen2"))
        qwen.json.write_text(json.dumps(inputs.as_json(qwen.gguf, "qwen2")))
        for corpus in corpora:
            against(report, "gigatoken", qwen, corpus)
        print("Loading GPT-2's vocabulary: time, and growth of resident memory")
        loading(report, gpt2)
    print(f"encode_batch: speed on {settings.threads} threads over speed on one")
    report.pairs = max(report.pairs, SCALING_PAIRS)
    for corpus in corpora:
        scaling(report, gpt2, corpus, settings.threads)
    ceiling(report, gpt2, corpora[0], settings.threads)
    return report.passed


if __name__ == "__main__":
    measure_load(*sys.argv[1:])
