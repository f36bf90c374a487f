"""Continuous batching for asyncio."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Self, Unpack

from logit_loom.core import Busy, Closed, LoomError, Poisoned
from logit_loom.core.prompts import Prompt
from logit_loom.transforms import Event

from .batching import Batcher, Job
from .generation import Generation
from .pool import Pool
from .request import Options, read_prompt_and_options
from .run import Run
from .step import own_copy

Message = Event | Generation | LoomError
Deliver = Callable[[Message], None]


class Scheduler:
    """Serves any number of tasks from one session, with one decode call for each step.

    Use it in ``async with``. Decoding, and so every transform and observer, runs on one worker
    thread. Requests wait for a slot in the order in which they came.
    """

    def __init__(self, open_pool: Callable[[], Pool]) -> None:
        self._open_pool = open_pool
        self._pool: Pool | None = None
        self._inbox: queue.SimpleQueue[tuple[Job, Deliver] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    async def __aenter__(self) -> Self:
        if self._worker:
            raise Closed("a scheduler can be entered only once; make another")
        self._pool = pool = await asyncio.to_thread(self._open_pool)
        self._worker = threading.Thread(
            target=self._serve, args=(pool,), name="logit-loom-scheduler", daemon=True
        )
        self._worker.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        """End every request as cancelled, and free the session."""
        self._pool = None
        self._inbox.put(None)
        if self._worker:
            await asyncio.to_thread(self._worker.join)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> "AsyncStream":
        """The events of one generation. It starts when it is first iterated."""
        pool = self._require_open()
        context = pool.decoder.allocation.context
        job = Job(*read_prompt_and_options(pool.model, pool.tokenizer, prompt, options, context))
        job.check(pool.decoder)
        return AsyncStream(job, self._submit)

    async def complete(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        stream = self.stream(prompt, **options)
        async with aclosing(aiter(stream)) as events:
            async for _ in events:
                pass
        return stream.result

    def _require_open(self) -> Pool:
        if self._pool is None:
            raise Closed("this scheduler is not open; use it inside `async with`")
        return self._pool

    def _submit(self, job: Job, deliver: Deliver) -> None:
        self._require_open()
        self._inbox.put((job, deliver))

    def _serve(self, pool: Pool) -> None:
        batcher, clients = Batcher(pool.decoder), dict[Job, _Client]()
        closing, broken = False, None
        while batcher or not closing:
            while not closing and (not batcher or not self._inbox.empty()):
                if item := self._inbox.get():
                    clients[item[0]] = _Client(item[1])
                    batcher.waiting.append(item[0])
                else:
                    closing = True
                    for job in clients:
                        job.halted = True
            try:
                if broken:
                    raise broken
                for job, run in batcher.step():
                    clients[job].tell(run)
                    if run.result:
                        del clients[job]
            except BaseException as error:  # Nothing above this thread could catch it.
                broken = error
                poisoned = Poisoned(f"the scheduler's worker was stopped by {error!r}")
                while clients:
                    clients.popitem()[1].deliver(own_copy(poisoned))
                batcher = Batcher(pool.decoder)
        pool.close()


class _Client:
    def __init__(self, deliver: Deliver) -> None:
        self.deliver = deliver
        self._told = 0

    def tell(self, run: Run) -> None:
        if run.error:
            self.deliver(run.error)
            return
        for event in run.events[self._told :]:
            self.deliver(event)
        self._told = len(run.events)
        if run.result:
            self.deliver(run.result)
            self.deliver(run.last_event())


class AsyncStream:
    """Events for ``async for``. Leaving the loop, or cancelling its task, frees the slot."""

    def __init__(self, job: Job, submit: Callable[[Job, Deliver], None]) -> None:
        self._job = job
        self._submit = submit
        self._started = False
        self._result: Generation | None = None

    @property
    def result(self) -> Generation:
        if self._result is None:
            raise Busy("this stream has not ended; iterate to its end")
        return self._result

    async def __aiter__(self) -> AsyncGenerator[Event, None]:
        if self._started:
            raise Busy("this stream has been iterated already")
        self._started = True
        loop, messages = asyncio.get_running_loop(), asyncio.Queue[Message]()

        def deliver(message: Message) -> None:
            with suppress(RuntimeError):  # The loop is gone, and the listener with it.
                loop.call_soon_threadsafe(messages.put_nowait, message)

        self._submit(self._job, deliver)
        try:
            while True:
                match await messages.get():
                    case LoomError() as error:
                        raise error
                    case Generation() as result:
                        self._result = result
                    case Event() as event:
                        yield event
                        if event.token is None:
                            return
        finally:
            self._job.halted = True
