"""Encodes the value of a decision table for Z3.

The rows that the known facts leave are encoded exactly, through the table's own compiler. If they are too
many for Z3, the value is over-approximated as any of their results, which may prevent a proof but never gives
a false one.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from neuron_core.conditions import EvaluationError
from neuron_core.conditions.interpreter import evaluate_node, get_json_type
from neuron_core.schema.schema_view import SchemaView
from solvers.rulebooks.decision_tables.compiler import CompiledTable
from solvers.rulebooks.decision_tables.model import Row
from solvers.rulebooks.decision_tables.regions import Coverage, Domain, compute_coverage
from solvers.rulebooks.rules import Rules
from solvers.rulebooks.type_inference import TypeInference
from solvers.smt.containers import get_identity_key
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.terms import FALSE, Formula, Term, all_of, any_of, as_integer_term, encode_number, negate
from solvers.smt.values import SymbolicObject, SymbolicValue, choose_first, encode_constant, make_scalar
from solvers.smt.variables import SymbolicVariable

MAX_EXACT_ROWS = 300
_MAX_ENUMERATED_RESULTS = 64


def encode_table(
    rules: Rules,
    name: str,
    encoder: ExpressionEncoder,
    values: Mapping[str, Any],
    known_facts: Collection[str],
) -> tuple[Term, SymbolicValue]:
    """Return the term for the decision table `name` having a value, and that value.

    Args:
        rules: The rulebook.
        name: The name of the table.
        encoder: An encoder whose payload has a field for each name of `rules`.
        values: The interpreter's value of each name that `known_facts` determine.
        known_facts: The names of the facts that are constants.
    """
    compiled = rules.compiled_tables[name]
    table, rows = compiled.table, compiled.rows
    known_columns = rules.find_known_columns(name, values, known_facts)
    with suppress(EvaluationError):  # An input has the wrong type, so `inputs_check` is undefined.
        rows = compiled.find_rows(values, known_columns)
    is_defined = encoder.encode_condition(compiled.inputs_check)[0]
    if len(rows) <= MAX_EXACT_ROWS:
        has_value, value = encoder.encode_value(compiled.compile_rows(rows))
        return all_of(is_defined, has_value), value
    formula = encoder.formula
    # Environments that share these facts share the unknown result.
    key = (
        name,
        *known_columns,
        *(get_identity_key(encoder.payload.get_child(fact)) for fact in rules.get_fact_dependencies([name])),
    )
    unknown_success = formula.get_uninterpreted((key, "is_defined"))
    if table.constant_results is None:
        return all_of(is_defined, unknown_success), SymbolicVariable(formula, SchemaView.from_schema(None))
    results = [evaluate_node(node, {}) for node in (*map(table.build_result, rows), table.default) if node]
    if table.hit_policy in ("sum", "count") and {get_json_type(result) for result in results} == {"number"}:
        summands = results if table.hit_policy == "sum" else [*[1] * len(rows), *results[len(rows) :]]
        low, high = math.fsum(min(term, 0) for term in summands), math.fsum(max(term, 0) for term in summands)
        return is_defined, _encode_bounded_number(
            formula, key, low and low - 1, high and high + 1, is_integer=False
        )
    if table.is_aggregating:
        is_list = table.hit_policy == "collect" and not table.default
        value = SymbolicVariable(formula, SchemaView.from_schema({"type": "array"} if is_list else None))
        return all_of(is_defined, unknown_success) if not is_list else is_defined, value
    columns = [column for column in range(len(table.inputs)) if column not in known_columns]
    coverage = get_coverage(compiled, tuple(rows), infer_domains(rules, compiled, encoder, columns))
    failures = [*(() if table.default else coverage.gaps), *(region for region, _ in coverage.conflicts)]
    if coverage.is_complete and len(failures) <= MAX_EXACT_ROWS:
        conditions = (encoder.encode_condition(compiled.compile_tests(region))[1] for region in failures)
        unknown_success = negate(any_of(*conditions))
    return all_of(is_defined, unknown_success), _encode_any_result(formula, key, results)


def infer_domains(
    rules: Rules, compiled: CompiledTable, encoder: ExpressionEncoder, columns: Iterable[int]
) -> tuple[tuple[int, Domain], ...]:
    """Return each of `columns` with its domain, from the type and the symbolic value of its input."""
    type_inference, domains = TypeInference(rules), []
    for column in columns:
        tree = compiled.table.inputs[column].tree
        input_type, value = type_inference.infer_type(tree), encoder.encode_value(tree)[1]
        domain = Domain(
            options=tuple(option for option in input_type.options if not isinstance(option, list | dict)),
            is_integer=as_integer_term(value["amount"]) is not None,
            allows_null=value["null"] != FALSE,
            minimum=input_type.schema.get("minimum", -math.inf),
            maximum=input_type.schema.get("maximum", math.inf),
        )
        domains.append((column, domain))
    return tuple(domains)


@lru_cache(maxsize=4)
def get_coverage(
    compiled: CompiledTable, rows: tuple[Row, ...], domains: tuple[tuple[int, Domain], ...]
) -> Coverage:
    """Return the cached result of `compute_coverage`."""
    return compute_coverage(compiled.table, rows, dict(domains))


def _encode_any_result(formula: Formula, key: Hashable, results: Sequence[Any]) -> SymbolicValue:
    """Return a value that can be any of `results`, and that is the same for an equal `key`."""
    results = list({repr(result): result for result in results}.values())
    groups: dict[str, list[Any]] = {}
    for result in results:
        groups.setdefault(get_json_type(result), []).append(result)
    if len(results) <= _MAX_ENUMERATED_RESULTS:
        options = list(map(encode_constant, results))
    elif len(groups) > 1:
        options = [
            _encode_any_result(formula, (key, json_type), group) for json_type, group in groups.items()
        ]
    elif "number" in groups:
        is_integer = all(isinstance(result, int) for result in results)
        return _encode_bounded_number(formula, key, min(results), max(results), is_integer=is_integer)
    elif "string" in groups:
        return make_scalar("string", formula.get_uninterpreted(key, "String"))
    elif "object" in groups and all(result.keys() == results[0].keys() for result in results):
        columns = {field: [result[field] for result in results] for field in results[0]}
        return SymbolicObject(
            {field: _encode_any_result(formula, (key, field), column) for field, column in columns.items()}
        )
    else:
        return SymbolicVariable(formula, SchemaView.from_schema(None))
    choices = [(formula.get_uninterpreted((key, index)), option) for index, option in enumerate(options[1:])]
    return choose_first(formula, choices, options[0])


def _encode_bounded_number(
    formula: Formula, key: Hashable, low: float, high: float, *, is_integer: bool
) -> SymbolicValue:
    variable = formula.get_uninterpreted((key, is_integer), "Int" if is_integer else "Real")
    amount = f"(to_real {variable})" if is_integer else variable
    formula.axioms.append(f"(<= {encode_number(low)} {amount} {encode_number(high)})")
    return make_scalar("number", amount)
