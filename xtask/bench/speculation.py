"""Prompt lookup against plain generation, on SmolLM2 Q8_0."""

from functools import partial

from logit_loom.core import Sampling
from logit_loom.runtime import Loom, Options, PromptLookup

from ..small_model import small_model
from .harness import Report, Settings
from .text import CONTEXT, ours

PAIRS = 15
TOKENS = 96

_CODE = '''def load_orders(path, limit=100):
    """Read orders from a file, skipping blank lines."""
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file):
            if not line.strip():
                continue
            name, count, price = line.split(",")
            orders.append((name, int(count), float(price)))
            if len(orders) == limit:
                break
    return orders
'''
# Each: a prompt, how it is sampled, and the target.
TASKS: dict[str, tuple[str, Sampling | None, float]] = {
    "editing code, greedy": (
        f"# Before\n{_CODE}\n# After renaming orders to items\ndef load_items(path",
        None,
        1.5,
    ),
    "free prose, top-k 40, top-p 0.95": (
        "The long history of the city of Rome begins, according to the legend, with",
        Sampling(top_k=40, top_p=0.95, temperature=0.8, seed=7),
        0.95,
    ),
}


def run(settings: Settings) -> bool:
    report = Report(settings)
    with (
        Loom.load(small_model(), device="cpu", threads=settings.threads) as loom,
        loom.session(context=CONTEXT) as session,
    ):
        print(f"{loom.info.identity.engine}, {settings.threads} threads, {settings.pairs} pairs")
        print(f"Tokens per second with prompt lookup against without, {TOKENS} tokens:")
        for name, (text, sampling, target) in TASKS.items():
            plain: Options = {"sampling": sampling}
            drafted: Options = {**plain, "speculation": PromptLookup()}
            run = partial(ours, session, prompt := loom.tokenize(text), count=TOKENS)
            report.compare(name, partial(run, drafted), partial(run, plain), target)
            session.replace(prompt)
            out = session.generate(**{**drafted, "max_tokens": TOKENS})  # type: ignore[arg-type]
            rounds = out.receipt.speculation.rounds if out.receipt.speculation else ()
            accepted, proposed = sum(r.accepted for r in rounds), sum(r.proposed for r in rounds)
            report.line(
                "  drafted tokens accepted", f"{accepted} of {proposed}, in {len(out.tokens)}"
            )
    return report.passed
