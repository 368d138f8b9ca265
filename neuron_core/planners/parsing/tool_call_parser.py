"""Finds the tool calls and JSON objects that a model wrote as text instead of as native tool calls.

Calls may be between model-specific markers, in a code fence, or bare. Invalid syntax is never repaired: such
a call becomes a `ToolStep` with `malformed` set, which the rules reject.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from neuron_core.planners.parsing.call_syntax import (
    parse_header_name,
    parse_non_json_call,
    parse_python_calls,
)
from neuron_core.planners.parsing.markup import (
    LENIENT_JSON_DECODER,
    MARKER,
    MAX_PARSE_ATTEMPTS,
    THINKING_BLOCK,
    is_in_code_fence,
    mask_quoted_spans,
)
from neuron_core.schema.traversal import JsonSchema
from neuron_core.serialization.json_values import copy_as_json
from neuron_core.steps import ToolStep

_FENCED_BLOCK = re.compile(r"```[\w-]*(.*?)(?:```|\Z)", re.S)
_TAGGED_BLOCK = re.compile(r"<(\w+)>(.*?)(?:</\1>)?\Z", re.S)
_NAMED_XML_ELEMENT = re.compile(r"""<\w+\s+name=["']([^"']*)""")
_PYTHON_LIST = re.compile(
    r"(?P<alone>^ *+)?(?P<list>\[\s*+(?P<name>[\w.]++)\()"
    r"""(?P<arguments>\w++=|["']|\)\]|-?\d[^\[\n]*\)\]\Z)?""",
    re.M,
)
_PYTHON_CALL = re.compile(r"""([\w.]+)\((?:\w+=|["'])""")
_JSON_START = re.compile(r"\[\s*\{|\{")
_QUOTED_KEY_START = re.compile(r"""[\[{\s]*["']""")
_VALUE_SEPARATOR = re.compile(r"[\s,;]*")
_NAME_FIELD = re.compile(r"""["'](?:name|tool)["']\s*:\s*["']([^"'\n]*)""")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_HAS_ARGUMENTS = re.compile(_NAME_FIELD.pattern + rf"""["']\s*,\s*["'](?:{"|".join(_ARGUMENT_KEYS)})["']""")
_FILLER = re.compile(r"(?:[\s,;]|```[\w-]*+(?<!tool_code)(?<!tool_call))*+")
_MARKUP = re.compile(f"{MARKER.pattern}|{THINKING_BLOCK.pattern}", THINKING_BLOCK.flags)
_CLOSING_MARKER = re.compile(r"^[<\[]/|end|eo[mt]|^<\|call\|>|^<\w+\|>", re.I)
_RESULT_MARKER = re.compile(r"response|result|output", re.I)


def parse_tool_calls(text: str, tools: Mapping[str, JsonSchema]) -> list[ToolStep]:
    """Return the tool calls in the reply `text`, including malformed ones.

    Args:
        text: The reply, without thinking blocks.
        tools: The parameter schema of each tool, by name.
    """
    masked_text = mask_quoted_spans(text)
    marker = next(
        (match for match in MARKER.finditer(masked_text) if not _is_xml_in_code_fence(match, tools)), None
    )
    # A server that drops special tokens leaves a call without its markers.
    unmarked_call = find_unmarked_call(text, tools)
    if unmarked_call and not (marker and marker.start() < unmarked_call.start()):
        return _parse_marked_calls(text, unmarked_call.start(), tools)
    if marker:
        # If the first marker is a closing one, the chat template wrote the opening marker.
        return _parse_marked_calls(text, 0 if _CLOSING_MARKER.search(marker[0]) else marker.start(), tools)
    if not tools:
        return []
    if parse_header_name(text) in tools:
        return _parse_marked_calls(text, 0, tools)
    if calls := _find_python_calls(text, masked_text, tools):
        return calls
    tag_contents = [match[2]] if (match := _TAGGED_BLOCK.match(text)) else []
    for blocks in ([text], _FENCED_BLOCK.findall(text), tag_contents):
        if calls := [call for block in blocks for call in _parse_json_block(block.strip(), tools)]:
            return calls
    # Within prose, a call of a known tool counts only if it starts a line or ends the reply.
    for start in _iter_json_starts(masked_text):
        calls = _parse_json_block(text[start:], tools) if _QUOTED_KEY_START.match(text, start) else []
        if calls and all(call.name in tools for call in calls):
            starts_line = not text[:start].rpartition("\n")[2].strip()
            if starts_line or _decode_leading_values(text[start:])[1] in (0, len(text) - start):
                return calls
    return []


def find_unmarked_call(text: str, tools: Collection[str]) -> re.Match[str] | None:
    """Find the name of one of `tools` that is directly followed by JSON in `text`, as in `add{"a": 1}`."""
    names_pattern = "|".join(map(re.escape, tools))
    return (
        re.search(rf'(?<![\w-])(?:{names_pattern})\{{\s*(?:["}}]|\Z)', mask_quoted_spans(text))
        if names_pattern
        else None
    )


def _is_xml_in_code_fence(marker: re.Match[str], tools: Collection[str]) -> bool:
    """Return whether `marker` is ordinary XML in a code block, such as `<tool name="saw">`."""
    element = _NAMED_XML_ELEMENT.match(marker.string, marker.start())
    return element is not None and element[1] not in tools and is_in_code_fence(marker.string, marker.start())


def _parse_marked_calls(text: str, position: int, tools: Mapping[str, JsonSchema]) -> list[ToolStep]:
    """Scan from one call to the next, so that markup inside an argument stays text."""
    calls: list[ToolStep] = []
    is_inside_markers = True
    while (position := _skip_filler(text, position)) < len(text):
        if thinking_block := THINKING_BLOCK.match(text, position):
            position = thinking_block.end()
        elif (marker := MARKER.match(text, position)) and marker[0]:
            if _RESULT_MARKER.search(marker[0]):
                break
            position, is_inside_markers = marker.end(), not _CLOSING_MARKER.search(marker[0])
        elif (is_inside_markers or marker) and (
            parsed := _parse_json_calls(text, position, tools) or parse_non_json_call(text, position, tools)
        ):
            calls += parsed[0]
            position = parsed[1]
            is_inside_markers = not text[position:].lstrip().startswith("```")
        elif marker or (
            is_inside_markers
            and (not calls or _JSON_START.match(text, position) or _follows_marker(text, position))
        ):
            return [*calls, _build_malformed_step(text[position:])]
        else:
            position = _find_prose_end(text, position)
    return calls or [_build_malformed_step(text)]


def _find_prose_end(text: str, position: int) -> int:
    for match in _MARKUP.finditer(text, position + 1):
        line_prefix = text[position : match.start()].rpartition("\n")[2]
        if line_prefix.replace("```", "").count("`") % 2 == 0:
            return match.start()
    return len(text)


def _skip_filler(text: str, position: int) -> int:
    return filler.end() if (filler := _FILLER.match(text, position)) else position


def _follows_marker(text: str, position: int) -> bool:
    """Return whether a marker directly precedes `position`, so that a call is expected there."""
    preceding_text = text[max(position - 100, 0) : position].rstrip()
    return any(
        marker[0] and marker.end() == len(preceding_text) for marker in MARKER.finditer(preceding_text)
    )


def _parse_json_calls(text: str, position: int, tools: Collection[str]) -> tuple[list[ToolStep], int] | None:
    values, length = _decode_leading_values(text[position:])
    calls = [call for value in values if (call := _convert_json_call(value, tools))]
    return (calls, position + length) if calls and length and len(calls) == len(values) else None


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Return the only JSON object in `text`, whether bare, fenced or within prose.

    The result is None if there is no object, more than one, or an invalid one.
    """
    text = _strip_code_fence(text)
    values: list[Any] = []
    end = 0
    for start in _iter_json_starts(text):
        if start < end:
            continue
        try:
            value, end = LENIENT_JSON_DECODER.raw_decode(text, start)
            values.append(copy_as_json(value))
        except ValueError, RecursionError:
            # Later objects are nested in this invalid one, and must not be mistaken for the answer.
            if _QUOTED_KEY_START.match(text, start):
                return None
    return values[0] if len(values) == 1 and isinstance(values[0], dict) else None


def _strip_code_fence(text: str) -> str:
    text = text.strip()
    return match[1].strip() if (match := _FENCED_BLOCK.fullmatch(text)) and text.count("```") <= 2 else text


def _iter_json_starts(text: str) -> Iterator[int]:
    return (
        match.start() for match, _ in zip(_JSON_START.finditer(text), range(MAX_PARSE_ATTEMPTS), strict=False)
    )


def _find_python_calls(text: str, masked_text: str, tools: Mapping[str, JsonSchema]) -> list[ToolStep]:
    """Find Llama's `[add(a=1)]`, as the whole reply or within prose. Within other code, `add(a=1)` is not a
    call.
    """
    calls, end = parse_python_calls(text, 0, tools) or ([], 0)
    if end == len(text):
        is_list_of_calls = text.startswith("[") and all(call.arguments for call in calls)
        if is_list_of_calls or any(call.name in tools for call in calls):
            return calls
    if not end and (call_start := _PYTHON_CALL.match(text)) and call_start[1] in tools:
        return [ToolStep(call_start[1], malformed=text)]
    for opening in _PYTHON_LIST.finditer(text):
        if opening["name"] not in tools or masked_text[position := opening.start("list")] != "[":
            continue
        if opening["alone"] is not None or (opening["arguments"] and not is_in_code_fence(text, position)):
            parsed = parse_python_calls(text, position, tools)
            return parsed[0] if parsed else [ToolStep(opening["name"], malformed=text[position:])]
    return []


def _parse_json_block(block: str, tools: Collection[str]) -> list[ToolStep]:
    if not _JSON_START.match(block):
        return []
    # Prose may follow a call. If invalid JSON follows, the list of calls was truncated and is malformed.
    if parsed := _parse_json_calls(block, 0, tools):
        return parsed[0]
    malformed_step = _build_malformed_step(block)
    has_truncated_name = block.endswith(malformed_step.name) and any(
        name.startswith(malformed_step.name) for name in tools
    )
    is_call = (
        malformed_step.name in tools
        or (malformed_step.name and has_truncated_name)
        or _HAS_ARGUMENTS.search(block)
    )
    return [malformed_step] if is_call and not _decode_leading_values(block)[1] else []


def _decode_leading_values(block: str) -> tuple[list[Any], int]:
    """Return the JSON values at the start of `block`, with lists flattened, and their end offset, or 0 if one
    is invalid.
    """
    values: list[Any] = []
    position = 0
    while _JSON_START.match(block, position):
        try:
            value, position = LENIENT_JSON_DECODER.raw_decode(block, position)
        except ValueError, RecursionError:
            return values, 0
        if isinstance(value, dict) and isinstance(value.get("tool_calls"), list):
            value = value["tool_calls"]
        values += value if isinstance(value, list) else [value]
        position = separator.end() if (separator := _VALUE_SEPARATOR.match(block, position)) else position
    return values, position


def _convert_json_call(value: Any, tools: Collection[str]) -> ToolStep | None:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        return None
    name = value.get("name", value.get("tool", value.get("function")))
    if not isinstance(name, str):
        return None
    name = _replace_surrogates(name)
    key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if key is None:
        return ToolStep(name) if name in tools and len(value) == 1 else None
    if name not in tools and value.keys() - {"name", "tool", "function", "id", "type", "done", key}:
        return None
    raw_arguments = value[key]
    try:
        arguments = copy_as_json(
            LENIENT_JSON_DECODER.decode(raw_arguments) if isinstance(raw_arguments, str) else raw_arguments
        )
        if arguments is None or isinstance(arguments, dict):
            return ToolStep(name, arguments or {})
    except ValueError, RecursionError:
        pass
    return ToolStep(
        name,
        malformed=_replace_surrogates(
            raw_arguments if isinstance(raw_arguments, str) else json.dumps(raw_arguments)
        ),
    )


def _build_malformed_step(block: str) -> ToolStep:
    return ToolStep(match[1] if (match := _NAME_FIELD.search(block)) else "", malformed=block)


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
