"""Encodes a rulebook for Z3: a known fact is a constant, and an unknown fact is a symbolic variable."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from neuron_core.conditions import Expression
from neuron_core.conditions.tree import (
    Constant,
    FieldReference,
    LoopVariable,
    Operation,
    walk_tree,
)
from neuron_core.schema.schema_view import SchemaView
from solvers.extraction.facts import Fact, find_value_error
from solvers.rulebooks.evaluation import RulebookEvaluation
from solvers.rulebooks.rules import FactValues, Rules, find_referenced_names
from solvers.rulebooks.table_encoder import encode_table
from solvers.smt.concretization import concretize
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.prover import Prover
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import (
    TRUE,
    Assignment,
    Formula,
    Term,
    UnprovableError,
    all_of,
    encode_string,
    equal_terms,
)
from solvers.smt.values import ABSENT, SymbolicList, SymbolicValue, choose_first, encode_constant
from solvers.smt.variables import SymbolicVariable


class RulebookEncoder:
    """The formula, prover and fact variables that the environments of one decision share.

    Call `close` after the last query.

    Args:
        rules: The rulebook.
        known_values: The values of the known facts.
        extra_conditions: Other conditions that will be encoded, such as a claim.
        list_length: If set, each unknown list has exactly this many items. This under-approximation is much
            faster to search, and a query that is satisfiable in it is satisfiable in general.
        formula: The formula to extend, if the rulebook is part of a larger one.
    """

    def __init__(
        self,
        rules: Rules,
        known_values: FactValues,
        extra_conditions: Sequence[Expression] = (),
        list_length: int | None = None,
        formula: Formula | None = None,
    ) -> None:
        self.rules, self._list_length = rules, list_length
        conditions = chain(*rules.source_expressions.values(), rules.require, extra_conditions)
        nodes = [node for condition in conditions for node in walk_tree(condition.tree)]
        paths = (node.path for node in nodes if isinstance(node, FieldReference | LoopVariable))
        self.formula = formula or Formula(key for path in paths for key in path if isinstance(key, int))
        self._variables: dict[tuple[str, bool], tuple[SymbolicValue, Term]] = {}
        if any(isinstance(node, Operation) and node.operator in ("lower", "upper") for node in nodes):
            # `lower` and `upper` are uninterpreted, so assert their value for every known string.
            literals: list[Any] = [node.value for node in nodes if isinstance(node, Constant)]
            literals += [table.constant_results for table in rules.decision_tables.values()]
            for text in set(
                _find_strings(
                    [known_values, rules.tables, literals, [fact.schema for fact in rules.facts.values()]]
                )
            ):
                self.formula.axioms += [
                    equal_terms(f"(lower {encode_string(text)})", encode_string(text.lower())),
                    equal_terms(f"(upper {encode_string(text)})", encode_string(text.upper())),
                ]

    @cached_property
    def prover(self) -> Prover:
        """The prover for `formula`."""
        return Prover(self.formula)

    def close(self) -> None:
        """Free the prover's memory."""
        if "prover" in vars(self):
            self.prover.close()

    def get_variable(self, name: str, *, is_copy: bool) -> tuple[SymbolicValue, Term]:
        """Return the variable for the fact `name`, and the term for its being valid against its schema.

        With `is_copy`, return a second, independent variable for the same fact.
        """
        if (name, is_copy) not in self._variables:
            fact = self.rules.facts[name]
            variable = self._create_variable(fact)
            is_valid = TRUE if is_string_enum(fact) else encode_schema(self.formula, variable, fact.schema)
            self._variables[name, is_copy] = variable, is_valid
        return self._variables[name, is_copy]

    def _create_variable(self, fact: Fact) -> SymbolicValue:
        schema_view = SchemaView.from_schema(fact.schema)
        if fact.is_list and self._list_length:
            return SymbolicList(
                [
                    SymbolicVariable(self.formula, schema_view.get_child(index))
                    for index in range(self._list_length)
                ]
            )
        if not is_string_enum(fact):
            return SymbolicVariable(self.formula, schema_view)
        # Z3 solves a choice among constants many times faster than a String variable.
        *other_options, last_option = map(encode_constant, fact.options)
        return choose_first(
            self.formula,
            [(self.formula.declare_variable(), option) for option in reversed(other_options)],
            last_option,
        )


class SymbolicEnvironment(SymbolicValue):
    """A symbolic object with a field for each fact, table and definition of a rulebook.

    Facts in `known_values` are constants. All the environments of one `encoder` share the variables for the
    other facts, except that `varied_names` get independent copies. Facts in `fact_values` have those symbolic
    values, which must be valid.
    """

    def __init__(
        self,
        encoder: RulebookEncoder,
        known_values: FactValues,
        varied_names: Collection[str] = (),
        fact_values: Mapping[str, SymbolicValue] | None = None,
    ) -> None:
        super().__init__()
        self._encoder, self._rules, self._known_values, self._varied_names = (
            encoder,
            encoder.rules,
            known_values,
            varied_names,
        )
        self._expression_encoder = ExpressionEncoder(encoder.formula, self)
        self._unknown_facts = {
            name: (fact_values[name], TRUE)
            if fact_values and name in fact_values
            else encoder.get_variable(name, is_copy=name in varied_names)
            for name in self._rules.facts
            if name not in known_values
        }
        self.formula = encoder.formula

    @cached_property
    def _concrete_evaluation(self) -> RulebookEvaluation:
        return RulebookEvaluation(self._rules, self._known_values)

    def _create_child(self, key: str | int) -> SymbolicValue:
        name = str(key)
        if name in self._unknown_facts:
            return self._unknown_facts[name][0]
        # A name that depends only on known facts is evaluated by the interpreter, and becomes a constant.
        if self._unknown_facts.keys().isdisjoint(self._rules.get_dependencies([name])):
            return (
                encode_constant(self._concrete_evaluation[name])
                if name in self._concrete_evaluation
                else ABSENT
            )
        # Encode dependencies in topological order, so that a long chain does not recurse deeply.
        pending = self._rules.get_dependencies([name]) - self.children.keys() - {name}
        for dependency in filter(
            pending.__contains__, self._rules.transitive_dependencies if pending else ()
        ):
            self.get_child(dependency)
        if name in self._rules.compiled_tables:
            is_defined, value = encode_table(
                self._rules, name, self._expression_encoder, self._concrete_evaluation, self._known_values
            )
        else:
            is_defined, value = self._expression_encoder.encode_value(self._rules.definitions[name].tree)
        return choose_first(self.formula, [(is_defined, value)], ABSENT)

    def is_satisfiable(self, term: Term) -> bool | None:
        """Return whether `term` can be true, or None if Z3 could not decide."""
        return self._encoder.prover.is_satisfiable(term)

    def vary_facts(self, names: Collection[str]) -> SymbolicEnvironment:
        """Return an environment like this one, with independent copies of the unknown facts `names`."""
        return SymbolicEnvironment(self._encoder, self._known_values, names)

    def encode_condition(self, condition: Expression) -> tuple[Term, Term]:
        """Return two terms: `condition` evaluates to a boolean, and it evaluates to true."""
        is_defined, is_true = self._expression_encoder.encode_condition(condition.tree)
        return is_defined, all_of(is_defined, is_true)

    def encode_preconditions(self, requirements: Sequence[Expression]) -> Term:
        """Return the term for: each unknown fact satisfies its schema, and `requirements` are true."""
        is_valid = (is_valid for _, is_valid in self._unknown_facts.values())
        return all_of(*is_valid, *(self.encode_condition(condition)[1] for condition in requirements))

    def find_examples(
        self, term: Term, requirements: Sequence[Expression], relevant_names: Collection[str]
    ) -> Iterator[tuple[dict[str, Any], RulebookEvaluation]]:
        """Yield concrete facts from Z3 that satisfy `term`, each with the interpreter's evaluation of them.

        An example is yielded only if the real validator and the interpreter accept it.

        Args:
            term: The condition that Z3 must satisfy.
            requirements: The requirements that an example must satisfy.
            relevant_names: An example has the known facts, and the facts that these names and `requirements`
                depend on.
        """
        rules = self._rules
        needed_names = rules.get_fact_dependencies(
            [*relevant_names, *find_referenced_names(*(condition.tree for condition in requirements))]
        )
        for assignment in self._encoder.prover.find_assignments(
            all_of(self.encode_preconditions(requirements), term)
        ):
            try:
                example_values = {
                    fact_name: concretize_fact(self._unknown_facts[fact_name][0], assignment)
                    for fact_name in needed_names
                    if fact_name in self._unknown_facts
                }
            except UnprovableError:
                continue
            if not any(find_value_error(rules.facts[name], value) for name, value in example_values.items()):
                evaluation = RulebookEvaluation(rules, facts := {**self._known_values, **example_values})
                if all(map(evaluation.is_satisfied, requirements)):
                    yield facts, evaluation


def is_string_enum(fact: Fact) -> bool:
    """Return whether the valid values of `fact` are exactly its options, which are all strings."""
    options = fact.schema.get("enum", ())
    # Validating each option against the whole `enum` would take quadratic time.
    fact = Fact(fact.name, {key: value for key, value in fact.schema.items() if key != "enum"})
    return bool(options) and all(
        isinstance(option, str) and not find_value_error(fact, option) for option in options
    )


def concretize_fact(variable: SymbolicValue, assignment: Assignment) -> Any:
    """Return the value in `assignment` of `variable`, which `RulebookEncoder.get_variable` has returned."""
    return (
        concretize(variable, assignment)
        if isinstance(variable, SymbolicVariable)
        else assignment[variable["text"]]
    )


def _find_strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, Mapping | list):
        for part in data.items() if isinstance(data, Mapping) else [data]:
            yield from (text for inner in part for text in _find_strings(inner))
