import argparse
import importlib
import sys

from .harness import MIN_PAIRS, Settings

BENCHMARKS = ("text",)

parser = argparse.ArgumentParser(prog="python -m xtask bench")
parser.add_argument("name", choices=BENCHMARKS)
parser.add_argument("--pairs", type=int, default=61, help=f"at least {MIN_PAIRS}")
parser.add_argument("--threads", type=int, default=2)
arguments = parser.parse_args()
if arguments.pairs < MIN_PAIRS:
    parser.error(f"a ratio needs at least {MIN_PAIRS} pairs")
benchmark = importlib.import_module(f"{__package__}.{arguments.name}")
sys.exit(0 if benchmark.run(Settings(arguments.pairs, arguments.threads)) else 1)
