"""Extracts the user-visible text of an unfinished reply, without thinking, markup or tool calls."""

import re
from collections.abc import Collection

from pydantic_core import from_json

from neuron_core.planners.parsing.call_syntax import parse_header_name
from neuron_core.planners.parsing.markup import find_first_marker, strip_thinking
from neuron_core.planners.parsing.tool_call_parser import find_unmarked_call
from neuron_core.planners.prompted_tools import FINISH_TOOL_NAMES

# A suffix that may be the start of a marker or a call. It is withheld until more chunks arrive.
_AMBIGUOUS_SUFFIX = re.compile(r"(?<!`)[<\[{`◁✿](?s:.{0,40})\Z")
_OPENING_FENCE = re.compile(r"\s*```[\w-]*\Z")
_TEXT_CALL_START = re.compile(
    r"""(?:```[\w-]*\s*|\A<\w+>\s*)?
    (?:(?:\[\s*)?\{\s*["'](?:name|tool|tool_calls|function|type|id)["']|\[[\w.]+\()""",
    re.X,
)


def extract_visible_text(text: str, *, tools: Collection[str], tools_in_prompt: bool) -> str:
    """Return the part of `text` that can be shown now.

    A suffix that may be the start of markup is withheld. If it proves to be part of the answer, it is shown
    later.

    Args:
        text: The raw reply so far.
        tools: The names of the run's tools.
        tools_in_prompt: Whether the model was told to reply in JSON, with its answer in an `answer` field.
    """
    text = strip_thinking(text)
    if tools_in_prompt and text.startswith("{"):
        return _extract_partial_answer(text)
    if parse_header_name(text) in tools or any(_may_become_call(name, text) for name in tools):
        return ""
    call_matches = (
        find_first_marker(text),
        find_unmarked_call(text, tools),
        tools and _TEXT_CALL_START.search(text),
    )
    cutoff_matches = (*call_matches, _AMBIGUOUS_SUFFIX.search(text))
    text = text[: min((match.start() for match in cutoff_matches if match), default=len(text))].rstrip()
    return _OPENING_FENCE.sub("", text)


def _may_become_call(tool_name: str, text: str) -> bool:
    """Return whether `text` may be the start of a call of `tool_name` that has no markers."""
    return tool_name.startswith(text) or text.startswith((f"{tool_name}(", f"{tool_name}["))


def _extract_partial_answer(text: str) -> str:
    try:
        reply = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return ""
    if "name" in reply:
        reply = reply.get("arguments") if reply["name"] in FINISH_TOOL_NAMES else None
    answer = reply.get("answer") if isinstance(reply, dict) else None
    return answer if isinstance(answer, str) else ""
