"""What the runbooks share: their command line and the schema of their reports."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from logit_loom.core import LoomError, Receipt
from logit_loom.core.documents import Document
from logit_loom.models import locate, verify
from logit_loom.runtime import Loom


class Findings(NamedTuple):
    checks: dict[str, bool]
    facts: dict[str, int | str]
    """Counts and positions, from which no generated text can be read."""
    receipts: list[Receipt]
    output: dict[str, Any]
    """Whatever shows the generated text or tokens."""


class Report(Document, frozen=True):
    FORMAT = "logit-loom/runbook-report"

    runbook: str
    passed: bool
    checks: dict[str, bool]
    facts: dict[str, int | str]
    model: str
    receipts: list[str]
    output: dict[str, Any] | None = None


def main(name: str, experiment: Callable[[Loom], Findings], *, verified: bool = False) -> None:
    """With ``verified``, the model must be a profile, and its files are checked first."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("model", help="a GGUF file, or the id of a fetched profile")
    parser.add_argument("--no-output", action="store_true", help="leave out the generated output")
    arguments = parser.parse_args()
    try:
        if verified and not (verification := verify(arguments.model)).ok:
            wrong = ", ".join(f"{f.name} is {f.status}" for f in verification.files if not f.ok)
            parser.exit(1, f"error: {arguments.model} does not verify: {wrong}\n")
        with Loom.load(locate(arguments.model)) as loom:
            checks, facts, receipts, output = experiment(loom)
    except LoomError as error:
        parser.exit(2, f"error: {error}\n")
    if verified:
        hashes = [file.sha256 for file in verification.files]
        checks = {"loaded_the_verified_file": loom.info.identity.model in hashes, **checks}
        facts = {"verification": verification.digest, **facts}
    report = Report(
        runbook=name,
        passed=all(checks.values()),
        checks=checks,
        facts=facts,
        model=loom.info.identity.model,
        receipts=[receipt.digest for receipt in receipts],
        output=None if arguments.no_output else output,
    )
    print(report.to_json(), end="")
    sys.exit(0 if report.passed else 1)
