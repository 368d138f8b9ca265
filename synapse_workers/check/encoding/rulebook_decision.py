"""Encodes a rulebook's decision as a function of its facts.

A decision with unknown facts is `decided` if every *completion*, a valid choice of those facts, gives the
same values. The formula has no quantifiers, so it requires that of one arbitrary completion and of two
extreme ones. Every real decision satisfies that, and the replay discards the others.
"""

from collections.abc import Iterable
from typing import Any

from neuron_core.conditions.tree import Aggregation, Constant, FieldReference, Node, Operation
from neuron_core.schema.schema_view import SchemaView
from solvers.rulebooks.rules import Rules, find_referenced_names
from solvers.rulebooks.smt_encoder import RulebookEncoder, SymbolicEnvironment
from solvers.smt.containers import encode_equality
from solvers.smt.schema_encoder import encode_equals_constant
from solvers.smt.terms import (
    FALSE,
    Term,
    all_of,
    any_of,
    equal_terms,
    if_then_else,
    implies,
    negate,
    sum_terms,
)
from solvers.smt.values import ABSENT, SymbolicObject, SymbolicValue, choose_first, make_scalar
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.payloads import OverlayObject
from synapse_workers.check.encoding.rulebook_facts import SymbolicFact, SymbolicReading
from synapse_workers.check.encoding.visit import SymbolicVisit
from synapse_workers.workflow.role_specs.rulebook import get_rulebook_config


class SymbolicDecision:
    """The decision of one visit to a rulebook role.

    Args:
        visit: The visit.
        record: The object of given facts.
        text: The text that a model reads, or `ABSENT`.
        result: A variable for the fields of `Decision`, which supplies those that the rules do not determine.
        is_result_valid: `result` matches the schema of a decision.

    Attributes:
        facts: The facts, by name.
        value: The decision.
        constraint: What is true of the decision in every run.
        is_defined: The rules do not fail.
    """

    def __init__(
        self,
        visit: SymbolicVisit,
        record: SymbolicValue,
        text: SymbolicValue,
        result: SymbolicVariable,
        is_result_valid: Term,
    ) -> None:
        environment, formula = visit.environment, visit.formula
        self._formula, self._config, self._result = formula, get_rulebook_config(visit.role), result
        self._rules, self._text, self._is_linked = self._config.rules, text, environment.links_facts
        self._encoder = RulebookEncoder(self._rules, {}, formula=formula)
        self._is_decided, self._needs_facts, self._is_conflict = (
            encode_equals_constant(formula, result.get_child("status"), status)
            for status in ("decided", "needs_facts", "conflict")
        )
        # The decision of the same visit in the other version, if two are compared and that one came first.
        counterpart = environment.decisions.setdefault(visit.make_key(), self)
        if counterpart is self or not isinstance(counterpart, SymbolicDecision) or self._is_linked == FALSE:
            counterpart = None
        self.facts: dict[str, SymbolicFact] = {
            name: SymbolicFact(
                self._encoder,
                name,
                record.get_child(name),
                self._create_reading(name, counterpart, is_shared=environment.is_shared),
                self._is_linked,
            )
            for name in self._rules.facts
        }
        self._has_invalid_fact = formula.intern_term(
            any_of(*(fact.is_invalid for fact in self.facts.values()))
        )
        self._completion = self._create_completion({name: fact.value for name, fact in self.facts.items()})
        self._constraints = [is_result_valid, *(fact.constraint for fact in self.facts.values())]
        decided_values = () if self._rules.program else map(self._completion.get_child, self._rules.decides)
        self.is_defined: Term = implies(
            self._is_decided, all_of(*(value["present"] for value in decided_values))
        )
        fields = {"values": self._encode_values(), "facts": self._encode_reported_facts()}
        self._constraints.append(implies(self._is_linked, self._encode_status()))
        self.value: SymbolicValue = OverlayObject(formula, SymbolicObject(fields), result)
        self.constraint: Term = formula.intern_term(all_of(*self._constraints))
        if counterpart:
            is_same = self._encode_same_case(counterpart)
            self.value = choose_first(formula, [(is_same, counterpart.value)], self.value)
            self.constraint = if_then_else(is_same, counterpart.constraint, self.constraint)
            self.is_defined = if_then_else(is_same, counterpart.is_defined, self.is_defined)

    def _create_reading(
        self, name: str, counterpart: SymbolicDecision | None, *, is_shared: bool
    ) -> SymbolicReading | None:
        """Return the model's reading of the fact `name`. Versions that ask the same question share one."""
        fact = self._rules.facts[name]
        if self._text["string"] == FALSE or not fact.extraction_method:
            return None
        if (
            counterpart
            and counterpart._config.text == self._config.text
            and counterpart._rules.facts.get(name) == fact
            and (reading := counterpart.facts[name].reading)
        ):
            return reading
        is_found = all_of(self._text["string"], self._formula.declare_variable())
        self._formula.realism_constraints.append(
            implies(is_found, negate(equal_terms(self._text["text"], '""')))
        )
        return SymbolicReading(is_found, *self._encoder.get_variable(name, is_copy=is_shared))

    def _create_completion(self, fact_values: dict[str, SymbolicValue]) -> SymbolicEnvironment:
        return SymbolicEnvironment(self._encoder, {}, fact_values=fact_values)

    def _encode_values(self) -> SymbolicValue:
        """Return the field `values`, and constrain a decided completion to satisfy `require`."""
        rules, formula, completion = self._rules, self._formula, self._completion
        self._constraints.append(implies(self._is_decided, completion.encode_preconditions(rules.require)))
        if rules.program:
            return self._result.get_child("values")
        values = {}
        inexact_names = _find_inexact_names(rules)
        for name in rules.decides:
            value = completion.get_child(name)
            value = self._encode_rounding(name, value) if name in inexact_names else value
            values[name] = choose_first(formula, [(self._is_decided, value)], ABSENT)
        return SymbolicObject(values)

    def _encode_rounding(self, name: str, value: SymbolicValue) -> SymbolicValue:
        """Return the decided `value` of `name` as JSON, in which a fraction such as 1/3 is rounded.

        Rounding does not move a number past a multiple of 0.01, or past the value of a fact.
        """
        formula, exact = self._formula, value["amount"]
        rounded = formula.declare_variable("Real")
        fact_values = (self.facts[fact].value for fact in self._rules.get_fact_dependencies([name]))
        bounds = [
            f"(/ (to_real (to_int (* 100.0 {exact}))) 100.0)",
            f"(/ (to_real (to_int (* (- 100.0) {exact}))) (- 100.0))",
            *(fact["amount"] for fact in fact_values if fact["number"] != FALSE),
        ]
        self._constraints += [
            f"(=> ({operator} {exact} {bound}) ({operator} {rounded} {bound}))"
            for bound in bounds
            for operator in ("<=", ">=")
        ]
        formula.realism_constraints.append(equal_terms(rounded, exact))
        containers = [
            (value[json_type], SymbolicVariable(formula, SchemaView.from_schema({"type": json_type})))
            for json_type in ("array", "object")
        ]
        return choose_first(formula, [(value["number"], make_scalar("number", rounded)), *containers], value)

    def _encode_reported_facts(self) -> SymbolicValue:
        """Return the field `facts`, and constrain the fields that describe the facts' sources."""
        formula, entries, terms = self._formula, {}, []
        is_unvalidated = all_of(self._is_conflict, any_of(negate(self._is_linked), self._has_invalid_fact))
        for name, fact in self.facts.items():
            entry = self._result.get_child("facts").get_child(name)
            known_entry = OverlayObject(formula, SymbolicObject({"value": fact.value}), entry)
            entries[name] = choose_first(
                formula, [(all_of(entry["present"], negate(is_unvalidated)), known_entry)], entry
            )
            source = entry.get_child("source")
            terms += [
                equal_terms(entry["present"], fact.is_known),
                implies(fact.is_given, encode_equals_constant(formula, source, "given")),
                implies(
                    fact.is_read, encode_equals_constant(formula, source, fact.declaration.extraction_method)
                ),
            ]
        judged_counts = (
            if_then_else(fact.is_read, "1.0", "0.0")
            for fact in self.facts.values()
            if fact.declaration.extraction_method == "judged"
        )
        terms.append(equal_terms(self._result.get_child("judged")["size"], sum_terms(*judged_counts)))
        self._constraints.append(implies(all_of(self._is_linked, negate(is_unvalidated)), all_of(*terms)))
        return SymbolicObject(entries)

    def _encode_status(self) -> Term:
        """Return the necessary conditions of each status, and prefer examples with sufficient ones."""
        rules, formula, completion = self._rules, self._formula, self._completion
        required_names = find_referenced_names(*(condition.tree for condition in rules.require))
        is_complete = self._encode_all_known(
            rules.facts if rules.program else [*rules.decides, *required_names]
        )
        terms = [implies(self._has_invalid_fact, self._is_conflict)]
        for condition in rules.require:
            is_evaluable = self._encode_all_known(find_referenced_names(condition.tree))
            is_violated = all_of(is_evaluable, negate(completion.encode_condition(condition)[1]))
            terms.append(implies(is_violated, self._is_conflict))
        if rules.program:
            formula.realism_constraints.append(
                implies(is_complete, any_of(self._is_decided, self._has_invalid_fact))
            )
            return all_of(*terms, implies(self._is_decided, is_complete))

        completions = [completion]
        if any(fact.may_be_unknown for fact in self.facts.values()):
            completions += [
                self._create_completion(
                    {name: fact.get_extreme_value(is_high=is_high) for name, fact in self.facts.items()}
                )
                for is_high in (False, True)
            ]
        are_consistent = [other.encode_preconditions(rules.require) for other in completions]
        values_differ = any_of(
            *(
                all_of(
                    is_consistent,
                    negate(encode_equality(formula, completion.get_child(name), other.get_child(name))),
                )
                for other, is_consistent in zip(completions[1:], are_consistent[1:], strict=True)
                for name in rules.decides
            )
        )
        formula.realism_constraints += [
            implies(self._is_decided, is_complete),
            implies(self._needs_facts, all_of(are_consistent[0], values_differ)),
            implies(
                self._is_conflict, any_of(self._has_invalid_fact, self._encode_all_known(required_names))
            ),
        ]
        return all_of(
            *terms,
            implies(all_of(self._is_decided, self.is_defined), negate(values_differ)),
            implies(self._needs_facts, negate(is_complete)),
            implies(self._is_conflict, any_of(self._has_invalid_fact, negate(any_of(*are_consistent)))),
        )

    def _encode_all_known(self, names: Iterable[str]) -> Term:
        """Return the term for: every fact that `names` depend on is known."""
        return all_of(*(self.facts[name].is_known for name in self._rules.get_fact_dependencies(names)))

    def _encode_same_case(self, other: SymbolicDecision) -> Term:
        """Return the term for: `other` applies the same rules to the same given facts and the same text."""
        if other._config.text != self._config.text or not _has_same_rules(self._rules, other._rules):
            return FALSE
        pairs = [(fact.supplied, other.facts[name].supplied) for name, fact in self.facts.items()]
        return all_of(
            *(
                implies(
                    any_of(left["present"], right["present"]), encode_equality(self._formula, left, right)
                )
                for left, right in [*pairs, (self._text, other._text)]
            ),
        )


def _has_same_rules(first: Rules, second: Rules) -> bool:
    """Return whether `first` and `second` differ only in their files' names, layout and comments."""

    def describe_rules(rules: Rules) -> Any:
        definitions = {name: (value.source, value.tree) for name, value in rules.definitions.items()}
        return rules.decides, rules.facts, rules.tables, definitions, rules.require, rules.program

    # `repr` distinguishes 1 from true, and equality does not.
    return first is second or repr(describe_rules(first)) == repr(describe_rules(second))


def _find_inexact_names(rules: Rules) -> set[str]:
    """Return the definitions whose value may contain a fraction that has no finite decimal form."""
    names: set[str] = set()

    def is_inexact(node: Node) -> bool:
        match node:
            case Operation("round" | "//" | "len", _):
                return False
            case Operation("/", (dividend, Constant(int(divisor)))) if divisor and 10**6 % divisor == 0:
                return is_inexact(dividend)
            case Operation("if", (_, *operands)):
                return any(map(is_inexact, operands))
            case Operation(operator, operands):
                return operator == "/" or any(map(is_inexact, operands))
            case Aggregation(_, items, value, _):
                return is_inexact(items) or is_inexact(value)
        return isinstance(node, FieldReference) and node.path[0] in names

    for name in rules.transitive_dependencies:
        if name in rules.definitions and is_inexact(rules.definitions[name].tree):
            names.add(name)
    return names
