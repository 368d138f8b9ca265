"""Builds the explanation of a decision from templates, without a model."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from neuron_core.conditions import Expression
from neuron_core.serialization.json_values import format_excerpt
from solvers.extraction.facts import KnownFact
from solvers.rulebooks.decision import Reason, fractions_to_json
from solvers.rulebooks.decision_tables.model import MATCH_ALL
from solvers.rulebooks.rules import Rules


def explain_names(
    rules: Rules, names: Collection[str], values: Mapping[str, Any], facts: Mapping[str, KnownFact]
) -> list[Reason]:
    """Return a reason for each of `names`: decided values first, then intermediate definitions, then facts.

    Args:
        rules: The rulebook.
        names: The definitions and facts to explain.
        values: The value of each definition. One that is missing here is skipped.
        facts: The known facts, with their quotes.
    """
    reasons = []
    for name in dict.fromkeys([*rules.decides, *reversed(rules.transitive_dependencies)]):
        if name in names and name in values and name not in rules.facts and name not in rules.tables:
            value = fractions_to_json(values[name])
            if name in rules.compiled_tables:
                rule = _describe_matching_rows(rules, name, values, facts.keys())
            else:
                rule = rules.program.file if rules.program else _format_on_one_line(rules.definitions[name])
            description = f"{name} is {format_excerpt(value)}, by {rule}"
            reasons.append(Reason(kind="definition", name=name, value=value, says=description))
    for name in filter(names.__contains__, rules.facts):
        fact = facts[name]
        origin = "as given" if fact.quote is None else f"{fact.source} from {format_excerpt(fact.quote)}"
        description = f"{name} is {format_excerpt(fact.value)}, {origin}"
        reasons.append(Reason(kind="fact", name=name, value=fact.value, quote=fact.quote, says=description))
    return reasons


def explain_requirements(conditions: Iterable[Expression], *, is_satisfied: bool) -> list[Reason]:
    """Return a reason for each of `conditions`, as required if `is_satisfied` and else as violated."""
    verb = "the rulebook requires" if is_satisfied else "these facts break"
    return [
        Reason(
            kind="require",
            name=condition.source,
            value=is_satisfied,
            says=f"{verb} {_format_on_one_line(condition)}",
        )
        for condition in conditions
    ]


def _describe_matching_rows(
    rules: Rules, name: str, values: Mapping[str, Any], known_names: Collection[str]
) -> str:
    """Name the rows that give the decision table `name` its value, or that may if a fact is unknown."""
    compiled = rules.compiled_tables[name]
    table, known_columns = compiled.table, rules.find_known_columns(name, values, known_names)
    rows = compiled.find_rows(values, known_columns)
    unknown_columns = set(range(len(table.inputs))).difference(known_columns)
    is_certain = [all(row.tests[column] == MATCH_ALL for column in unknown_columns) for row in rows]
    if (compiled.selects_first_match or table.hit_policy == "unique") and True in is_certain:
        rows = rows[: is_certain.index(True) + 1]
    if not rows:
        return f"default, as no row of {table.source} matches"
    return table.format_rows(rows) + ("" if all(is_certain[: len(rows)]) else ", whichever can match")


def _format_on_one_line(expression: Expression) -> str:
    return " ".join(line.strip() for line in expression.source.strip().splitlines())
