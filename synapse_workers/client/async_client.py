"""`AsyncClient`, the asyncio adapter of `Client`.

Most methods run the blocking method of the same name in a thread pool, and share its docstring. `wait`,
`events` and `watch` can take any length of time, so they occupy no thread: they await notifications from one
shared `RunWatcher`.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Concatenate, Self, get_origin

from neuron_core.errors import UsageError
from synapse_workers.client.sync_client import Client, WorkflowSource
from synapse_workers.errors import UnknownRun
from synapse_workers.ledger import queries
from synapse_workers.ledger.event_feed import EventFeed
from synapse_workers.ledger.users import UserRepository
from synapse_workers.ledger.watcher import RunListener, RunWatcher
from synapse_workers.runs import OPEN_STATUSES, Event, Run

_THREAD_COUNT = 8
_CLOSED_MESSAGE = "This AsyncClient has been closed."


class _ThreadPoolAdapter:
    """Runs the methods of a blocking object in a dedicated thread pool.

    A slow Redis can occupy every thread of that pool without starving the event loop's default executor.
    """

    def __init__(self, delegate: Any, executor: ThreadPoolExecutor) -> None:
        self._delegate, self._executor = delegate, executor

    async def _run_in_thread[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        call = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
        try:
            future = self._executor.submit(call)
        except RuntimeError:
            raise UsageError(_CLOSED_MESSAGE) from None
        return await asyncio.wrap_future(future)


def wrap_as_coroutine[**P, T](
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Return a coroutine method that calls the delegate's method of the same name as `method` in a thread."""

    @functools.wraps(method)
    async def call_in_thread(self: _ThreadPoolAdapter, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._run_in_thread(getattr(self._delegate, method.__name__), *args, **kwargs)
        return result

    return call_in_thread


def wrap_as_async_generator[**P, T](
    method: Callable[Concatenate[Any, P], Iterator[T]], batch_size: int = 50
) -> Callable[Concatenate[Any, P], AsyncGenerator[T]]:
    """Like `wrap_as_coroutine`, for a `method` that returns an iterator.

    The resulting async generator fetches up to `batch_size` items in each call to the thread pool.
    """

    @functools.wraps(method)
    async def iterate_in_thread(
        self: _ThreadPoolAdapter, /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[T]:
        items = await self._run_in_thread(getattr(self._delegate, method.__name__), *args, **kwargs)
        while batch := await self._run_in_thread(lambda: list(islice(items, batch_size))):
            for item in batch:
                yield item

    return iterate_in_thread


class AsyncUsers(_ThreadPoolAdapter):
    """The methods of `UserRepository`, as coroutines."""

    add = wrap_as_coroutine(UserRepository.add)
    remove = wrap_as_coroutine(UserRepository.remove)
    list = wrap_as_coroutine(UserRepository.list)
    has_users = wrap_as_coroutine(UserRepository.has_users)
    authenticate = wrap_as_coroutine(UserRepository.authenticate)


class AsyncClient(_ThreadPoolAdapter):
    """The methods of `Client`, as coroutines, or as async generators where `Client` returns an iterator.

    The constructor blocks while it connects, so create one instance when the application starts, and use it
    in an `async with` block. Any number of coroutines can be in `wait`, `events` and `watch` at once: one
    thread and one connection serve them all. After `close`, each request raises `UsageError`.

    Attributes:
        embedded: Whether the client uses the embedded Redis.
        users: The accounts that can use the HTTP API and the console.
    """

    def __init__(
        self, redis_url: str | None = None, *, patience: float = 300, ephemeral: bool = False
    ) -> None:
        """Connect to Redis. The arguments and the errors are those of `Client`."""
        self._attach_client(Client(redis_url, patience=patience, ephemeral=ephemeral))

    @classmethod
    def from_client(cls, client: Client) -> Self:
        """Return an `AsyncClient` that shares the connections of `client`. Closing it closes both."""
        instance = cls.__new__(cls)
        instance._attach_client(client)
        return instance

    def _attach_client(self, client: Client) -> None:
        super().__init__(client, ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="synapse-client"))
        self.embedded, self.users = client.embedded, AsyncUsers(client.users, self._executor)
        self._store, self._watcher = client._store, RunWatcher(client._store)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        self._executor.shutdown(wait=False)
        self._watcher.fail_listeners(UsageError(_CLOSED_MESSAGE))
        await asyncio.to_thread(self._delegate.__exit__, *exception_info)

    async def close(self) -> None:
        """Close the underlying `Client`. Pending `wait`, `events` and `watch` calls raise `UsageError`."""
        await self.__aexit__(None, None, None)

    async def wait(self, run_id: str, timeout: float | None = None) -> Run:
        """Wait until a run has ended, and return it.

        Args:
            run_id: The id that `submit` returned.
            timeout: The maximum wait in seconds, or None for no limit.

        Raises:
            TimeoutError: The run is still open after `timeout` seconds. It is not cancelled.
            UnknownRun: The run does not exist or has expired.
        """
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        with self._watcher.register_listener(RunListener(run_id)) as listener:
            while (
                status := (await self._run_in_thread(queries.read_summary, self._store, run_id)).status
            ) in OPEN_STATUSES:
                try:
                    async with asyncio.timeout_at(deadline):
                        await listener.wait_for_change()
                except TimeoutError:
                    raise TimeoutError(f"Run {run_id} is still {status} after {timeout:g} s.") from None
        return await self.get(run_id)

    async def events(self, run_id: str, after: int = 0, *, follow: bool = True) -> AsyncGenerator[Event]:
        """Yield a run's events in order.

        Args:
            run_id: The id that `submit` returned.
            after: Only events with a greater id are yielded.
            follow: Whether to also yield each new event, including `text_delta`, until the run ends.

        Raises:
            UnknownRun: The run does not exist or has expired.
        """
        if not follow:
            for event in await self._run_in_thread(list, self._delegate.events(run_id, after, follow=False)):
                yield event
            return
        feed = EventFeed(self._store, run_id, after)
        with self._watcher.register_listener(RunListener(run_id, include_events=True)) as listener:
            while feed.is_open:
                for event in await self._run_in_thread(feed.read_new_events):
                    yield event
                if feed.is_open:
                    await listener.wait_for_change()

    def watch(self, workflow: WorkflowSource) -> AsyncGenerator[Run]:
        """Return an endless async generator of the runs of `workflow` that end after this call.

        Runs that end during a Redis outage are missed.
        """
        name, listener = self._delegate._resolve_workflow(workflow).name, RunListener(None)

        async def iter_ended_runs() -> AsyncGenerator[Run]:
            try:
                while change := await listener.wait_for_change():
                    if change.workflow == name and change.status not in OPEN_STATUSES:
                        with contextlib.suppress(UnknownRun):
                            yield await self.get(change.run_id)
            finally:
                self._watcher.remove_listener(listener)

        self._watcher.add_listener(listener)
        # Block until the subscription is active. Otherwise a run that the caller submits next could end
        # unobserved.
        self._watcher.subscribed.wait(1)
        runs = iter_ended_runs()
        # A generator that never starts skips its `finally`.
        weakref.finalize(runs, self._watcher.remove_listener, listener)
        return runs

    # These are listed explicitly so that type checkers see their signatures.
    start_worker = wrap_as_coroutine(Client.start_worker)
    submit = wrap_as_coroutine(Client.submit)
    get = wrap_as_coroutine(Client.get)
    get_summaries = wrap_as_coroutine(Client.get_summaries)
    get_trace = wrap_as_coroutine(Client.get_trace)
    runs = wrap_as_coroutine(Client.runs)
    browse = wrap_as_async_generator(Client.browse)
    count = wrap_as_coroutine(Client.count)
    export = wrap_as_async_generator(Client.export)
    cancel = wrap_as_coroutine(Client.cancel)
    cancel_all = wrap_as_coroutine(Client.cancel_all)
    retry_all = wrap_as_coroutine(Client.retry_all)
    pause = wrap_as_coroutine(Client.pause)
    resume = wrap_as_coroutine(Client.resume)
    retry = wrap_as_coroutine(Client.retry)
    signal = wrap_as_coroutine(Client.signal)
    discard_signals = wrap_as_coroutine(Client.discard_signals)
    approve = wrap_as_coroutine(Client.approve)
    deny = wrap_as_coroutine(Client.deny)
    memory = wrap_as_coroutine(Client.memory)
    forget = wrap_as_coroutine(Client.forget)
    status = wrap_as_coroutine(Client.status)
    get_counters = wrap_as_coroutine(Client.get_counters)
    ping = wrap_as_coroutine(Client.ping)
    join = wrap_as_coroutine(Client.join)
    share = wrap_as_coroutine(Client.share)
    leave = wrap_as_coroutine(Client.leave)
    hosts = wrap_as_coroutine(Client.hosts)


# Wrap any other public method of `Client`, so that the two classes always have the same methods.
for _name, _method in inspect.getmembers(Client, inspect.isfunction):
    if not _name.startswith("_") and _name not in vars(AsyncClient):
        _returns_iterator = get_origin(_method.__annotations__.get("return")) is Iterator
        _wrap = wrap_as_async_generator if _returns_iterator else wrap_as_coroutine
        setattr(AsyncClient, _name, _wrap(_method))
