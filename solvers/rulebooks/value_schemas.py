"""Infers a JSON Schema for each decided value with Z3, for use in the workflow checker's proofs."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from neuron_core.conditions.interpreter import get_json_type as kind_of
from neuron_core.conditions.tree import Constant, walk_tree
from solvers.extraction.facts import Schema
from solvers.rulebooks.rules import Rules
from solvers.rulebooks.smt_encoder import RulebookEncoder, SymbolicEnvironment
from solvers.smt.terms import Term, all_of, encode_number, encode_string, equal_terms, negate
from solvers.smt.values import JSON_TYPES, SymbolicValue

_MAX_ENUM_VALUES = 20


def infer_value_schemas(rules: Rules) -> dict[str, Schema]:
    """Return a schema for each name in `rules.decides` that allows at least every value that it can have.

    If the rulebook has a program, each schema is empty and so allows any value.
    """
    if rules.program:
        return {name: {} for name in rules.decides}
    with closing(RulebookEncoder(rules, {})) as encoder:
        environment = SymbolicEnvironment(encoder, {})
        preconditions = environment.encode_preconditions(rules.require)
        return {
            name: _infer_schema(
                encoder, preconditions, environment.get_child(name), _collect_candidate_bounds(rules, name)
            )
            for name in rules.decides
        }


def _collect_candidate_bounds(rules: Rules, name: str) -> list[float]:
    """Return the sorted numeric constants that `name` depends on, as candidates for its maximum."""
    dependencies = rules.get_dependencies([name])
    trees = [expression.tree for expression in rules.require] + [
        expression.tree
        for dependency in dependencies
        for expression in rules.source_expressions.get(dependency, ())
    ]
    literals = [node.value for tree in trees for node in walk_tree(tree) if isinstance(node, Constant)]
    schemas = [rules.facts[fact].schema for fact in rules.get_fact_dependencies([name])]
    return sorted(
        set(
            _find_numbers(
                [
                    literals,
                    schemas,
                    [
                        table.constant_results
                        for key, table in rules.decision_tables.items()
                        if key in dependencies
                    ],
                    [table for dependency, table in rules.tables.items() if dependency in dependencies],
                ]
            )
        )
    )


def _find_numbers(data: Any) -> Iterator[float]:
    if kind_of(data) == "number":
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _find_numbers(part)


def _infer_schema(
    encoder: RulebookEncoder, preconditions: Term, value: SymbolicValue, candidate_bounds: list[float]
) -> Schema:
    def is_possible(*terms: Term) -> bool:
        return encoder.prover.is_satisfiable(all_of(preconditions, *terms)) is not False

    def is_upper_bound(limit: float) -> bool:
        return not is_possible(value["number"], f"(> {value['amount']} {encode_number(limit)})")

    json_types = [json_type for json_type in JSON_TYPES if is_possible(value[json_type])]
    schema: Schema = {"type": json_types[0] if len(json_types) == 1 else json_types} if json_types else {}
    if "number" in json_types and not is_possible(value["number"], f"(< {value['amount']} 0.0)"):
        schema["minimum"] = 0
    if "number" in json_types and candidate_bounds and is_upper_bound(candidate_bounds[-1]):
        schema["maximum"] = candidate_bounds[
            bisect_left(candidate_bounds, True, hi=len(candidate_bounds) - 1, key=is_upper_bound)
        ]
    if json_types == ["string"]:
        options: list[Any] = []
        is_new_option = all_of(preconditions, value["string"])
        while len(options) <= _MAX_ENUM_VALUES and (
            assignment := next(encoder.prover.find_assignments(is_new_option), None)
        ):
            options.append(assignment[value["text"]])
            is_new_option = all_of(
                is_new_option, negate(equal_terms(value["text"], encode_string(options[-1])))
            )
        if options and not is_possible(is_new_option):
            schema["enum"] = sorted(options)
    return schema
