"""Helpers that run an `Engine` in a test, with a scripted planner or model, and inspect its events."""

import asyncio

from neuron_core import (
    CompletionStep,
    Engine,
    Host,
    NeuroPlanner,
    Planner,
    RunEvent,
    RunRequest,
    ToolStep,
    tool,
)
from tests.support.scripted_model import ScriptedModel

# The `pages` of a llama.cpp server that reports no support for native tool calls.
PAGES_WITHOUT_NATIVE_TOOLS = {"/props": {"chat_template_caps": {"supports_tools": False}}}


class RecordingHost(Host):
    """Stores events after a JSON round trip, and records retry delays instead of sleeping.

    Attributes:
        events: `history`, then each recorded event.
        waits: The delay before each model retry, in seconds.
        envelope: The result of the last `run_engine`.
    """

    def __init__(self, history=()):
        self.events = list(history)
        self.waits = []

    async def record(self, event):
        self.events.append(RunEvent.model_validate_json(event.model_dump_json()))

    async def wait_before_retry(self, seconds):
        self.waits.append(seconds)

    def run_engine(self, engine, payload=None, run_id="run"):
        """Run `engine` on `payload`, resuming from the events so far, and return this host."""
        request = RunRequest(input=payload or {}, run_id=run_id)
        self.envelope = asyncio.run(engine.run(request, history=list(self.events), host=self))
        return self

    def get_event_data(self, event_type):
        """Return the data of each event of the type `event_type`."""
        return [event.data for event in self.events if event.type == event_type]

    @property
    def rejection_codes(self):
        """The code of each rejection, in order."""
        return [rejection["code"] for rejection in self.get_event_data("rejected")]

    @property
    def started_tools(self):
        """The tool name of each started call, in order."""
        return [data["tool"] for data in self.get_event_data("tool_started")]


class ScriptedPlanner(Planner):
    """Proposes one of `steps` in each turn, and then completes with an empty output."""

    def __init__(self, *steps):
        self.steps = [*steps, CompletionStep({})]

    def propose(self, state):
        return self.steps[len(state.turns)]


def run_engine(engine, payload=None, run_id="run"):
    """Run `engine` on `payload`, and return the `RecordingHost` with its events and result."""
    return RecordingHost().run_engine(engine, payload, run_id)


def run_with_scripted_model(script, tools=(), payload=None, *, planner=None, pages=None, **engine_options):
    """Run a `NeuroPlanner` against a `ScriptedModel` server.

    Args:
        script: The model's replies, in order.
        tools: The engine's tools.
        payload: The run's input.
        planner: Keyword arguments for `NeuroPlanner`.
        pages: The server's responses to GET requests, by path.
        engine_options: Keyword arguments for `Engine`.

    Returns:
        The `RecordingHost`, with the request bodies that the server received as `requests`.
    """
    with ScriptedModel(script, pages=pages) as server:
        engine = Engine(
            NeuroPlanner(server.create_model(), "Help.", **(planner or {})), tools, **engine_options
        )
        host = run_engine(engine, payload)
    host.requests = server.requests
    return host


def get_tool_result(function, **engine_options):
    """Call `function` as a tool without arguments, and return the data of its `tool_result` event."""
    tools = [tool(function, name="subject")]
    host = run_engine(Engine(ScriptedPlanner(ToolStep("subject")), tools, **engine_options))
    assert host.envelope.status == "completed"
    return host.get_event_data("tool_result")[0]


def get_reply_choices(request):
    """Return what the reply schema of the chat `request` allows: the name of each tool, or "answer"."""
    schema = request["response_format"]["json_schema"]["schema"]
    branches = [branch["properties"] for branch in schema.get("anyOf", [schema])]
    return [fields["name"]["enum"][0] if "name" in fields else "answer" for fields in branches]


def get_offered_tools(request):
    """Return the names of the native tools in the chat `request`."""
    return [definition["function"]["name"] for definition in request.get("tools", ())]
