"""Shows with the interpreter that unknown facts can change a decision, by evaluating sample values.

With a large lookup table, it takes milliseconds where Z3 times out. It cannot show that a fact is irrelevant.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from solvers.extraction.facts import Fact, find_value_error
from solvers.rulebooks.decision import fractions_to_json
from solvers.rulebooks.evaluation import RulebookEvaluation, RuleEvaluationError
from solvers.rulebooks.normalizer import parse_numeric_key
from solvers.rulebooks.rules import FactValues, Rules

_MIN_TABLE_ROWS = 200
_SAMPLE_SIZE = 12


def find_relevant_facts_by_sampling(
    rules: Rules, known_values: FactValues, unknown_names: Sequence[str]
) -> set[str]:
    """Return each of `unknown_names` that alone changes the result between two valid examples.

    The result is empty if `rules` decides without a large table, or if an unknown fact has no sample value.
    """
    generator, dependencies = random.Random(0), rules.get_dependencies(rules.decides)
    keys = [
        key
        for name, table in rules.tables.items()
        if name in dependencies and isinstance(table, dict | list) and len(table) >= _MIN_TABLE_ROWS
        for key in generator.sample(list(table), _SAMPLE_SIZE)
    ]
    samples = {name: _sample_values(rules.facts[name], keys, generator) for name in unknown_names if keys}
    if not (samples and all(samples.values())):
        return set()

    def find_results(facts: FactValues, name: str) -> list[Any]:
        results: list[Any] = []
        for value in samples[name]:
            evaluation = RulebookEvaluation(rules, {**facts, name: value})
            with suppress(RuleEvaluationError):
                if all(map(evaluation.is_satisfied, rules.require)):
                    results.append(fractions_to_json(evaluation.get_values(rules.decides)))
        return results

    relevant_names: set[str] = set()
    for _ in range(_SAMPLE_SIZE):
        facts = {**known_values, **{name: generator.choice(values) for name, values in samples.items()}}
        for name in samples.keys() - relevant_names:
            results = find_results(facts, name)
            if any(result != results[0] for result in results):
                relevant_names.add(name)
    return relevant_names


def _sample_values(fact: Fact, keys: list[Any], generator: random.Random) -> list[Any]:
    """Return valid values of `fact`: some of its options, or else of the tables' `keys` and common values."""
    bounds = [fact.schema.get("minimum"), fact.schema.get("maximum")]
    candidates = generator.sample(fact.options, min(len(fact.options), _SAMPLE_SIZE)) or [
        *keys, *map(parse_numeric_key, keys), *bounds, True, False, 0, 1, 1000, "", "2025-01-31"
    ]  # fmt: skip
    return [value for value in candidates if value is not None and not find_value_error(fact, value)]
