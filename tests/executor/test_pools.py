"""What every pool promises. Ray's turn is in tests/cli/test_batch.py."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import psutil
import pytest

from logit_loom.core import (
    Busy,
    CallbackError,
    CancellationToken,
    Cancelled,
    Closed,
    InvalidInput,
    Poisoned,
)
from logit_loom.executor import LocalPool, ProcessPool, WorkerLost
from tests.executor import workers
from tests.support.waiting import eventually
from xtask.environment import ROOT

KINDS = {"local": LocalPool, "processes": partial(ProcessPool, workers=2)}


@pytest.fixture(scope="module", params=KINDS)
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    with KINDS[request.param](partial(workers.worker, folder)) as pool:
        yield pool, folder
    assert not list(folder.glob("open-*"))


def values(pool, jobs):
    return [outcome.result() for outcome in pool.map(jobs)]


def test_results_keep_the_order_of_the_jobs(shared):
    naps = [0.1, 0, 0.02, *[0] * 100, 0.01]
    assert values(shared[0], [("nap", nap) for nap in naps]) == naps
    assert values(shared[0], []) == []


def test_workers_stay_loaded_between_maps(shared):
    assert len({name for _ in range(3) for name in values(shared[0], [("who", 0)] * 8)}) <= 2


def test_a_failure_belongs_to_its_job(shared):
    jobs = [("divide", 2), ("refuse", "too long"), ("divide", 0), ("divide", 4)]
    first, refused, broke, last = shared[0].map(jobs)
    assert (first.value, last.value) == (0.5, 0.25)
    with pytest.raises(InvalidInput, match="too long"):
        refused.result()
    with pytest.raises(CallbackError, match="ZeroDivisionError"):
        broke.result()


def test_endless_jobs_are_read_lazily_and_one_map_runs_at_a_time(shared):
    numbers = itertools.count()
    outcomes = shared[0].map(("echo", n) for n in numbers)
    assert [next(outcomes).value for _ in range(5)] == [0, 1, 2, 3, 4]
    with pytest.raises(Busy):
        values(shared[0], [])
    outcomes.close()
    assert next(numbers) < 50
    assert values(shared[0], [("echo", "again")]) == ["again"]


def test_cancelling_reaches_the_running_job_and_spares_the_next_map(shared):
    (pool, folder), cancel = shared, CancellationToken()
    threading.Thread(
        target=lambda: (eventually((folder / "waiting").exists), cancel.cancel())
    ).start()
    with pytest.raises(Cancelled):
        list(pool.map([("wait", 0)], cancel=cancel))
    eventually((folder / "told").exists)
    assert values(pool, [("echo", 1)]) == [1]


def test_a_poisoned_worker_is_made_afresh(tmp_path):
    with LocalPool(partial(workers.worker, tmp_path)) as pool:
        before, poisoned, after = pool.map([("who", 0), ("poison", "lost"), ("who", 0)])
        assert isinstance(poisoned.error, Poisoned)
        assert before.value != after.value
        assert len(list(tmp_path.glob("open-*"))) == 1
    with pytest.raises(Closed):
        values(pool, [])


@pytest.mark.parametrize("kind", KINDS)
def test_a_factorys_failure_is_raised(kind):
    with KINDS[kind](workers.broken) as pool, pytest.raises(InvalidInput, match="no such model"):
        values(pool, [("echo", 1)])


def test_a_killed_workers_job_runs_again_but_not_for_ever(tmp_path):
    with ProcessPool(partial(workers.worker, tmp_path), 1, retries=1) as pool:
        once, fine, always, last = pool.map([("die", "once"), ("echo", 1), ("die", None), ("e", 2)])
    assert (once.value, once.attempts, fine.value, fine.attempts) == ("once", 2, 1, 1)
    assert last.value == 2
    with pytest.raises(WorkerLost, match="signal 9 during this job, on attempt 2"):
        always.result()


def test_a_worker_that_dies_while_loading_is_given_up():
    with ProcessPool(workers.fatal, 1, retries=0) as pool, pytest.raises(WorkerLost, match="load"):
        values(pool, [("echo", 1)])


def test_what_cannot_be_pickled_fails_alone(tmp_path):
    with pytest.raises(InvalidInput, match="factory cannot be pickled"):
        ProcessPool(lambda: None, 1)
    with ProcessPool(partial(workers.worker, tmp_path), 1, retries=0) as pool:
        jobs = [("echo", lambda: 0), ("lock", 0), ("echo", 1), ("exit", 0)]
        job, result, fine, left = pool.map(jobs)
    assert "cannot be pickled" in str(job.error)
    assert "does not survive pickling" in str(result.error)
    assert fine.value == 1
    assert isinstance(left.error, WorkerLost)


def test_workers_clean_up_and_end_when_their_parent_is_killed(tmp_path):
    script = (
        "import functools, sys; from logit_loom.executor import ProcessPool;"
        "from tests.executor.workers import worker;"
        "list(ProcessPool(functools.partial(worker, sys.argv[1]), 1).map([('wait', 0)]))"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT) as parent:
        eventually((tmp_path / "waiting").exists)
        (mark,) = tmp_path.glob("open-*")
        child = psutil.Process(int(mark.read_text()))
        os.kill(parent.pid, signal.SIGKILL)
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not mark.exists()
