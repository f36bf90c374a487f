"""``loom run --batch``: in this process where that will do, and as a process to be killed."""

import ipaddress
import json
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from logit_loom.cli import batch_files
from logit_loom.cli.batch import Summary, run_batch
from logit_loom.cli.batch_files import Results, read_rows
from logit_loom.core import InvalidInput, Sampling, file_digest
from logit_loom.llamacpp.context import LlamaContext
from tests.support.ray_cluster import ray_cluster
from tests.support.waiting import eventually

LOOM = [sys.executable, "-m", "logit_loom.cli"]
DATA = Path(__file__).parents[1] / "data"
ROWS = 60


def plan(n, tokens=100):
    fields = {"id": n, "prompt": f"é {n}", "max_tokens": tokens, "sampling": {"seed": n}}
    return json.dumps(fields, ensure_ascii=False)


def read(path):
    """Without what depends on the moment: times, threads, and so digests."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    for row in rows:
        row.pop("attempts", None)
        for name in ("seconds", "placement", "digest"):
            row.get("result", {}).get("receipt", {}).pop(name, None)
    return rows


def written(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.fixture(scope="module")
def model_path(zoo):
    return zoo.path("dense")


@pytest.fixture
def small(model_path, tmp_path):
    plans, output = tmp_path / "plans.jsonl", tmp_path / "results.jsonl"
    plans.write_text("".join(plan(n, 3) + "\n" for n in range(4)), "utf-8")
    return model_path, plans, output


@pytest.fixture(scope="module")
def long(model_path, tmp_path_factory):
    """The command for many plans, less its output, and what one process makes of them."""
    folder = tmp_path_factory.mktemp("batch")
    (plans := folder / "plans.jsonl").write_text("\n".join(map(plan, range(ROWS))), "utf-8")
    run_batch(model_path, plans, folder / "one.jsonl", exact=True, threads=1)
    return [*LOOM, "run", model_path, "--batch", plans, "--exact"], read(folder / "one.jsonl")


def test_rows_are_the_librarys_results(long, zoo):
    for n in (0, ROWS - 1):
        row, options = long[1][n], {"max_tokens": 100, "sampling": Sampling(seed=n)}
        expected = zoo("dense").complete(f"é {n}", exact=True, **options)
        assert (row["id"], row["line"], row["result"]["tokens"]) == (n, n + 1, expected.tokens)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\t\n\ufeff")],
)
def test_a_file_as_people_save_it_has_the_same_rows(tmp_path, encoding, newline):
    lines = [plan(1), '{"prompt": "a\u2028b\x85c"}']
    (path := tmp_path / "plans.jsonl").write_bytes(newline.join(["", *lines]).encode(encoding))
    assert [row.text for row in read_rows(path)] == lines


def test_a_bad_row_has_its_error_and_the_others_their_results(small, monkeypatch):
    monkeypatch.setattr(batch_files, "MAX_ROW", 3000)
    bad = {
        b"{": "line 3 is not valid JSON",
        b"[]": "must hold an object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"id": "x", "promt": "a"}': "did you mean 'prompt'",
        b'{"prompt": [999]}': "0 to 262",
        b'{"restore": "absent.loom"}': "does not exist",
        b'{"id": ' + b"[" * 1200 + b"]" * 1200 + b"}": "nested",
        b'{"prompt": "' + b"z" * 9000 + b'"}': "longer than the limit",
    }
    _, plans, output = small
    plans.write_bytes(b"\n".join([plan(0, 3).encode(), b"", *bad, plan(0, 3).encode()]))
    assert run_batch(*small) == Summary(rows=10, done=10, resumed=0, failed=8)
    first, *failed, last = read(output)
    assert first["result"] == last["result"]
    for row, says in zip(failed, bad.values(), strict=True):
        assert says in row["error"]["message"]
    assert (failed[3]["id"], failed[3]["line"], last["line"]) == ("x", 6, 11)
    assert run_batch(*small) == Summary(rows=10, done=10, resumed=10, failed=8)


def test_plans_that_share_decodes_give_what_they_give_alone(small, tmp_path):
    _, plans, output = small
    sampled = {"prompt": "a b", "sampling": {"seed": 1, "logit_bias": {"257": -1e9}}}
    scale = {"kind": "scale", "site": "residual:0", "factor": 2}
    unlike = [
        {**sampled, "context": 8},
        {**sampled, "context": 8, "keep": [1, 2], "max_tokens": 12},
        {**sampled, "context": 12, "max_tokens": 40},
        {**sampled, "max_tokens": 3, "captures": [{"sites": "residual:0", "keep": "digest"}]},
        {**sampled, "max_tokens": 3, "steering": [scale]},
        {**sampled, "context": 8, "speculation": {"kind": "prompt-lookup", "max_tokens": 64}},
        {"prompt": [999]},
        {"promt": "a"},
    ]
    lines = [*map(json.dumps, unlike), *(plan(n, 3 + n) for n in range(9))]
    plans.write_text("\n".join(lines), "utf-8")
    run_batch(small[0], plans, alone := tmp_path / "alone.jsonl", exact=True)
    assert run_batch(*small, exact=True, branches=3).failed == 3
    rows = read(output), read(alone)
    sizes = [
        [row.get("result", {}).get("receipt", {}).pop("allocation", {}) for row in it]
        for it in rows
    ]
    assert [size["branches"] for size in sizes[0][8:]] == [3] * 9
    assert rows[0] == rows[1]


def test_a_row_that_poisons_a_shared_context_fails_alone(small, monkeypatch):
    decode = LlamaContext.decode

    def fragile(context, rows):
        if any(row.token == ord("2") and row.position == 3 for row in rows):
            raise RuntimeError("device lost")
        return decode(context, rows)

    monkeypatch.setattr(LlamaContext, "decode", fragile)
    run_batch(*small, branches=4)
    kinds = [(row["id"], row.get("error", {}).get("type")) for row in read(small[2])]
    assert kinds == [(0, None), (1, None), (2, "Poisoned"), (3, None)]


def test_it_goes_on_from_wherever_the_output_was_cut(small):
    _, plans, output = small
    run_batch(*small)
    whole, expected = output.read_bytes(), read(output)
    end = whole.index(b"\n")
    for cut in (whole[:0], whole[:5], whole[:end], whole[: end + 1] + b"\0" * 99, whole[:-1]):
        output.write_bytes(cut)
        assert run_batch(*small).resumed == cut.count(b"\n")
        assert read(output) == expected
        assert output.read_bytes().startswith(cut[: cut.rfind(b"\n") + 1])
    plans.write_text(f"\n{plans.read_text('utf-8')}{plan(9, 3)}", "utf-8")
    assert run_batch(*small) == Summary(rows=5, done=5, resumed=4, failed=0)


def test_an_output_that_is_not_this_batchs_is_left_alone(small, tiny_path, tmp_path):
    model, plans, output = small
    run_batch(*small)
    (notes := tmp_path / "notes").write_text("no newline")
    (other := tmp_path / "other").write_text(plan(0, 3) + "\n" + plan(7, 3), "utf-8")
    (fewer := tmp_path / "fewer").write_text(plan(0, 3), "utf-8")
    for arguments, options, says in [
        ((model, plans, notes), {}, "not a batch's result"),
        ((model, plans, plans), {}, "not a batch's result"),
        ((model, other, output), {}, "row 2 is not for the plan on line 2"),
        ((model, fewer, output), {}, "no plan left"),
        ((tiny_path, plans, output), {}, "row 1 is not for"),
        (small, {"exact": True}, "row 1 is not for"),
    ]:
        before = arguments[2].read_bytes()
        with pytest.raises(InvalidInput, match=says):
            run_batch(*arguments, **options)
        assert arguments[2].read_bytes() == before
    writing = Results(output, file_digest(model), False)
    with closing(writing), pytest.raises(InvalidInput, match="another batch is writing"):
        run_batch(*small)


@pytest.mark.parametrize(("text", "says"), [("[\n{}\n]", "jq -c"), ("\n", "has no plans")])
def test_a_file_that_is_no_batch(small, text, says):
    small[1].write_text(text)
    with pytest.raises(InvalidInput, match=says):
        run_batch(*small)
    assert not small[2].exists()


def test_results_of_version_1_can_still_be_taken_up(tmp_path):
    (output := tmp_path / "results.jsonl").write_bytes(
        (DATA / "batch-results-1.jsonl").read_bytes()
    )
    model = read(output)[0]["result"]["receipt"]["identity"]["model"]
    with closing(Results(output, model, False)) as results:
        assert (results.take_up(read_rows(DATA / "batch-plans-1.jsonl")), results.failed) == (2, 1)


def test_the_command_goes_on_after_ctrl_c_and_after_a_kill(long, tmp_path):
    output = tmp_path / "results.jsonl"
    command = [*long[0], "-o", output, "--threads", "1"]
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = written(output)
        with subprocess.Popen(command, stderr=PIPE) as process:
            eventually(lambda: written(output) > before + 2)  # noqa: B023
            process.send_signal(number)
            assert process.wait() == status
    kept = output.read_bytes().rpartition(b"\n")[0]
    done = subprocess.run([*command, "--workers", "2", "--json"], capture_output=True, check=True)
    assert 6 <= json.loads(done.stdout)["resumed"] == kept.count(b"\n") + 1 < ROWS
    assert output.read_bytes().startswith(kept)
    assert read(output) == long[1]


def test_the_commands_statuses(small):
    model, plans, output = small
    plans.write_text("{}")
    for arguments, status, says in [
        (["-o", output], 1, "on line 1: plan is not valid: a plan starts from a prompt"),
        ([], 2, "--batch needs -o"),
        (["-o", output, "--seed", "1"], 2, "--seed cannot go with --batch"),
    ]:
        command = [*LOOM, "run", model, "--batch", plans, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stdout, says in done.stderr) == (status, "", True), (
            done.stderr
        )


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as running:
        yield running


def actors(cluster):
    found = []
    for process in cluster.processes():
        with suppress(psutil.Error, IndexError):
            if process.cmdline()[0].startswith("ray::Host.call"):
                found.append(process)
    return found


def test_on_ray_a_killed_worker_changes_no_result(long, cluster, tmp_path):
    output = tmp_path / "results.jsonl"
    command = [*long[0], "-o", output, "--ray", cluster.address]
    with subprocess.Popen(command, env=cluster.env, stderr=PIPE, text=True) as driver:
        eventually(lambda: written(output) >= ROWS // 2 or driver.poll() is not None)
        max(eventually(lambda: actors(cluster)), key=lambda it: it.cpu_times().user).kill()
        said = driver.communicate()[1]
    assert (driver.returncode, "starting another" in said) == (0, True), said
    assert b'"attempts": 2' in output.read_bytes()
    assert read(output) == long[1]


def test_the_cluster_listens_on_loopback_alone(cluster):
    sockets = [it for process in cluster.processes() for it in process.net_connections("tcp")]
    ends = {ipaddress.ip_address(it.laddr.ip) for it in sockets}
    assert ends
    assert all((getattr(end, "ipv4_mapped", None) or end).is_loopback for end in ends), ends


RAY_POOL = """
import functools, pathlib, sys, threading
from logit_loom.core import *
from logit_loom.executor import RayPool
from tests.executor.workers import worker
from tests.support.waiting import eventually
import pytest

folder, cancel = pathlib.Path(sys.argv[2]), CancellationToken()
factory = functools.partial(worker, folder)
# Only one of the three can ever be placed, which must hold up no job.
with RayPool(factory, 3, address=sys.argv[1], resources={"CPU": 2}) as pool:
    pytest.raises(Unsupported, RayPool, factory, resources={"GPU": 1})
    a, b, c = pool.map([("divide", 2), ("refuse", "no"), ("divide", 4)])
    assert (a.value, type(b.error), c.value) == (0.5, InvalidInput, 0.25)
    begun = (folder / "waiting").exists
    threading.Thread(target=lambda: (eventually(begun), cancel.cancel())).start()
    pytest.raises(Cancelled, list, pool.map([("wait", 0)], cancel=cancel))
"""


def test_rays_pool_fails_cancels_and_cleans_up_as_the_others_do(cluster, tmp_path):
    command = [sys.executable, "-c", RAY_POOL, cluster.address, tmp_path]
    subprocess.run(command, env=cluster.env, check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["told", "waiting"]


def test_an_address_with_no_cluster(small):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{silent.getsockname()[1]}", "local"):
            with pytest.raises(InvalidInput, match="no Ray cluster at"):
                run_batch(*small, ray=address)
