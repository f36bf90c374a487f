"""A tour of what the library does, on a small model."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from rich.console import Console

from logit_loom.core import ControlVector, Dry, JsonSchema, LoomError, Receipt, Sampling, Site
from logit_loom.runtime import Checkpoint, Each, Loom
from logit_loom.transforms import Ban, Event, Stage, Step

from .environment import ROOT, STATE
from .small_model import small_model

PROMPT = "The creature opened its eyes and"
CAFE = "I went to the new cafe yesterday, and it was"
SUBJECTS = "The film was", "My day has been", "The food here is"
SAMPLING = Sampling(temperature=0.8, top_k=40, dry=Dry(), seed=7)

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


@dataclass
class Pet:
    species: Literal["cat", "dog", "fish"]
    legs: Literal[0, 2, 4]
    purrs: bool


def heading(text: str) -> None:
    console.print(f"\n{text}", style="bold cyan")


def show_surprise(event: Event) -> None:
    """An observer: print each token as the model takes it, brighter the less it was expected."""
    assert event.logprob
    surprise = -event.logprob.logprob
    style = "bold red" if surprise > 5 else "yellow" if surprise > 2.5 else ""
    console.print(event.text, style=style, end="")


def generate(loom: Loom, *transforms: Stage | Ban) -> Receipt:
    console.print(PROMPT, style="dim", end="")
    out = loom.complete(
        PROMPT,
        max_tokens=48,
        sampling=SAMPLING,
        transforms=transforms,
        observers=[show_surprise],
        logprobs=0,
    )
    console.print(f"\n[{len(out.tokens)} tokens, {out.receipt.seconds:.1f} s]", style="dim")
    return out.receipt


def main() -> None:
    with Loom.load(small_model()) as loom:
        info = loom.info
        console.print(
            f"SmolLM2 135M on {info.identity.engine}, {', '.join(info.placement.devices)}"
        )

        heading("1. An observer sees each token. This one colours it by the model's surprise.")
        generate(loom)

        heading("2. Python transforms edit the logits: no letter e, and no word twice.")
        pieces = [loom.detokenize([token]) for token in range(info.vocabulary_size)]
        no_e = Ban([token for token, piece in enumerate(pieces) if b"e" in piece.lower()])

        def no_word_twice(step: Step) -> None:
            for token, count in Counter(step.history[step.prompt_length :].tolist()).items():
                if pieces[token].strip().isalpha():
                    step.logits[token] -= 10 * count

        stages = no_e, Stage(no_word_twice, id="no-word-twice/1")
        receipt = generate(loom, *stages)

        heading("3. Stop after any token, save, and resume elsewhere as if it had never stopped.")
        with loom.session() as session:
            session.replace(PROMPT)
            first = session.generate(max_tokens=20, sampling=SAMPLING, transforms=stages)
            session.checkpoint().save(STATE / "demo.loom")
        with loom.session(context=128, branches=5) as session:
            session.restore(Checkpoint.load(STATE / "demo.loom"))
            rest = session.resume(max_tokens=28, transforms=stages)
            console.print(f"{first.text!r}\n+ {rest.text!r}")
            same = (*first.tokens, *rest.tokens) == receipt.tokens
            console.print(f"the same tokens as in 2: {same}")

            heading(
                "4. Fork four ways. The branches share the prompt, and one decode for each step."
            )
            session.replace(PROMPT)
            forks = [session.fork(stream=stream) for stream in range(1, 5)]
            for out in session.generate_many(forks, max_tokens=16, sampling=SAMPLING):
                console.print(repr(out.text))

        heading("5. Read hidden states, train a vector on them, and steer at three strengths.")
        praise = [f"{subject} {word}" for subject in SUBJECTS for word in ("wonderful", "lovely")]
        blame = [f"{subject} {word}" for subject in SUBJECTS for word in ("terrible", "awful")]
        vector = loom.train_vector(praise, blame, Site("residual", 20))
        strengths = -1.5, 0, 1.5
        sweep = Each(ControlVector(vector, strength) for strength in strengths)
        console.print(CAFE, style="dim")
        outs = loom.complete_many([CAFE] * 3, max_tokens=14, steering=sweep)
        for strength, out in zip(strengths, outs, strict=True):
            console.print(f"{strength:+.1f} {out.text!r}")

        heading("6. Hold the output to a JSON schema.")
        question = loom.chat_tokens([{"role": "user", "content": "Describe a cat as JSON."}])
        console.print(loom.complete(question, constraint=JsonSchema(Pet, whitespace=1)).text)

        heading("7. Input that would abort the engine is an error, and the model goes on.")
        for prompt in ([10**6], "\x04"):
            try:
                loom.complete(prompt)
            except LoomError as error:
                console.print(f"{prompt!r} -> {type(error).__name__}: {error}")

        heading("8. The receipt of 2 says what ran, and runs again.")
        receipt.save(path := STATE / "demo-receipt.json")
        console.print(f"model       sha256 {receipt.identity.model}")
        console.print(f"sampling    {receipt.to_dict()['sampling']}")
        for kind, records in (("transform", receipt.transforms), ("observer", receipt.observers)):
            for record in records:
                identity = record.id or "no identity"
                console.print(f"{kind:<12}{record.name}, {record.calls} calls, {identity}")
        console.print(f"receipt     {receipt.digest}\nsaved as    {path.relative_to(ROOT)}")
        replayed = loom.replay(Receipt.load(path), transforms=stages)
        console.print(f"the replay gives the same {replayed.matched} tokens: {bool(replayed)}")


if __name__ == "__main__":
    main()
