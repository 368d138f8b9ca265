"""Evaluates all the definitions of a rulebook with the interpreter, and finds which facts determine each."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from neuron_core.conditions import EvaluationError, Expression
from neuron_core.conditions.interpreter import evaluate_boolean, evaluate_node
from neuron_core.conditions.tree import Node, Operation
from solvers.rulebooks.rules import FactValues, RulebookError, Rules, find_referenced_names

type Support = frozenset[str] | None


class RuleEvaluationError(RulebookError):
    """An expression of a rulebook could not be evaluated.

    Attributes:
        definition: The definition in which the error originated, which may be a dependency of the requested
            name. None if it originated in a requirement or a claim.
    """

    def __init__(self, definition: str | None, problem: str) -> None:
        super().__init__(f'the definition "{definition}" fails: {problem}' if definition else problem)
        self.definition = definition


class HitPolicyError(RuleEvaluationError):
    """No row of a decision table matches, or more rows match than its hit policy allows."""


class RulebookEvaluation(dict[str, Any]):
    """The value of each table, known fact and evaluable definition, by name.

    A definition that fails or depends on an unknown fact is absent, so it affects only the expressions that
    read it.
    """

    def __init__(self, rules: Rules, facts: FactValues) -> None:
        super().__init__({**rules.tables, **facts})
        self._rules = rules
        self._errors: dict[str, RuleEvaluationError] = {}
        self._last_lookup: object = None
        unknown_names = rules.facts.keys() - facts.keys()
        for name, dependencies in rules.transitive_dependencies.items():
            if name in rules.definitions and unknown_names.isdisjoint(dependencies):
                try:
                    self[name] = evaluate_node(rules.definitions[name].tree, self)
                except (EvaluationError, OverflowError) as error:
                    self._errors[name] = self._find_root_error(name, error)

    def __contains__(self, name: object) -> bool:
        self._last_lookup = name
        return super().__contains__(name)

    def get_values(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the value of each of `names`, or raise `RuleEvaluationError` if one failed."""
        for name in names:
            if name in self._errors:
                raise self._errors[name]
        return {name: self[name] for name in names}

    def evaluate_condition(self, condition: Expression) -> bool:
        """Return the boolean value of `condition`, or raise `RuleEvaluationError` if it fails."""
        try:
            return evaluate_boolean(condition.tree, self)
        except (EvaluationError, OverflowError) as error:
            raise self._find_root_error(None, error) from None

    def is_satisfied(self, condition: Expression) -> bool:
        """Return whether `condition` evaluates to true. A condition that fails is not satisfied."""
        try:
            return self.evaluate_condition(condition)
        except RuleEvaluationError:
            return False

    def _find_root_error(self, name: str | None, error: Exception) -> RuleEvaluationError:
        """Return the error of the last name that was looked up, or else a new one for `error`."""
        cause, self._last_lookup = self._errors.get(str(self._last_lookup)), None
        if not cause and name and name in self._rules.compiled_tables:
            with suppress(EvaluationError):
                if problem := self._rules.compiled_tables[name].describe_failure(self):
                    return HitPolicyError(name, problem)
        return cause or RuleEvaluationError(
            name, str(error).replace("the array [] has no", "the table has no")
        )

    def compute_supports(self, excluded_facts: Collection[str]) -> dict[str, Support]:
        """Return the support of each name: the facts and definitions that suffice to determine its value.

        One true operand determines an `or`, one false operand determines an `and`, and a branch that is not
        taken is ignored. The support is None if it needs one of `excluded_facts`.
        """
        supports: dict[str, Support] = dict.fromkeys(self._rules.tables, frozenset())

        def compute_support(node: Node) -> Support:
            match node:
                case Operation("and" | "or" as operator, operands):
                    decisive_operands = [
                        operand for operand in operands if self._evaluates_to(operand, operator == "or")
                    ]
                    if decisive_operands:
                        candidates = [
                            names for names in map(compute_support, decisive_operands) if names is not None
                        ]
                        return min(
                            candidates, key=lambda names: len(names & self._rules.facts.keys()), default=None
                        )
                case Operation("if", (test, then, otherwise)):
                    return _merge_supports(
                        [
                            compute_support(test),
                            compute_support(then if self._evaluates_to(test, True) else otherwise),
                        ]
                    )
            if isinstance(node, Operation):
                return _merge_supports(map(compute_support, node.operands))
            return _merge_supports(supports.get(name) for name in find_referenced_names(node))

        for name in self._rules.transitive_dependencies:
            if name in self._rules.facts:
                supports[name] = None if name in excluded_facts else frozenset([name])
            elif name in self._rules.definitions and (name in self or name in self._errors):
                supports[name] = _merge_supports(
                    [frozenset([name]), compute_support(self._rules.definitions[name].tree)]
                )
        return supports

    def _evaluates_to(self, node: Node, expected: bool) -> bool:
        with suppress(EvaluationError, OverflowError):
            return evaluate_boolean(node, self) == expected
        return False


def _merge_supports(supports: Iterable[Support]) -> Support:
    union = frozenset[str]()
    for support in supports:
        if support is None:
            return None
        union |= support
    return union
