"""Sample chat requests, and functions that send one to a scripted provider."""

import asyncio

from neuron_core.models import ChatRequest, ToolSpec, UserMessage

HELLO_MESSAGES = [UserMessage(text="Hello")]
AMOUNT_SCHEMA = {"type": "integer", "maximum": 100}
PAY_SCHEMA = {
    "type": "object",
    "properties": {"max_amount": {"$ref": "#/$defs/Amount"}},
    "required": ["max_amount"],
    "additionalProperties": False,
    "$defs": {"Amount": AMOUNT_SCHEMA},
}
PAY_TOOL = ToolSpec(name="pay", description="Pay.", parameters=PAY_SCHEMA)


def send_chat(model, messages=HELLO_MESSAGES, **fields):
    """Send `messages` to `model`, with the other request `fields`, and return the reply."""
    return asyncio.run(model.chat(ChatRequest(messages=messages, **fields)))


def capture_request(wire, **fields):
    """Return the JSON body that the provider of `wire` sends for a request with `fields`."""
    with wire.serve() as server:
        send_chat(wire.load_model(server), **fields)
    return server.requests[0]
