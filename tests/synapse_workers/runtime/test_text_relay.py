"""Tests of streamed model text (`stream = true`), on a real fleet."""

import contextlib
import json
import os
import signal
import threading

import pytest

from tests.support.api_server import ApiServer
from tests.support.fleet import Fleet, RedisServer
from tests.support.scripted_model import ScriptedModel, make_streamed_reply
from tests.support.wire_formats import API_KEY, WIRE_FORMATS
from tests.support.wire_streams import to_streamed_reply, to_streaming_format

CHAT_WORKFLOW = """
    routes = ["chat -> complete"]
    [roles.chat]
    prompt = "Help."
    stream = true
"""


class StreamReader:
    """Follows a run's events, and reassembles its streamed text as a user interface would."""

    def __init__(self, client, run_id, after=0):
        self._events, self.received_events, self.text = client.events(run_id, after), [], ""

    def read_text(self, until=None):
        """Consume events until the text equals `until` or the run ends, and return the text."""
        for event in self._events:
            self.received_events.append(event)
            if event.type == "text_delta":
                assert event.data["offset"] == len(self.text)
                self.text += event.data["text"]
            elif event.type == "text_rejected":
                self.text = ""
            if self.text == until:
                break
        return self.text

    def get_event_data(self, event_type):
        return [event.data for event in self.received_events if event.type == event_type]


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    """A fleet with one worker for the whole module, and a model whose replies each test sets."""
    directory = tmp_path_factory.mktemp("streaming")
    fleet = Fleet(directory, RedisServer(directory))
    fleet.chat_workflow = fleet.create_workflow(CHAT_WORKFLOW)
    fleet.typed_workflow = fleet.create_workflow(
        CHAT_WORKFLOW + 'output = { total = "number" }', name="typed"
    )
    fleet.memory_workflow = fleet.create_workflow(CHAT_WORKFLOW + 'memory = "user"', name="with_memory")
    with ScriptedModel() as fleet.model:
        fleet.start_worker(
            fleet.chat_workflow,
            fleet.typed_workflow,
            fleet.memory_workflow,
            **fleet.model.env,
            SHOP_TOKEN="hunter2hunter2",
        )
        yield fleet
    fleet.stop()


def submit_with_replies(fleet, workflow, *replies, payload=None):
    script = iter(replies)
    fleet.model.script = lambda _: next(script)
    return fleet.client.submit(workflow, payload)


def test_early_late_and_slow_readers_get_all_text_and_no_delta_is_stored(shared_fleet):
    first, second = threading.Event(), threading.Event()
    run_id = submit_with_replies(
        shared_fleet,
        shared_fleet.chat_workflow,
        make_streamed_reply("Your ", "mug", first, " is 😀", second, " on its", " way."),
    )
    early, slow = StreamReader(shared_fleet.client, run_id), StreamReader(shared_fleet.client, run_id)
    early.read_text("Your mug"), slow.read_text("Your mug")
    first.set()
    early.read_text("Your mug is 😀")
    late = StreamReader(shared_fleet.client, run_id, after=early.received_events[-1].id)
    assert late.read_text("Your mug is 😀") and len(late.received_events) == 1
    second.set()
    assert early.read_text() == late.read_text() == slow.read_text() == "Your mug is 😀 on its way."
    stored = list(shared_fleet.client.events(run_id))
    assert [event for event in early.received_events if event.type != "text_delta"] == stored
    assert {(event.step, event.role) for event in early.received_events if event.type == "text_delta"} == {
        (1, "chat")
    }
    assert shared_fleet.server.client.keys("synapse:live:*") == []


def test_rejected_text_is_retracted(shared_fleet):
    resume_stream = threading.Event()
    run_id = submit_with_replies(
        shared_fleet,
        shared_fleet.typed_workflow,
        make_streamed_reply('{"total": "many, or more than anybody could count', resume_stream, '"}'),
        make_streamed_reply('{"total": 5}'),
    )
    reader = StreamReader(shared_fleet.client, run_id)
    reader.read_text('{"total": "many, or more than anybody could count')
    resume_stream.set()
    assert reader.read_text() == '{"total": 5}'
    assert [(data["turn"], data["code"]) for data in reader.get_event_data("text_rejected")] == [
        (1, "output_schema_error")
    ]


def test_no_prefix_of_secret_is_streamed(shared_fleet):
    resume_stream = threading.Event()
    reader = StreamReader(
        shared_fleet.client,
        submit_with_replies(
            shared_fleet,
            shared_fleet.chat_workflow,
            make_streamed_reply("It is hunter2", resume_stream, "hunter2."),
        ),
    )
    reader.read_text("It is ")
    resume_stream.set()
    assert (reader.read_text(), reader.get_event_data("text_rejected")) == ("It is [hidden].", [])


def test_cancel_retracts_streamed_text(shared_fleet):
    resume_stream = threading.Event()
    reader = StreamReader(
        shared_fleet.client,
        run_id := submit_with_replies(
            shared_fleet, shared_fleet.chat_workflow, make_streamed_reply("Well", resume_stream, ", no.")
        ),
    )
    reader.read_text("Well")
    shared_fleet.client.cancel(run_id)
    resume_stream.set()
    assert reader.read_text() == ""
    assert [event.type for event in reader.received_events[-2:]] == ["text_rejected", "run_cancelled"]
    assert shared_fleet.server.client.keys("synapse:live:*") == []


def test_api_streams_deltas_without_ids_and_serves_conversation(shared_fleet):
    server, resume_stream, lines = (
        ApiServer(shared_fleet, shared_fleet.memory_workflow.path),
        threading.Event(),
        [],
    )
    run_id = submit_with_replies(
        shared_fleet,
        shared_fleet.memory_workflow,
        make_streamed_reply("Hello", resume_stream, ", Ann."),
        payload={"user": "ann"},
    )
    with server.stream("GET", f"/api/runs/{run_id}/events") as response:
        for line in response.iter_lines():
            lines.append(line)
            if "text_delta" in line:
                resume_stream.set()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    assert (
        "".join(event["data"]["text"] for event in events if event["type"] == "text_delta") == "Hello, Ann."
    )
    stored = shared_fleet.client.events(run_id)
    assert [line for line in lines if line.startswith("id:")] == [f"id: {event.id}" for event in stored]

    url = "/api/workflows/with_memory/memory/chat?key=ann"
    assert [exchange["answer"] for exchange in server.get(url).json()] == ["Hello, Ann."]
    assert server.delete(url).status_code == 204
    assert server.get(url).json() == []
    assert server.get(url.replace("chat", "other")).status_code == 422


def test_text_restarts_after_worker_is_killed(fleet):
    workflow, release_stream = fleet.create_workflow(CHAT_WORKFLOW), threading.Event()
    with ScriptedModel(
        [make_streamed_reply("I think", release_stream), make_streamed_reply("It is ", "certain.")]
    ) as model:
        first_worker = fleet.start_worker(workflow, **model.env)
        reader = StreamReader(fleet.client, fleet.client.submit(workflow))
        reader.read_text("I think")
        os.killpg(first_worker.pid, signal.SIGKILL)
        fleet.start_worker(workflow, **model.env)
        assert reader.read_text() == "It is certain."
        release_stream.set()
    assert [data["code"] for data in reader.get_event_data("text_rejected")] == ["interrupted"]


def test_every_provider_supports_streaming_with_memory(fleet):
    with contextlib.ExitStack() as stack:
        workflows, servers = [], []
        for wire_format in WIRE_FORMATS:
            reply = to_streamed_reply(wire_format, wire_format.build_reply("Hello there, Zoë."))
            servers.append(server := stack.enter_context(to_streaming_format(wire_format).serve(reply)))
            server.hold()
            settings = f'[models."{wire_format.name}:m"]\nbase_url = "{server.root}"\napi_key_env = "THE_KEY"'
            keys = f'memory = "user"\nmodel = "{wire_format.name}:m"\n{settings}'
            workflows.append(fleet.create_workflow(CHAT_WORKFLOW + keys, name=wire_format.name))
        fleet.start_worker(*workflows, THE_KEY=API_KEY)
        for workflow, server in zip(workflows, servers, strict=True):
            reader = StreamReader(fleet.client, fleet.client.submit(workflow, {"user": "ann"}))
            reader.read_text("")
            server.release()
            assert reader.read_text() == "Hello there, Zoë.", workflow.name
            assert fleet.run_workflow(workflow, {"user": "ann"}).status == "completed"
            assert "Hello there, Zoë." in str(server.requests[-1])
