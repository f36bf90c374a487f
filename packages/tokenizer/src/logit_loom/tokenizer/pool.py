"""An ordered, bounded map over threads, of which the caller's is one.

A caller that only waited would wake for every result, and take a core and the GIL from the others
each time. So while the result that is due is not ready, it takes a job itself.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], threads: int, queue: int
) -> Generator[R, None, None]:
    """``map(work, items)``, at most ``queue`` items ahead. Closing it ends the threads."""
    if threads == 1:
        yield from map(work, items)
        return
    pending: deque[tuple[T, Future[R]]] = deque()

    def take_one() -> bool:
        for place, (item, future) in enumerate(pending):
            if future.cancel():
                pending[place] = item, (mine := Future[R]())
                mine.set_result(work(item))
                return True
        return False

    def next_result() -> R:
        while not pending[0][1].done() and take_one():
            pass
        return pending.popleft()[1].result()

    pool = ThreadPoolExecutor(threads - 1, "logit-loom-tokenizer")
    try:
        for item in items:
            pending.append((item, pool.submit(work, item)))
            if len(pending) >= queue:
                yield next_result()
        while pending:
            yield next_result()
    finally:
        pool.shutdown(cancel_futures=True)
