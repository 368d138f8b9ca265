"""Loads a rulebook's TOML or DMN file, and the files that it names, into `Rules`. It runs no solver."""

import datetime
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from graphlib import CycleError
from pathlib import PurePath
from typing import Any, Literal

from neuron_core.conditions import ConditionError, Expression, parse_expression
from neuron_core.conditions.interpreter import get_json_type, parse_day_ordinal
from neuron_core.conditions.tree import PresenceTest, walk_tree
from neuron_core.error_text import escape_unprintable, format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import copy_as_json, format_excerpt
from neuron_core.serialization.toml.line_index import LineIndex, Location
from neuron_core.serialization.toml.parser import parse_toml
from solvers.rulebooks.dmn.document import is_dmn_file
from solvers.rulebooks.dmn.reader import DmnLineIndex, parse_dmn
from solvers.rulebooks.facts import parse_fact
from solvers.rulebooks.file_format import RulebookFile
from solvers.rulebooks.normalizer import normalize_rules, parse_numeric_key
from solvers.rulebooks.programs import detect_language
from solvers.rulebooks.rules import RulebookProgram, Rules, find_field_names, find_referenced_names
from solvers.rulebooks.table_headers import find_misnamed_inputs
from solvers.rulebooks.table_loader import load_decision_table
from solvers.rulebooks.tables import TableFile
from solvers.rulebooks.type_inference import TypeInference
from solvers.tabular.source import read_source

_TOP_LEVEL_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    "name": ((str,), "text"),
    "description": ((str,), "text"),
    "decides": ((list, str), 'a list of names, such as ["refund"]'),
    "require": ((list, str), 'a list of conditions, such as ["amount > 0"]'),
    "program": ((str,), "the name of a file"),
    **{key: ((dict,), f"a table: write [{key}]") for key in ("facts", "define", "tables", "decision_tables")},
}


@dataclass(frozen=True)
class RulebookDiagnostic:
    """An error or warning about a rulebook.

    Attributes:
        location: The TOML keys of the entry that it concerns.
        message: The description, which is shown after the file name and line.
        code: The finding code, such as `unknown_name`.
        severity: Whether it is an error or a warning.
        example: Facts that reproduce it, if there are any.
    """

    location: Location
    message: str
    code: str = "invalid"
    severity: Literal["error", "warning"] = "error"
    example: dict[str, Any] | None = None


def build_line_index(file_name: str, text: str) -> LineIndex | DmnLineIndex:
    """Return the index from a diagnostic's location to its line in `text`, the rulebook `file_name`."""
    return DmnLineIndex(text) if is_dmn_file(file_name) else LineIndex(text)


def _raise_diagnostics(diagnostics: list[RulebookDiagnostic], text: str, file_name: str) -> None:
    if diagnostics:
        lines = build_line_index(file_name, text)
        sorted_entries = sorted(
            {
                (lines.get_line(diagnostic.location), diagnostic.message, diagnostic.code)
                for diagnostic in diagnostics
            }
        )
        messages = (
            f"{file_name}:{line}: {message} [{code}]".removesuffix(" [invalid]")
            for line, message, code in sorted_entries
        )
        raise UsageError("\n".join(map(escape_unprintable, messages)))


def load_rules(
    path: str | os.PathLike[str], read_file: Callable[[str], str] = read_source, *, is_pinned: bool = False
) -> Rules:
    """Load and validate the rulebook at `path`, calling `read_file` for the text of each file.

    Raises:
        UsageError: If the rulebook is invalid. The message has the file and line of each error.
    """
    rules = parse_rules(path, read_file, is_pinned=is_pinned)
    _raise_diagnostics(check_names_and_types(rules), rules.files[os.fspath(path)], os.fspath(path))
    return rules


@lru_cache(maxsize=64)
def load_pinned_rules(path: str, files: tuple[tuple[str, str], ...]) -> Rules:
    """Load the rulebook at `path` from `files`, a stored copy of `Rules.files`. The result is cached.

    Raises:
        UsageError: If `files` is empty, or the rulebook is invalid.
    """
    if not files:
        raise UsageError(f"{path} has not been loaded. Load its workflow from a file, with load_workflow.")
    return load_rules(path, dict(files).__getitem__, is_pinned=True)


def parse_rules(
    path: str | os.PathLike[str], read_file: Callable[[str], str] = read_source, *, is_pinned: bool = False
) -> Rules:
    """Parse the rulebook at `path`, calling `read_file` for the text of each file.

    With `is_pinned`, the files are from a stored workflow, so an ambiguous cell of a table is no error.

    Returns:
        The rules. If `check_names_and_types` finds errors in them, they are returned without normalization.

    Raises:
        UsageError: If a file cannot be read, or has a syntax or structure error.
    """
    name = os.fspath(path)
    files = {name: (text := read_file(name))}
    if is_dmn_file(name):
        return _normalize_valid_rules(parse_dmn(name, text))

    def read_sibling(file: str) -> str:
        sibling_path = (PurePath(name).parent / file).as_posix()
        return files.setdefault(sibling_path, read_file(sibling_path))

    data = parse_toml(text, name)
    _raise_diagnostics(list(_check_structure(data)), text, name)
    diagnostics: list[RulebookDiagnostic] = []

    def parse_section(key: str, entries: Any, parse_entry: Callable[[Any, Any], Any]) -> dict[Any, Any]:
        parsed_entries = {}
        for entry_key, toml_value in entries:
            try:
                parsed_entries[entry_key] = parse_entry(entry_key, toml_value)
            except (ValueError, UsageError) as error:
                diagnostics.append(
                    RulebookDiagnostic(
                        (key, entry_key), str(error).removesuffix(".") + "." * (str(error)[-1] != "?")
                    )
                )
        return parsed_entries

    def load_table(key: str, toml_value: Any) -> Any:
        if not (table_file := TableFile.from_toml(toml_value)):
            return _toml_to_json(toml_value)
        field_names = find_field_names(key, definitions | require, data.get("facts", {}))
        return table_file.load(read_sibling(table_file.file), field_names, is_pinned=is_pinned)

    definitions = parse_section("define", data.get("define", {}).items(), _parse_expression)
    require = parse_section("require", enumerate(_as_list(data.get("require", []))), _parse_expression)
    tables = parse_section("tables", data.get("tables", {}).items(), load_table)
    if len(tables) < len(data.get("tables", {})):
        _raise_diagnostics(diagnostics, text, name)
    facts = parse_section(
        "facts",
        data.get("facts", {}).items(),
        lambda name, fact: parse_fact(name, _toml_to_json(fact), tables),
    )
    program_files = enumerate(_as_list(data.get("program", [])))
    programs = parse_section(
        "program",
        program_files,
        lambda _, file: RulebookProgram(file, detect_language(file), read_sibling(file)),
    )
    _raise_diagnostics(diagnostics, text, name)
    rules = Rules(
        name=data.get("name") or PurePath(name).name,
        decides=tuple(dict.fromkeys(_as_list(data["decides"]))),
        facts=facts,
        tables=tables,
        definitions=definitions,
        require=tuple(require.values()),
        program=programs.get(0),
        files=files,
    )
    table_entries = data.get("decision_tables", {})
    if table_entries and not _find_cycle(rules):
        decision_tables = parse_section(
            "decision_tables",
            table_entries.items(),
            lambda key, entry: load_decision_table(
                key, _toml_to_json(entry), rules, table_entries, read_sibling
            ),
        )
        _raise_diagnostics(diagnostics, text, name)
        rules = replace(rules, decision_tables=decision_tables)
        diagnostics += [
            RulebookDiagnostic(("decision_tables", key), message)
            for key in (() if _find_cycle(rules) else decision_tables)
            for message in find_misnamed_inputs(rules, key)
        ]
        _raise_diagnostics(diagnostics, text, name)
    return _normalize_valid_rules(rules)


def _normalize_valid_rules(rules: Rules) -> Rules:
    return rules if check_names_and_types(rules) else normalize_rules(rules)


def _check_structure(data: dict[str, Any]) -> Iterator[RulebookDiagnostic]:
    if "roles" in data:
        yield RulebookDiagnostic(
            ("roles",), 'this is a workflow, not a rulebook. Start it with "synapse run".'
        )
        return
    for key, value in data.items():
        if key not in RulebookFile.model_fields:
            yield RulebookDiagnostic(
                (key,), f'a rulebook has no key "{key}". {format_suggestion_or_choices(key, _TOP_LEVEL_KEYS)}'
            )
        elif not isinstance(value, _TOP_LEVEL_KEYS[key][0]):
            yield RulebookDiagnostic((key,), f"{key} must be {_TOP_LEVEL_KEYS[key][1]}.")
        elif isinstance(value, dict):
            for misplaced_key in ("decides", "require", "program"):
                if misplaced_key in value and (key, misplaced_key) != ("facts", "program"):
                    yield RulebookDiagnostic(
                        (key, misplaced_key),
                        f"{misplaced_key} is inside [{key}]. Move it above the first table.",
                    )
                    return
    decides = _as_list(data.get("decides", []))
    if not decides or not all(isinstance(name, str) for name in decides):
        yield RulebookDiagnostic(("decides",), f"a rulebook needs decides, {_TOP_LEVEL_KEYS['decides'][1]}.")
    for key in ("define", "decision_tables"):
        if "program" in data and key in data:
            yield RulebookDiagnostic(("program",), f"a rulebook has either [{key}] or a program. Remove one.")


def _find_cycle(rules: Rules) -> list[str]:
    """Return the names on a cycle of definitions, with the first repeated at the end, or else none."""
    try:
        rules.get_dependencies(rules.decides)
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def check_names_and_types(rules: Rules) -> list[RulebookDiagnostic]:
    """Return the undefined, duplicate and circular names in `rules`, or else its type mismatches."""
    diagnostics = []
    kinds_by_name = dict.fromkeys(rules.facts, "fact")
    for key, kind_label, names in (
        ("tables", "table", rules.tables),
        ("define", "definition", [name for name in rules.definitions if name not in rules.compiled_tables]),
        ("decision_tables", "decision table", rules.decision_tables),
    ):
        for name in names:
            if kinds_by_name.setdefault(name, kind_label) != kind_label:
                message = f'"{name}" is both a {kinds_by_name[name]} and a {kind_label}. Rename one.'
                diagnostics.append(RulebookDiagnostic((key, name), message, "repeated_name"))
    for location, expression in iterate_expressions(rules):
        diagnostics += [
            RulebookDiagnostic(location, *diagnostic)
            for diagnostic in find_name_errors(expression, set(kinds_by_name))
        ]
    for index, name in enumerate(rules.decides):
        if not rules.program and name not in kinds_by_name:
            hint = format_suggestion_or_choices(name, kinds_by_name)
            message = f'decides names "{name}", which is not defined. {hint}'
            diagnostics.append(RulebookDiagnostic(("decides", index), message, "unknown_name"))
    if cycle := _find_cycle(rules):
        message = f'"{cycle[0]}" has a circular definition: {" -> ".join(cycle)}.'
        diagnostics.append(RulebookDiagnostic(rules.get_location(cycle[0]), message, "circular_definition"))
    if diagnostics:
        return diagnostics
    type_inference = TypeInference(rules)
    return [
        RulebookDiagnostic(location, message, "wrong_type")
        for location, expression in iterate_expressions(rules)
        for message in find_type_mismatches(expression, rules, type_inference)
    ]


def find_type_mismatches(
    expression: Expression, rules: Rules, type_inference: TypeInference
) -> Iterator[str]:
    """Yield a message for each comparison in `expression` whose types make it false without an error."""
    for operator, subject, other in type_inference.find_comparisons(expression.tree):
        if subject.is_date:
            expected, mismatched_values = (
                "a date such as 2025-01-31",
                [value for value in other.options if not parse_day_ordinal(value)],
            )
        elif operator == "in" and subject.type == "number":
            expected, mismatched_values = (
                "a number",
                [
                    value
                    for value in other.options
                    if get_json_type(value) != "number" and parse_numeric_key(value) is None
                ],
            )
        elif operator == "in" and subject.type == "string":
            expected, mismatched_values = "text", other.options if other.type == "number" else []
        else:
            continue
        if mismatched_values:
            name = f'"{subject.name}"' if subject.name else "a value"
            actual = format_excerpt(mismatched_values[0], 60) + f' from "{other.name}"' * bool(other.name)
            hint = " Correct or remove that entry." * (other.name in rules.tables)
            yield f"{name} is {expected}, but is compared with {actual}.{hint}"


def find_name_errors(expression: Expression, known_names: set[str]) -> Iterator[tuple[str, str]]:
    """Yield a message and code for each name of `expression` that is not in `known_names`.

    A `has(name)` on a top-level name is also an error.
    """
    for name in find_referenced_names(expression.tree):
        if name not in known_names:
            yield (
                f'"{name}" is not a fact, table or definition. '
                f"{format_suggestion_or_choices(name, known_names)}",
                "unknown_name",
            )
    for node in walk_tree(expression.tree):
        if isinstance(node, PresenceTest) and len(node.path) == 1:
            hint = "An unknown fact is asked for. If it may have no value, allow null and compare with null."
            yield f"has({node.path[0]}) would always be true. {hint}", "invalid"


def iterate_expressions(rules: Rules) -> Iterator[tuple[Location, Expression]]:
    """Yield each definition and requirement of `rules`, with its location in the TOML file."""
    for name, expressions in rules.source_expressions.items():
        yield from ((rules.get_location(name), expression) for expression in expressions)
    yield from ((("require", index), expression) for index, expression in enumerate(rules.require))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _toml_to_json(value: Any) -> Any:
    """Convert a TOML `value` to JSON data. Dates and times become ISO 8601 strings, as conditions expect."""
    if isinstance(value, dict):
        return {key: _toml_to_json(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_toml_to_json(child) for child in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else copy_as_json(value)


def _parse_expression(_: object, toml_value: Any) -> Expression:
    if isinstance(toml_value, dict | list):
        raise ConditionError('write an expression in quotes, such as "amount * 2", or move this to [tables]')
    return parse_expression(
        toml_value if isinstance(toml_value, str) else json.dumps(_toml_to_json(toml_value))
    )
