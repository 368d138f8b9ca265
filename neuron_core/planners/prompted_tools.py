"""Tool calling for a model without native support: the prompt describes the tools, and a schema constrains
the reply.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from neuron_core.models.schema_transforms import build_call_properties, build_closed_object
from neuron_core.planners.tool_choice import ToolChoice
from neuron_core.schema.references import inline_references
from neuron_core.state import RunState
from neuron_core.tools.base import BaseTool

_SEPARATELY_RENDERED_KEYWORDS = {
    "type",
    "description",
    "properties",
    "required",
    "items",
    "enum",
    "anyOf",
    "title",
}
FINISH_TOOL_NAMES = ("finish", "final_answer", "give_answer")
CALL_FORMAT_INSTRUCTION = 'To use a tool, reply with JSON only: {"name": "<tool>", "arguments": {...}}'


def describe_tools(tools: Iterable[BaseTool]) -> str:
    """Describe `tools` with one line for each tool and each parameter, which takes fewer tokens than JSON
    Schema.
    """
    lines = ["Tools:"]
    for tool in tools:
        lines.append(f"{tool.name}: {' '.join(tool.description.split())}".rstrip(": "))
        lines += _describe_fields(inline_references(tool.parameters), "")
    return "\n".join(lines)


def build_tool_instructions(tools: Mapping[str, BaseTool], has_output_schema: bool) -> str:
    """Return the prompt section that describes `tools`, how to call one, and how to answer.

    The example answer is an object if `has_output_schema` is true, else a string.
    """
    finish_example = json.dumps(build_finish_call("ANSWER", tools)).replace(
        '"ANSWER"', "{...}" if has_output_schema else '"<text>"'
    )
    return (
        f"{describe_tools(tools.values())}\n\n{CALL_FORMAT_INSTRUCTION}\n"
        f"Leave out an optional argument unless the task gives it. Only if no tool fits: {finish_example}"
    )


def build_finish_call(answer: Any, tools: Collection[str]) -> dict[str, Any]:
    """Wrap `answer` in a call of the finish pseudo-tool, under a name that is not in `tools`."""
    return {"name": _choose_finish_name(tools), "arguments": {"answer": answer}}


def build_reply_schema(tool_choice: ToolChoice, state: RunState) -> dict[str, Any]:
    """Return the schema of the next reply: a call of one of the tools in `tool_choice`, or the answer.

    A small model continues the pattern that it sees. Offered a plain answer at the start, it invents one, so
    until `state` has a tool result the answer has the form of a call. After one call it keeps calling tools,
    so from then on each reply must start with the boolean `done`.
    """
    answer_schema = (
        inline_references(tool_choice.answer_schema) if tool_choice.answer_schema else {"type": "string"}
    )
    if not tool_choice.tools:
        return build_closed_object(answer=answer_schema)
    calls = [build_call_properties(tool.name, tool.parameters) for tool in tool_choice.tools]
    if tool_choice.must_call:
        alternatives = calls
    elif any(turn.results for turn in state.turns):
        alternatives = [{"done": {"enum": [True]}, "answer": answer_schema}]
        alternatives += ({"done": {"enum": [False]}, **call} for call in calls)
    else:
        finish_call = {
            "name": {"enum": [_choose_finish_name(state.tools)]},
            "arguments": build_closed_object(answer=answer_schema),
        }
        alternatives = [*calls, finish_call]
    return {"anyOf": [build_closed_object(**alternative) for alternative in alternatives]}


def _choose_finish_name(tools: Collection[str]) -> str:
    return next((name for name in FINISH_TOOL_NAMES if name not in tools), FINISH_TOOL_NAMES[0])


def _describe_fields(schema: dict[str, Any], indent: str) -> list[str]:
    lines = []
    for name, field_schema in schema.get("properties", {}).items():
        field = field_schema if isinstance(field_schema, dict) else {}
        attributes = [_describe_type(field), *([] if name in schema.get("required", ()) else ["optional"])]
        constraints = {key: value for key, value in field.items() if key not in _SEPARATELY_RENDERED_KEYWORDS}
        attributes += (
            f"{key} {json.dumps(value)}"
            for key, value in constraints.items()
            if key != "additionalProperties"
        )
        description = " ".join(str(field.get("description", "")).split())
        lines.append(f"{indent}- {name} ({', '.join(attributes)}): {description}".rstrip(": "))
        for nested_schema in (field, field.get("items"), *field.get("anyOf", ())):
            if isinstance(nested_schema, dict):
                lines += _describe_fields(nested_schema, f"{indent}  ")
    return lines


def _describe_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if "enum" in schema:
        return " or ".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    if "anyOf" in schema:
        return " or ".join(map(_describe_type, schema["anyOf"]))
    declared_type = schema.get("type", "any")
    if declared_type == "array" and schema.get("items"):
        return f"array of {_describe_type(schema['items'])}"
    return declared_type if isinstance(declared_type, str) else " or ".join(declared_type)
