"""Interleaved pairs, and how their results are printed."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

MIN_PAIRS = 7

Contender: TypeAlias = Callable[[], float]
"""Does its work once, and gives its speed."""


class Settings(NamedTuple):
    pairs: int
    threads: int


def speed(work: Callable[[], int]) -> float:
    """Units per second, for work that returns how many units it did."""
    began = time.perf_counter()
    return work() / (time.perf_counter() - began)


class Report:
    """Prints figures as they come, and remembers whether all met their targets."""

    def __init__(self, settings: Settings) -> None:
        self.pairs = settings.pairs
        self.passed = True

    def compare(
        self,
        name: str,
        contender: Contender,
        baseline: Contender,
        target: float | None = None,
        *,
        slow: bool = False,
    ) -> None:
        """The median ratio of speeds over adjacent runs, which take turns to go first."""
        contender(), baseline()  # Warm both up.
        runs = []
        for pair in range(MIN_PAIRS if slow else self.pairs):
            if pair % 2:
                runs.append((contender(), baseline()))
            else:
                runs.append((baseline(), contender())[::-1])
        ratios = [ours / theirs for ours, theirs in runs]
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        low, ratio, high = statistics.quantiles(ratios, n=4)
        figure = f"{ratio:.3f}  (quartiles {low:.3f}-{high:.3f}; {ours:.1f} and {theirs:.1f}/s)"
        self.line(name, figure, None if target is None else (f">= {target}", ratio >= target))

    def line(self, name: str, figure: str, target: tuple[str, bool] | None = None) -> None:
        verdict = ""
        if target:
            verdict = f"  target {target[0]}: {'met' if target[1] else 'MISSED'}"
            self.passed &= target[1]
        print(f"  {name:<52}{figure}{verdict}", flush=True)


def resident_bytes() -> int:
    if (statm := Path("/proc/self/statm")).exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024
