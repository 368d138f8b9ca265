"""`AsyncClient` against a real Redis and a real worker, and `AsyncTestClient`."""

import asyncio
import inspect
import threading

import pytest

from neuron_core import UsageError
from synapse_workers import AsyncClient, Client, RedisUnavailable, UnknownRun
from synapse_workers.testing import AsyncTestClient, ScriptMismatch
from tests.support.fleet import wait_until

APPROVAL_WORKFLOW = """
    routes = ["gate -> complete", "gate -> complete [when=timeout]"]
    [roles.gate]
    rules = [{ outcome = "done" }]
    approval = { when = "gated", timeout = "3d" }
"""


def test_async_client_mirrors_every_client_signature():
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        if not name.startswith("_"):
            async_method = getattr(AsyncClient, name)
            assert inspect.signature(async_method).parameters == inspect.signature(method).parameters
            assert (
                inspect.iscoroutinefunction(async_method)
                or inspect.isasyncgenfunction(async_method)
                or name == "watch"
            )


def test_hundreds_of_waiters_share_few_threads(fleet):
    workflow = fleet.create_workflow(APPROVAL_WORKFLOW)
    fleet.start_worker(workflow)

    async def collect_event_types(events):
        return [event.type async for event in events]

    async def main():
        async with AsyncClient(fleet.server.url) as client:
            ended_runs = client.watch(workflow)
            ungated_id = await client.submit(workflow, {"gated": False})
            assert (await anext(ended_runs)).run_id == ungated_id

            run_id, thread_count = await client.submit(workflow, {"gated": True}), threading.active_count()
            waiters = asyncio.gather(*(client.wait(run_id) for _ in range(200)))
            followers = asyncio.gather(*(collect_event_types(client.events(run_id)) for _ in range(100)))
            async for event in client.events(run_id):
                if event.type == "asked":
                    break
            with pytest.raises(TimeoutError, match=r"still waiting after 0\.2 s"):
                await client.wait(run_id, 0.2)
            assert threading.active_count() - thread_count < 10
            assert len(fleet.server.client.client_list()) < 60

            await client.approve(run_id)
            assert {run.status for run in await waiters} == {"completed"}
            assert await followers == [await collect_event_types(client.events(run_id, follow=False))] * 100
            assert (await anext(ended_runs)).run_id == run_id
            assert [run.run_id async for run in client.browse()] == [run_id, ungated_id]
            await client.users.add("ann")
            assert [user.name for user in await client.users.list()] == ["ann"]
            with pytest.raises(UnknownRun):
                await client.wait("nothing")

    asyncio.run(asyncio.wait_for(main(), 90))


def test_redis_outage_blocks_no_other_coroutine(fleet):
    workflow = fleet.create_workflow(APPROVAL_WORKFLOW)

    async def main():
        async with (
            AsyncClient(fleet.server.url) as retrying_client,
            AsyncClient(fleet.server.url, patience=0.3) as short_timeout_client,
        ):
            run_id = await retrying_client.submit(workflow, {"gated": True})
            wait_task, timing_out_task = (
                asyncio.create_task(client.wait(run_id)) for client in (retrying_client, short_timeout_client)
            )
            await asyncio.sleep(0.3)
            fleet.server.kill()
            cancel_task = asyncio.create_task(retrying_client.cancel(run_id))
            with pytest.raises(RedisUnavailable):
                await timing_out_task
            assert not cancel_task.done()
            fleet.server.start()
            assert (await wait_task).status == "cancelled"
            await cancel_task

    asyncio.run(asyncio.wait_for(main(), 90))


def test_close_fails_waiters_and_stops_threads(fleet):
    async def main():
        async with AsyncClient(fleet.server.url) as client:
            wait_task = asyncio.create_task(
                client.wait(await client.submit(fleet.create_workflow(APPROVAL_WORKFLOW)))
            )
            await asyncio.sleep(0.2)
        for call in (wait_task, client.status()):
            with pytest.raises(UsageError, match="closed"):
                await call

    initial_threads = set(threading.enumerate())
    asyncio.run(main())
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_async_test_client_supports_events_watch_and_advance(write_project):
    path = write_project(APPROVAL_WORKFLOW)

    async def main():
        async with AsyncTestClient(replies={"nobody": []}) as client:
            ended_runs = client.watch(path)
            first_id, second_id = [await client.submit(path, {"gated": True}) for _ in range(2)]
            async for event in client.events(first_id):
                if event.type == "asked":
                    await client.approve(first_id)
            assert event.type == "run_completed"
            await client.advance("2d")
            assert (await client.wait(second_id)).steps[0].outcome == "timeout"
            assert [run.run_id async for run in ended_runs] == [first_id, second_id]

    with pytest.raises(ScriptMismatch, match="nobody"):
        asyncio.run(main())
