"""Validates the keys of a workflow file, and produces diagnostics that say what to write instead.

It translates pydantic's errors into TOML terms, and finds the errors that pydantic cannot: keys that belong
to another kind of role, malformed references and syntax errors in expressions.
"""

import datetime
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from neuron_core.conditions import ConditionError, parse_expression
from neuron_core.error_text import find_closest_match, format_suggestion_or_choices
from neuron_core.models.registry import find_model_spec_error
from neuron_core.serialization.toml.line_index import Location
from neuron_core.tools.naming import assign_reference_names, get_short_name
from synapse_workers.workflow.definition import COMPLETE, START, FinishConfig, PolicyConfig, Role, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.role_specs import ROLE_SPECS

_FUNCTION_REFERENCE_PATTERN = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(\.[^\W\d]\w*)*")
# The fields of `Workflow` that the loader sets and a file may not.
LOADER_ONLY_FIELDS = {"path", "children", "child_names"}
_BUILT_IN_TOOLS = ("read_file", "list_files", "search_text", "calculate")
_MESSAGES_BY_ERROR_TYPE = {
    "tuple_type": "must be a list, in [ ]",
    "dict_type": "must be a table, in { }",
    "model_type": "must be a table, in { }",
    "string_type": "must be text, in quotes",
    "too_short": "needs at least one entry",
    "string_pattern_mismatch": 'use up to 80 ASCII letters, digits, "_" or "-", starting with a letter',
}


def find_non_json_values(value: Any, location: Location = ()) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each date, time, infinity or NaN in `value`, the TOML data at `location`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_non_json_values(item, (*location, key))
    elif isinstance(value, datetime.date | datetime.time):
        yield _build_diagnostic(location, f'put dates and times in quotes: "{value.isoformat()}"')
    elif isinstance(value, float) and not math.isfinite(value):
        yield _build_diagnostic(location, f"{value} is not a finite number")


def translate_validation_error(error: ValidationError) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each problem in pydantic's `error`, omitting those that follow from another."""
    details = error.errors()
    misspelled_locations = {
        (
            *detail["loc"][:-1],
            find_closest_match(str(detail["loc"][-1]), _get_valid_keys(detail["loc"][:-1])),
        )
        for detail in details
        if detail["type"] == "extra_forbidden"
    }
    for detail in details:
        error_type, location = detail["type"], detail["loc"]
        if error_type == "too_short" and any(
            other["loc"][:-1][: len(location)] == location for other in details
        ):
            continue
        if "carry" in location[2:3]:
            yield _build_diagnostic(location[:3], "must be true, or a list of the names of fields")
        elif error_type == "extra_forbidden":
            yield diagnose_unknown_key(location)
        elif error_type == "missing":
            if location not in misspelled_locations:
                yield _build_diagnostic(location[:-1], f'the key "{location[-1]}" is missing')
        elif error_type == "literal_error":
            choices = re.findall(r"'(\w+)'", detail["msg"])
            value = str(detail["input"])
            yield _build_diagnostic(
                location, f'"{value}" is not allowed. {format_suggestion_or_choices(value, choices)}'
            )
        else:
            message = _MESSAGES_BY_ERROR_TYPE.get(error_type) or detail["msg"].removeprefix("Value error, ")
            yield _build_diagnostic(location, message.replace("Input should be", "must be"))


def diagnose_unknown_key(location: Location) -> Diagnostic:
    """Return the diagnostic for the unknown key at `location`, with a suggestion of the intended key."""
    table, key = location[:-1], str(location[-1])
    hint = format_suggestion_or_choices(key, _get_valid_keys(table))
    if (
        table
        and key in _get_valid_keys(())
        and not find_closest_match(key, _get_valid_keys(table), cutoff=0.8)
    ):
        hint = "It belongs to the workflow: move it above the first [table]."
    return Diagnostic(location, _format_message(table, f'unknown key "{key}". {hint}'))


def find_semantic_errors(workflow: Workflow) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each key of `workflow` that has a valid type but is invalid in its context."""
    for name, role in workflow.roles.items():
        if name in (START, COMPLETE):
            yield _build_diagnostic(
                ("roles", name), f'"{name}" is a reserved name in routes. Rename this role'
            )
        syntax_errors = _find_syntax_errors(collect_expressions(role))
        for keys, message in (*_find_kind_errors(role), *_find_tool_errors(role, workflow), *syntax_errors):
            yield _build_diagnostic(("roles", name, *keys), message)
    labels: dict[Location, str] = {("labels", name): text for name, text in workflow.labels.items()}
    yield from (_build_diagnostic(*error) for error in _find_syntax_errors(labels))
    for index, name in enumerate(name for name, wait in workflow.waits.items() if wait.starts):
        if index or name not in workflow.entry_roles:
            message = "only one role can start runs, and no other role may come before it"
            yield _build_diagnostic(("roles", name, "wait", "starts"), message)
    for model in workflow.models:
        if error := find_model_spec_error(model):
            yield _build_diagnostic(("models", model), error)
    for index, route in enumerate(workflow.routes):
        if route.source == START and (route.label or route.target == COMPLETE):
            yield _build_diagnostic(
                ("routes", index), f'a route from "{START}" leads to a role, and has no [when]'
            )


def _find_kind_errors(role: Role) -> Iterator[tuple[Location, str]]:
    spec = role.spec
    invalid_keys = (
        spec.forbidden_keys.union(*(other_spec.allowed_keys for other_spec in ROLE_SPECS.values()))
        - spec.allowed_keys
    )
    for key in sorted(invalid_keys & role.model_fields_set):
        kind_names = (
            " or ".join(
                name for name, other_spec in reversed(ROLE_SPECS.items()) if key in other_spec.allowed_keys
            )
            or "other"
        )
        yield (
            (key,),
            f"this key is for {kind_names} roles, and this role is {spec.name}. Remove it or split the role",
        )
    yield from spec.find_config_errors(role)
    if role.state and (not role.call or role.all_tools):
        yield ("state",), "only a role with call, and without tools, can keep state"
    for key in ("fallback_model", "model"):
        if (model := getattr(role, key)) and (message := find_model_spec_error(model)):
            yield (key,), message


def _find_tool_errors(role: Role, workflow: Workflow) -> Iterator[tuple[Location, str]]:
    functions: dict[Location, str | None] = {("call",): role.call, ("fallback",): role.fallback}
    functions |= {("evaluator", index): rule for index, rule in enumerate(role.evaluator)}
    tools: dict[Location, str] = {("tools", index): tool for index, tool in enumerate(role.tools)}
    for index, rule in enumerate(role.rules):
        if rule.tool:
            tools["rules", index, "tool"] = rule.tool
        elif rule.arguments is not None:
            yield ("rules", index, "arguments"), "the rule has arguments but no tool"
    has_whole_server = any(tool.startswith("mcp:") and tool.count(":") == 1 for tool in role.tools)
    for location, tool in tools.items():
        if tool in role.child_tools:
            continue
        if tool.startswith("mcp:"):
            if (server := tool.split(":")[1]) not in workflow.mcp:
                yield (
                    location,
                    f"there is no [mcp.{server}] table. {format_suggestion_or_choices(server, workflow.mcp)}",
                )
        elif ":" in tool or ("." in tool and not has_whole_server):
            functions[location] = tool
        elif tool in role.all_tools and tool not in _BUILT_IN_TOOLS:
            names = [*_BUILT_IN_TOOLS, *(get_short_name(other) for other in role.tools if ":" in other)]
            hint = format_suggestion_or_choices(tool, names)
            yield location, f'there is no tool "{tool}". Write your own as "module:{tool}". {hint}'
    for location, function in functions.items():
        if function is not None and (
            ".py:" in function or not _FUNCTION_REFERENCE_PATTERN.fullmatch(function)
        ):
            yield location, f'"{function}" is not module:function. For f in tools.py, write "tools:f"'
    if has_whole_server:
        return  # Only the MCP server knows the names of its tools.
    known_names = {get_short_name(tool) for tool in (*role.all_tools, role.call) if tool}
    known_names |= set(assign_reference_names(role.all_tools).values())
    for location, tool in iter_guarded_tools(role):
        # A function can declare a different tool name, which only a worker that imports it can find out.
        if tool not in known_names and (
            ":" in tool or not any(functions.values()) or find_closest_match(tool, known_names, cutoff=0.8)
        ):
            hint = format_suggestion_or_choices(tool, known_names)
            yield location, f'the role has no tool with the bare name "{tool}". {hint}'


def iter_guarded_tools(role: Role) -> Iterator[tuple[Location, str]]:
    """Yield the location and name of each tool that the approval, policies or `finish` of `role` refer to."""
    for tool in role.approval.tools if role.approval else ():
        yield ("approval", "tools"), tool
    guards: dict[Location, PolicyConfig | FinishConfig] = {("finish",): role.finish} if role.finish else {}
    guards |= {("policies", index): policy for index, policy in enumerate(role.policies)}
    for location, guard in guards.items():
        tools = [guard.tool, *guard.after] if isinstance(guard, PolicyConfig) else [*guard.after]
        with suppress(ConditionError):
            paths = parse_expression(guard.require).field_paths if guard.require else ()
            tools += [str(path[1]) for path in paths if path[0] in ("results", "calls") and path[1:]]
        yield from ((location, tool) for tool in tools)


def collect_expressions(role: Role) -> dict[Location, str]:
    """Return the source of every expression in `role`, keyed by its location in the role's table."""
    expressions: dict[Location, Any] = {
        ("host",): role.host,
        ("state",): role.state,
        ("memory",): role.memory,
    }
    expressions["approval", "when"] = role.approval and role.approval.when
    if role.approval:
        expressions["approval", "assignee"] = role.approval.assignee
        expressions |= {("approval", "show", index): text for index, text in enumerate(role.approval.show)}
    if role.wait:
        expressions |= {("wait", "key"): role.wait.key, ("wait", "until"): role.wait.until}
    expressions["limit", "key"] = role.limit and role.limit.key
    expressions["finish", "require"] = role.finish and role.finish.require
    expressions["for_each", "list"] = role.for_each and role.for_each.list
    expressions["rulebook", "text"] = role.rulebook and role.rulebook.text
    expressions["rulebook", "facts"] = role.rulebook and role.rulebook.facts
    for index, rule in enumerate(role.rules):
        expressions["rules", index, "when"] = rule.when
        expressions |= {
            ("rules", index, "arguments", name): text for name, text in (rule.arguments or {}).items()
        }
    expressions |= {
        ("policies", index, "require"): policy.require for index, policy in enumerate(role.policies)
    }
    return {location: text for location, text in expressions.items() if isinstance(text, str)}


def _find_syntax_errors(texts: dict[Location, str]) -> Iterator[tuple[Location, str]]:
    for location, text in texts.items():
        try:
            parse_expression(text)
        except ConditionError as error:
            yield location, str(error)


def _get_valid_keys(location: Location) -> set[str]:
    """Return the TOML keys that the table at `location` accepts."""
    section: Any = Workflow
    keys = iter(location)
    for key in keys:
        if key in section.model_fields:
            annotation = section.model_fields[key].annotation
            if section is Workflow and key in ("roles", "mcp", "models"):
                next(keys, None)
            nested_types = (part for part in (annotation, *get_args(annotation)) if isinstance(part, type))
            section = next((part for part in nested_types if issubclass(part, BaseModel)), section)
    return {field.alias or name for name, field in section.model_fields.items()} - LOADER_ONLY_FIELDS


def _build_diagnostic(location: Location, message: str) -> Diagnostic:
    return Diagnostic(location, _format_message(location, message))


def _format_message(location: Location, message: str) -> str:
    # Indexes and pydantic's own path segments, such as "[key]", are omitted. The line number identifies the
    # entry.
    key_path = ".".join(key for key in location if isinstance(key, str) and "[" not in key)
    return (f"{key_path}: " if key_path else "") + message + ("" if message.endswith((".", "?")) else ".")
