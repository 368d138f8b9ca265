"""Parses one tool call at a given position in the raw text of an open-weight model.

Model families use different markers around a call, but share the syntaxes between the markers: a name
followed by JSON, a Python call, or an XML-like tag for each argument. This module parses those three.
`tool_call_parser.py` finds the markers and handles calls that are plain JSON.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from neuron_core.planners.parsing.markup import LENIENT_JSON_DECODER
from neuron_core.schema.references import inline_references
from neuron_core.schema.traversal import JsonSchema
from neuron_core.schema.validation import find_violation
from neuron_core.serialization.json_values import copy_as_json
from neuron_core.steps import ToolStep

# The parsed calls, and the offset in the text at which they end.
type ParsedCalls = tuple[list[ToolStep], int]

_NAME = r"(?:functions\.)?(?P<name>[\w.\-/]+)"
# The text before JSON arguments: `add[ARGS]`, `function<...>add`, `functions.add:0<|...|>`, `call:add`.
_CALL_HEADER = re.compile(
    rf"""(?:function<[^<>]+>|call:|[^{{}}]{{0,60}}?\bto=)?{_NAME}(?::\d+)?
    (?:\s|\[CALL_ID\]\w+|\[ARGS\]|✿ARGS✿:|<[|｜][^<>]+>|```|json|commentary)*+(?=\{{)""",
    re.X,
)
_NAMED_TAG = (
    r"""<(?:[|｜]\w+[|｜]|\w+:)?(?:{})(?:=|\s+name=)["']?(?P<name>[^"'<>\s]+)["']?(?P<more>[^<>]*)>"""
)
_CLOSING_TAG = r"</(?:[|｜]\w+[|｜]|\w+:)?(?:{})>"
_CALL_TAG, _CALL_END = (
    re.compile(r"\s*" + t.format("function|invoke|tool")) for t in (_NAMED_TAG, _CLOSING_TAG)
)
_ARGUMENT = re.compile(
    rf"\s*{_NAMED_TAG.format('parameter|param')}(?P<value>.*?){_CLOSING_TAG.format('parameter|param')}", re.S
)
_PAIRED_ARGUMENT = re.compile(
    r"\s*<arg_key>(?P<name>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?P<more>)", re.S
)
_BARE_NAME = re.compile(r"(?P<name>[\w.\-/]+)\s*(?=<arg_key>|</tool_call>)")
# Gemma writes objects with unquoted keys, and delimits strings with a special token.
_GEMMA_TOKEN = re.compile(r'(<escape>|<\|"\|>)(.*?)\1|([^\W\d][\w-]*)(?=\s*:)|(.)', re.S)
_PYTHON_START = re.compile(r"\[?\s*[^\W\d][\w.]*\(")
_MAX_CLOSING_BRACKETS = 200


def parse_header_name(text: str) -> str | None:
    """Return the tool name if `text` starts with a call header, as `add{...}` does, else None."""
    return header["name"] if (header := _CALL_HEADER.match(text)) else None


def starts_with_argument_tag(text: str) -> bool:
    """Return whether `text` starts with an argument tag, so that the call's opening tag is missing."""
    return bool(_ARGUMENT.match(text)) or text.startswith("<arg_key>")


def parse_non_json_call(text: str, position: int, schemas: Mapping[str, JsonSchema]) -> ParsedCalls | None:
    """Parse a tagged call, a header with JSON arguments, or Python calls at `position` in `text`.

    Args:
        text: The model's reply.
        position: The offset at which the call must start.
        schemas: The parameter schema of each tool, by name.

    Returns:
        The calls and their end offset, or None if there is no complete call.
    """
    try:
        if opening_tag := _CALL_TAG.match(text, position) or _BARE_NAME.match(text, position):
            return _parse_tagged_call(text, opening_tag, schemas)
        if header := _CALL_HEADER.match(text, position):
            arguments, end = _parse_object(text, header.end())
            return [ToolStep(header["name"], arguments)], end
        return parse_python_calls(text, position, schemas)
    except ValueError, RecursionError:
        return None


def parse_python_calls(text: str, position: int, schemas: Mapping[str, JsonSchema]) -> ParsedCalls | None:
    """Parse calls such as `[add(a=1), negate(a=2)]` or `print(add(a=1))`, without executing them.

    The parameters and the result are those of `parse_non_json_call`.
    """
    if not _PYTHON_START.match(text, position):
        return None
    end_offsets = (position + bracket.end() for bracket in re.finditer(r"[)\]]", text[position:]))
    for end, _ in zip(end_offsets, range(_MAX_CLOSING_BRACKETS), strict=False):
        try:
            tree = ast.parse(text[position:end], mode="eval").body
        except SyntaxError, ValueError, RecursionError, MemoryError:
            continue
        nodes = tree.elts if isinstance(tree, ast.List) else [tree]
        calls = [_convert_python_call(node, schemas) for node in nodes if isinstance(node, ast.Call)]
        return (calls, end) if len(calls) == len(nodes) else None
    return None


class _JsonLiteralTransformer(ast.NodeTransformer):
    """Replaces the names `true`, `false` and `null` with constants."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _convert_python_call(node: ast.Call, schemas: Mapping[str, JsonSchema]) -> ToolStep:
    name = ast.unparse(node.func)
    if name == "print" and len(node.args) == 1 and isinstance(node.args[0], ast.Call):
        return _convert_python_call(node.args[0], schemas)
    name = re.sub(r"^(?:default_api|functions)\.|\.call$", "", name)
    # Positional arguments follow the order of the schema's properties, the only order that the model saw.
    fields = inline_references(schemas.get(name, {})).get("properties", {})
    argument_nodes = [
        *zip(fields, node.args, strict=False),
        *((keyword.arg, keyword.value) for keyword in node.keywords),
    ]
    try:
        arguments = {
            key: ast.literal_eval(_JsonLiteralTransformer().visit(value)) for key, value in argument_nodes
        }
        if None not in arguments and len(arguments) == len(node.args) + len(node.keywords):
            return ToolStep(name, copy_as_json(arguments))
    except ValueError, TypeError:
        pass
    return ToolStep(name, malformed=ast.unparse(node))


def _parse_tagged_call(
    text: str, opening_tag: re.Match[str], schemas: Mapping[str, JsonSchema]
) -> ParsedCalls | None:
    name, position = opening_tag["name"], opening_tag.end()
    fields = inline_references(schemas.get(name, {})).get("properties", {})
    arguments: dict[str, Any] = {}
    if brace := re.compile(r"\s*(?=\{)").match(text, position):
        arguments, position = _parse_object(text, brace.end())
    while argument := _ARGUMENT.match(text, position) or _PAIRED_ARGUMENT.match(text, position):
        # If a closing tag is missing, the matched value includes the next argument, so the call is invalid.
        if argument["name"] in arguments or re.search(
            _NAMED_TAG.format("parameter|param"), argument["value"]
        ):
            return None
        field_schema = (
            {"type": "string"} if 'string="true"' in argument["more"] else fields.get(argument["name"])
        )
        arguments[argument["name"]], position = (
            _parse_tag_value(argument["value"], field_schema),
            argument.end(),
        )
    if closing_tag := _CALL_END.match(text, position):
        return [ToolStep(name, arguments)], closing_tag.end()
    # Without any closing tag, the call may have been truncated between two arguments.
    is_closed = text[position:].lstrip().startswith("</tool_call>")
    return ([ToolStep(name, arguments)], position) if is_closed or brace else None


def _parse_tag_value(text: str, field_schema: Any) -> Any:
    """Tag content is untyped, so `field_schema` decides between the number 7 and the string "7"."""
    text = text.removeprefix("\n").removesuffix("\n")
    field_schema = field_schema if isinstance(field_schema, dict) else {}
    if field_schema.keys() & {"type", "anyOf", "enum"} and find_violation(field_schema, text) is None:
        return None if text == "null" and find_violation(field_schema, None) is None else text
    for parse in (LENIENT_JSON_DECODER.decode, ast.literal_eval):
        try:
            return copy_as_json(parse(text.strip()))
        except ValueError, SyntaxError, TypeError, MemoryError:
            continue
    return text


def _parse_object(text: str, position: int) -> tuple[dict[str, Any], int]:
    """Parse a JSON object, or one in Gemma's syntax, and return it with its end offset."""
    try:
        value, end = LENIENT_JSON_DECODER.raw_decode(text, position)
        return copy_as_json(value), end
    except json.JSONDecodeError:
        json_tokens, depth = [], 0
        for token in _GEMMA_TOKEN.finditer(text, position):
            json_tokens.append(token[4] or json.dumps(token[3] or token[2]))
            depth += (token[4] == "{") - (token[4] == "}")
            if not depth:
                return copy_as_json(LENIENT_JSON_DECODER.decode("".join(json_tokens))), token.end()
        raise
