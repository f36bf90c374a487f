"""``loom run --batch``: many plans through a pool, into a file that a kill cannot spoil."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from logit_loom.core import (
    CancellationToken,
    Cancelled,
    Incompatible,
    InvalidInput,
    checks,
)
from logit_loom.core.gguf import model_digest, model_parts
from logit_loom.executor import LocalPool, Pool, ProcessPool, RayPool
from logit_loom.runtime import Loom, TextPlan

from .batch_files import Results, Row, read_rows
from .output import note, progress, write_json


def _option(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Batches", **more)


Plans = Annotated[Path | None, _option("A file with one text plan on each line.")]
Output = Annotated[Path | None, _option("Its results; an earlier run's go on.", "--output", "-o")]
Workers = Annotated[int | None, _option("Run it in so many processes, or Ray actors.")]
Ray = Annotated[str | None, _option("Run it on this Ray cluster, or auto.", metavar="ADDRESS")]


class Setup(NamedTuple):
    """What each worker needs. Paths are absolute."""

    model: Path
    digest: str
    folder: Path
    exact: bool
    device: str
    threads: int | None


class Summary(NamedTuple):
    rows: int
    done: int
    resumed: int
    """Of those done, how many an earlier run had left."""
    failed: int

    def report(self, as_json: bool) -> None:
        if as_json:
            write_json(self._asdict())
            return
        rest = "; the same command goes on from here" if self.done < self.rows else ""
        note(
            f"[{self.done:,} of {self.rows:,} plans done, {self.resumed:,} of them earlier, "
            f"{self.failed:,} failed{rest}]"
        )


def run_batch(
    model: Path,
    plans: Path,
    output: Path,
    *,
    workers: int | None = None,
    ray: str | None = None,
    exact: bool = False,
    device: str = "auto",
    threads: int | None = None,
    cancel: CancellationToken | None = None,
) -> Summary:
    """Run the rows that ``output`` lacks. If cancelled, it has those that were done in order."""
    if workers is not None:
        checks.integer("--workers", workers, 1, 4096)
    if threads is None and (ray or (workers or 1) > 1):
        threads = 1 if ray else max((os.cpu_count() or 1) // (workers or 1), 1)
    digest = model_digest(model_parts(model))
    setup = Setup(model.absolute(), digest, plans.absolute().parent, exact, device, threads)
    if not (total := sum(1 for _ in read_rows(plans))):
        raise InvalidInput(f"{plans} has no plans; write one on each line")
    with closing(Results(output, digest, exact)) as results:
        resumed = results.take_up(read_rows(plans))
        rows, jobs = tee(islice(read_rows(plans), resumed, None))
        if resumed < total:
            with _pool(setup, workers, ray) as pool, progress() as update:
                show = partial(update, f"Running {total - resumed:,} plans")
                show(resumed, total)
                with suppress(Cancelled):
                    for outcome, row in zip(pool.map(jobs, cancel=cancel), rows, strict=True):
                        results.add(row, outcome)
                        show(results.count, total)
    return Summary(total, results.count, resumed, results.failed)


def _pool(setup: Setup, workers: int | None, ray: str | None) -> Pool[Row, dict[str, Any]]:
    factory = partial(_worker, setup)
    if ray:
        wants_gpu = setup.device not in ("auto", "cpu")
        resources = {"CPU": setup.threads or 1, **({"GPU": 1} if wants_gpu else {})}
        return RayPool(factory, workers, address=ray, resources=resources)
    return LocalPool(factory) if workers is None else ProcessPool(factory, workers)


@contextmanager
def _worker(setup: Setup) -> Iterator[Callable[[Row, CancellationToken], dict[str, Any]]]:
    with Loom.load(setup.model, device=setup.device, threads=setup.threads) as loom:
        if (found := loom.info.identity.model) != setup.digest:
            raise Incompatible(
                f"a worker's {setup.model} has the digest {found}, not {setup.digest}"
            )

        def work(row: Row, cancel: CancellationToken) -> dict[str, Any]:
            fields = row.fields()
            fields.pop("id", None)
            plan = TextPlan.from_dict(
                fields | {"exact": True} if setup.exact else fields, folder=setup.folder
            )
            return loom.run(plan, cancel=cancel).to_dict()

        yield work
