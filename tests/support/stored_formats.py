"""The projects, values and model script that the stored-format tests share with the snapshots' writers."""

import json
import re
from pathlib import Path

from tests.support.scripted_model import make_tool_call_reply
from tests.support.solver_replies import XY_PROGRAM

_STORED_FORMATS_DIRECTORY = Path(__file__).parents[1] / "stored_formats"
PROJECT_DIRECTORY = _STORED_FORMATS_DIRECTORY / "project"
WAITS_PROJECT_DIRECTORY = _STORED_FORMATS_DIRECTORY / "project_waits"
WORKFLOWS_DIRECTORY = _STORED_FORMATS_DIRECTORY / "workflows"
# Longer than 2,000 characters, above which a value is stored separately from its payloads.
LARGE_TEXT = "large value " * 200
# Values that a round trip through Lua's cjson would change.
EDGE_CASE_VALUES = {
    "text": 'Zoë said "hi"\n',
    "big": 2**63 + 1,
    "small": 0.1,
    "list": [],
    "table": {},
    "none": None,
}


def make_model_reply(body):
    """Return the scripted reply to the request `body`, as a pure function of its messages.

    An agent calls `lookup`, then `refund`, and then repeats their results. A solve role gets a program.
    """
    if not (order := re.search(r"order-[a-z]+", json.dumps(body["messages"]))):
        return XY_PROGRAM
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    if len(results) < 2:
        return make_tool_call_reply((("lookup", "refund")[len(results)], {"order": order[0]}))
    return "; ".join(results)
