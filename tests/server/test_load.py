"""Many clients, clients that leave, a full queue, a lost session and stopping."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx2 as httpx
import openai
import pytest

from logit_loom.core import BackendError, Incompatible, Sampling, Site, SteeringVector
from logit_loom.runtime import Loom
from tests.server.serving import Gated, health, metric, serving
from tests.support.faults import Hooked, fail_once
from tests.support.waiting import eventually

LONG = {"model": "tiny", "prompt": "a", "max_tokens": 400, "temperature": 0}
SHORT = {**LONG, "max_tokens": 4}


@contextmanager
def gated(model, **settings):
    gate = Gated(model.backend)
    with serving(Loom(gate), **settings) as site, ThreadPoolExecutor(8) as threads:
        gate.held, site.submit = True, threads.submit
        gate.calls.clear()
        try:
            yield site, gate
        finally:
            gate.release()


def admitted(site, count):
    eventually(lambda: metric(site, "loom_requests_admitted") == count)


def dial(site, path, body):
    """A request on a connection of its own, which closing drops."""
    url, data = httpx.URL(site.url), json.dumps(body)
    connection = socket.create_connection((url.host, url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall((head + data).encode())
    return closing(connection)


def test_eight_clients_at_once_get_what_each_would_alone(site, model, named):
    def ask(n):
        steering = [{"name": name} for name in list(named)[: n % 3]]
        options = {"prompt": "shared " * 9 + "xy" * n, "seed": n, "max_tokens": 20 + n}
        answer = site.api.completions.create(
            model="tiny", stream=bool(n % 2), extra_body={"steering": steering}, **options
        )
        return "".join(it.choices[0].text for it in (answer if n % 2 else [answer]))

    def alone(n):
        options = {"sampling": Sampling(seed=n), "steering": list(named.values())[: n % 3]}
        return model.complete("shared " * 9 + "xy" * n, exact=True, max_tokens=20 + n, **options)

    with ThreadPoolExecutor(8) as threads:
        texts = list(threads.map(ask, range(16)))
    assert texts == [alone(n).text for n in range(16)]


def test_clients_share_decodes_and_a_plan_takes_turns_with_them(model):
    with gated(model) as (site, gate):
        answers = [site.submit(site.api.completions.create, **LONG) for _ in range(7)]
        admitted(site, 7)
        plan = {"prompt": "b" * 9, "max_tokens": 50}
        answers.append(site.submit(site.web.post, "/v1/plans", json=plan))
        admitted(site, 8)
        gate.release()
        assert len([answer.result() for answer in answers][-1].json()["tokens"]) == 50
    sizes = [len(rows) for rows in gate.decodes]
    during = sizes[sizes.index(9) :][:100]
    assert max(len({row.branch for row in rows}) for rows in gate.decodes) == 7
    assert during.count(1) in range(49, 53)


def test_chats_that_take_turns_each_keep_their_prefix(model):
    with serving(model, branches=2) as site:
        for turn in (1, 2):
            for who in "yz":
                prompt = "header " + who * 100 * turn
                usage = site.api.completions.create(**SHORT | {"prompt": prompt}).usage
                assert (usage.prompt_tokens_details.cached_tokens >= 107) == (turn == 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", LONG),
        ("/v1/completions", LONG | {"stream": True, "n": 3}),
        ("/v1/completions", LONG | {"prompt": "z" * 500, "echo": True, "logprobs": 1}),
        ("/v1/plans", {"prompt": "a", "max_tokens": 400}),
    ],
)
def test_a_dropped_connection_ends_its_work_within_a_step(model, path, body):
    with gated(model, branches=1) as (site, gate):
        with dial(site, path, body):
            eventually(lambda: gate.waiting)
        admitted(site, 0)
        assert metric(site, "loom_requests_total", status="499") == 1
        gate.release()
        assert site.api.completions.create(**SHORT | {"prompt": "new"}).usage.completion_tokens == 4
    ours = next(n for n, rows in enumerate(gate.decodes) if rows[0][:3] == (ord("n"), 0, 0))
    assert ours <= 2  # A chunk of the prompt, and the rest of that step.


def test_a_full_queue_answers_429_and_a_leaver_makes_room(model):
    with gated(model, branches=1, queue=2) as (site, gate):
        answers = [site.submit(site.api.completions.create, **SHORT) for _ in range(2)]
        eventually(lambda: gate.waiting)
        with dial(site, "/v1/completions", SHORT | {"prompt": "gone"}):
            admitted(site, 3)
            with pytest.raises(openai.RateLimitError, match="limit of 3") as caught:
                site.api.completions.create(stream=True, **SHORT)
            assert caught.value.response.headers["retry-after"] == "1"
            assert health(site)["status"] == "ok"
        admitted(site, 2)
        answers.append(site.submit(site.api.completions.create, **SHORT))
        admitted(site, 3)
        gate.release()
        assert [it.result().usage.completion_tokens for it in answers] == [4, 4, 4]
    assert ord("g") not in {rows[0].token for rows in gate.decodes if not rows[0].position}


def test_a_poisoned_session_is_replaced_and_health_says_so_meanwhile(model):
    class Slow(Hooked):
        may_open, refusals = threading.Event(), 0

        def open(self, allocation):
            assert self.may_open.wait(60)
            if self.refusals:
                self.refusals -= 1
                raise BackendError("no memory yet")
            return super().open(allocation)

    backend = Slow(model.backend)
    backend.may_open.set()
    with serving(Loom(backend), exact=True) as site:
        before = site.api.completions.create(**SHORT).choices[0].text
        backend.may_open.clear()
        backend.before, backend.refusals = fail_once(RuntimeError("device lost"), at=3), 1
        with pytest.raises(openai.APIError, match="poisoned.*device lost"):
            list(site.api.completions.create(stream=True, **LONG))
        eventually(lambda: health(site)["status"] == "recovering")
        assert site.web.get("/health").status_code == 503
        with pytest.raises(openai.InternalServerError, match="503.*being replaced"):
            site.api.completions.create(**SHORT)
        backend.may_open.set()
        eventually(lambda: health(site)["status"] == "ok")
        assert site.api.completions.create(**SHORT).choices[0].text == before
        assert metric(site, "loom_sessions_replaced_total") == 1


def test_a_failed_decode_costs_one_request(model):
    backend = Hooked(model.backend)
    with serving(Loom(backend)) as site:
        backend.before = fail_once(BackendError("no room"), at=2)
        with pytest.raises(openai.InternalServerError, match="500.*no room"):
            site.api.completions.create(**SHORT)
        assert site.api.completions.create(**SHORT).usage.completion_tokens == 4
        assert metric(site, "loom_sessions_replaced_total") == 0


def refuses(site):
    try:
        dial(site, "/health", None).thing.close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("drain", [30, 0.05])
def test_stopping_lets_requests_end_for_as_long_as_it_drains(model, drain):
    with gated(model, branches=1, drain=drain) as (site, gate):
        answers = [site.submit(site.api.completions.create, **SHORT) for _ in range(2)]
        admitted(site, 2)
        site.server.stop()
        eventually(lambda: refuses(site))
        if drain == 30:
            gate.release()
            assert [it.result().usage.completion_tokens for it in answers] == [4, 4]
        else:
            assert all("stopped before" in str(it.exception()) for it in answers)


def test_steering_that_does_not_fit_stops_the_start(model):
    narrow = SteeringVector({Site("residual", 0): [1.0, 2.0]})
    with pytest.raises(Incompatible, match="shape"), serving(model, steering={"narrow": narrow}):
        pass
