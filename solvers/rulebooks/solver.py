"""Computes a rulebook's decision from the facts that are known, which may be only some of them.

With all relevant facts known, the interpreter evaluates the rules. Otherwise Z3 either proves that the
unknown facts cannot change the result, or finds those that can, by comparing two copies of the rules
(self-composition). Conflicts and explanations are minimal unsatisfiable cores.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from neuron_core.conditions import Expression
from neuron_core.errors import UsageError
from solvers.extraction.facts import KnownFact
from solvers.proof import CheckResult, ProofTrace
from solvers.rulebooks.decision import Decision, Reason, fractions_to_json
from solvers.rulebooks.evaluation import RulebookEvaluation, RuleEvaluationError
from solvers.rulebooks.explanation import explain_names, explain_requirements
from solvers.rulebooks.rules import FactValues, RulebookError, Rules, find_referenced_names
from solvers.rulebooks.sampling import find_relevant_facts_by_sampling
from solvers.rulebooks.smt_encoder import RulebookEncoder, SymbolicEnvironment
from solvers.smt.containers import encode_equality
from solvers.smt.terms import TRUE, Term, UnprovableError, all_of, any_of, equal_terms, negate
from solvers.smt.values import encode_constant

type DifferenceEncoder = Callable[[SymbolicEnvironment, SymbolicEnvironment], Term]
_BOUNDED_LIST_LENGTH = 2
type Premise = str | Expression
"""The name of a known fact, or a condition of `require`."""


def compute_decision(rules: Rules, facts: Mapping[str, KnownFact], claim: Expression | None) -> Decision:
    """Decide `rules` from `facts`, and evaluate `claim` if there is one.

    For a rulebook with a program, this finds only conflicts and missing facts. `decide_with_program` does the
    remainder.

    Raises:
        RulebookError: If a definition fails, or the facts cannot be encoded for Z3.
        UsageError: If `claim` cannot be evaluated.
    """
    solver = _DecisionSolver(rules, facts, claim)
    try:
        fields = solver.find_conflict() or {
            **solver.decide_values(),
            **(solver.decide_claim(claim) if claim else {}),
        }
    except (UnprovableError, OverflowError) as error:
        raise RulebookError(f"{rules.name} cannot decide on these facts: {error}.") from None
    finally:
        solver.close()
    judged_names = [name for name, fact in facts.items() if fact.source == "judged"]
    return Decision(facts=dict(facts), judged=judged_names, **fields)


class _DecisionSolver:
    """The state of one decision.

    Its methods return fields of `Decision`. Z3 is started only if it is needed.
    """

    def __init__(self, rules: Rules, facts: Mapping[str, KnownFact], claim: Expression | None) -> None:
        self._rules, self._facts, self._claims = rules, facts, [claim] if claim else []
        self._known_values = {name: fact.value for name, fact in facts.items()}
        self._names_in_requirements = find_referenced_names(*(condition.tree for condition in rules.require))
        self._premises: list[Premise] = [*self._known_values, *rules.require]

    def close(self) -> None:
        if "_encoder" in vars(self):
            self._encoder.close()

    @cached_property
    def _evaluation(self) -> RulebookEvaluation:
        return RulebookEvaluation(self._rules, self._known_values)

    @cached_property
    def _encoder(self) -> RulebookEncoder:
        return RulebookEncoder(self._rules, self._known_values, self._claims)

    @cached_property
    def _environment(self) -> SymbolicEnvironment:
        return SymbolicEnvironment(self._encoder, self._known_values)

    def _get_unknown_dependencies(self, names: Collection[str]) -> list[str]:
        return [name for name in self._rules.get_fact_dependencies(names) if name not in self._known_values]

    def _is_proved_impossible(
        self, query: Callable[[SymbolicEnvironment], Term], premises: Sequence[Premise]
    ) -> bool:
        """Return whether Z3 proves that `query` is unsatisfiable under `premises`."""
        known_values, requirements = self._split_premises(premises)
        environment = (
            self._environment
            if len(known_values) == len(self._known_values)
            else SymbolicEnvironment(self._encoder, known_values)
        )
        return (
            environment.is_satisfiable(
                all_of(environment.encode_preconditions(requirements), query(environment))
            )
            is False
        )

    def _split_premises(self, premises: Sequence[Premise]) -> tuple[FactValues, list[Expression]]:
        known_values = {name: self._known_values[name] for name in premises if isinstance(name, str)}
        return known_values, [premise for premise in premises if isinstance(premise, Expression)]

    def _find_unsat_core(
        self,
        query: Callable[[SymbolicEnvironment], Term],
        relevant_names: Collection[str],
        requirements: Sequence[Expression],
    ) -> tuple[FactValues, list[Expression]]:
        """Return a minimal set of known facts and `requirements` under which `query` is unsatisfiable."""
        fact_names = self._rules.get_fact_dependencies(
            [*relevant_names, *find_referenced_names(*(condition.tree for condition in requirements))]
        )
        premises: list[Premise] = [*requirements, *filter(self._known_values.__contains__, fact_names)]
        return self._split_premises(
            _minimize_subset(premises, lambda subset: self._is_proved_impossible(query, subset))
        )

    def find_conflict(self) -> dict[str, Any] | None:
        """Return the fields of a `conflict` decision, or None if the facts can satisfy `require`."""
        rules = self._rules
        evaluable = [
            requirement
            for requirement in rules.require
            if not self._get_unknown_dependencies(find_referenced_names(requirement.tree))
        ]
        violated = [condition for condition in evaluable if not self._evaluation.is_satisfied(condition)]
        if not violated and (
            len(evaluable) == len(rules.require)
            or not self._is_proved_impossible(_encode_true, self._premises)
        ):
            return None
        # A violation that the interpreter found is reported even if Z3 cannot prove it.
        known_values, requirements = self._find_unsat_core(_encode_true, (), violated[:1] or rules.require)
        because = explain_requirements(requirements, is_satisfied=False) + explain_names(
            rules, known_values, {}, self._facts
        )
        core = tuple(condition.source for condition in requirements)
        error = f"These facts cannot satisfy {' and '.join(core) or 'their schemas'}."
        proof = ProofTrace(status="unsat", backend="z3", unsat_core=core, error=error)
        return {"status": "conflict", "conflict": list(known_values), "because": because, "proof": proof}

    def decide_values(self) -> dict[str, Any]:
        """Return the fields of a `decided` or `needs_facts` decision."""
        rules = self._rules
        if rules.program:
            return self._build_needs_facts_fields(
                self._get_unknown_dependencies(rules.facts), "The program needs every fact."
            )
        if not (
            unknown_names := self._get_unknown_dependencies([*rules.decides, *self._names_in_requirements])
        ):
            values = self._evaluation.get_values(rules.decides)
            return self._build_decided_fields(
                values, self._explain_values(self._evaluation, values), unknown_names
            )
        sampled_names = find_relevant_facts_by_sampling(rules, self._known_values, unknown_names)
        if (
            not sampled_names
            and not self._can_differ_with_short_lists(unknown_names, self._encode_results_differ)
            and (unique_result := self._find_unique_result())
        ):
            values, example = unique_result
            return self._build_decided_fields(values, self._explain_values(example, values), unknown_names)
        if missing := self._find_relevant_facts(rules.decides, self._encode_results_differ, sampled_names):
            return self._build_needs_facts_fields(
                missing, "The decision depends on facts that are not known."
            )
        return self._build_needs_facts_fields(
            unknown_names, "Z3 could not show whether the unknown facts matter."
        )

    def _find_unique_result(self) -> tuple[dict[str, Any], RulebookEvaluation] | None:
        """Return the interpreter's values for one example, if Z3 proves that they are unique."""
        rules = self._rules
        for _, example in self._environment.find_examples(TRUE, rules.require, rules.decides):
            try:
                values = example.get_values(rules.decides)
            except RuleEvaluationError:
                if self._is_proved_impossible(self._encode_all_defined, self._premises):
                    raise
                return None
            is_fully_known = not self._get_unknown_dependencies(rules.decides)
            return (
                (values, example)
                if is_fully_known
                or self._is_proved_impossible(self._make_other_result_query(values), self._premises)
                else None
            )
        return None

    def _encode_all_defined(self, environment: SymbolicEnvironment) -> Term:
        return all_of(*(environment.get_child(name)["present"] for name in self._rules.decides))

    def _make_other_result_query(self, values: Mapping[str, Any]) -> Callable[[SymbolicEnvironment], Term]:
        return lambda environment: negate(
            all_of(
                *(
                    encode_equality(environment.formula, environment.get_child(name), encode_constant(value))
                    for name, value in values.items()
                )
            )
        )

    def _encode_results_differ(self, first: SymbolicEnvironment, second: SymbolicEnvironment) -> Term:
        pairs = [(first.get_child(name), second.get_child(name)) for name in self._rules.decides]
        return any_of(
            *(
                all_of(
                    any_of(left["present"], right["present"]),
                    negate(encode_equality(first.formula, left, right)),
                )
                for left, right in pairs
            )
        )

    def _can_differ(
        self,
        environment: SymbolicEnvironment,
        varied_names: Collection[str],
        encode_difference: DifferenceEncoder,
    ) -> bool | None:
        varied_environment, requirements = environment.vary_facts(varied_names), self._rules.require
        return environment.is_satisfiable(
            all_of(
                environment.encode_preconditions(requirements),
                varied_environment.encode_preconditions(requirements),
                encode_difference(environment, varied_environment),
            )
        )

    def _can_differ_with_short_lists(
        self, varied_names: Collection[str], encode_difference: DifferenceEncoder
    ) -> bool:
        """Run a fast, incomplete search in which each unknown list has `_BOUNDED_LIST_LENGTH` items."""
        if not any(
            fact.is_list for name, fact in self._rules.facts.items() if name not in self._known_values
        ):
            return False
        with closing(
            RulebookEncoder(self._rules, self._known_values, self._claims, _BOUNDED_LIST_LENGTH)
        ) as encoder:
            return bool(
                self._can_differ(
                    SymbolicEnvironment(encoder, self._known_values), varied_names, encode_difference
                )
            )

    def _find_relevant_facts(
        self,
        relevant_names: Collection[str],
        encode_difference: DifferenceEncoder,
        sampled_names: Collection[str] = (),
    ) -> list[str]:
        """Return the unknown facts that can change the result, alone or coupled by `require`.

        `sampled_names` are already known to change it.
        """

        def can_change_result(varied_names: Collection[str]) -> bool:
            return (
                self._can_differ_with_short_lists(varied_names, encode_difference)
                or self._can_differ(self._environment, varied_names, encode_difference) is not False
            )

        candidates = self._get_unknown_dependencies(relevant_names)
        relevant_facts = [name for name in candidates if name in sampled_names or can_change_result([name])]
        # Facts that `require` couples cannot vary separately, but one of them must still be requested.
        unknown_names = set(self._get_unknown_dependencies([*relevant_names, *self._names_in_requirements]))
        coupled_facts = (
            [name for name in candidates if name not in relevant_facts]
            if self._get_unknown_dependencies(self._names_in_requirements)
            else []
        )
        if coupled_facts and can_change_result(unknown_names - {*relevant_facts}):
            relevant_facts += _minimize_subset(
                coupled_facts[::-1],
                lambda requested: not can_change_result(unknown_names - {*relevant_facts, *requested}),
            )
        return [name for name in candidates if name in relevant_facts]

    def _explain_values(self, example: RulebookEvaluation, values: Mapping[str, Any]) -> list[Reason]:
        rules = self._rules
        supports = example.compute_supports(rules.facts.keys() - self._known_values.keys())
        if all(supports[name] is not None for name in values):
            names = {name for decided_name in values for name in supports[decided_name] or ()}
            return explain_names(rules, names, example, self._facts)
        # Short-circuit evaluation does not explain the result. It needs `require`, a schema or algebra.
        known_values, requirements = self._find_unsat_core(
            self._make_other_result_query(values), values, rules.require
        )
        supports = example.compute_supports(rules.facts.keys() - known_values.keys())
        intermediate_names = {name for name in rules.get_dependencies(values) if supports.get(name)}
        # Add the intermediate booleans that this core determines, although they read unknown facts.
        for name in (
            rules.get_dependencies(values) & rules.definitions.keys() - intermediate_names - values.keys()
        ):
            value = example.get(name)
            if isinstance(value, bool) and self._is_proved_impossible(
                self._make_other_result_query({name: value}), [*known_values, *requirements]
            ):
                intermediate_names.add(name)
        names = {*intermediate_names, *known_values, *(name for name in values if name not in rules.facts)}
        return explain_names(rules, names, example, self._facts) + explain_requirements(
            requirements, is_satisfied=True
        )

    def _build_decided_fields(
        self, values: dict[str, Any], because: list[Reason], unknown_names: list[str]
    ) -> dict[str, Any]:
        evaluated_on = "an example of the unknown facts" if unknown_names else "the facts"
        uniqueness_detail = (
            f"No value of {', '.join(unknown_names)} gives another result."
            if unknown_names
            else "Every relevant fact is known."
        )
        checks = {
            "rechecked": CheckResult(
                passed=True, detail=f"The interpreter gives these values for {evaluated_on}."
            ),
            "not_vacuous": CheckResult(passed=True, detail="Those facts satisfy their schemas and require."),
            "determined": CheckResult(passed=True, detail=uniqueness_detail),
        }
        proof = ProofTrace(
            status="sat",
            verified=True,
            backend="z3" if unknown_names else "interpreter",
            model=fractions_to_json(values, exact=True),
            checks=checks,
        )
        return {"status": "decided", "values": fractions_to_json(values), "because": because, "proof": proof}

    def _build_needs_facts_fields(self, missing: list[str], detail: str) -> dict[str, Any]:
        questions = [self._rules.facts[name].question for name in missing]
        proof = ProofTrace(status="unknown", backend="z3").with_check("determined", False, detail)
        return {"status": "needs_facts", "missing": missing, "questions": questions, "proof": proof}

    def decide_claim(self, claim: Expression) -> dict[str, Any]:
        """Return the verdict on `claim`, with an example of each outcome if it is "depends"."""
        relevant_names, requirements = find_referenced_names(claim.tree), self._rules.require
        if self._rules.program and not set(relevant_names).isdisjoint(self._rules.decides):
            return {"claim": "depends"}
        if not (unknown_names := self._get_unknown_dependencies(relevant_names)):
            return {"claim": "valid" if evaluate_claim(claim, self._evaluation) else "invalid"}
        is_defined, is_true = self._environment.encode_condition(claim)
        outcome_terms = {"true": is_true, "false": negate(is_true)}
        if self._is_proved_impossible(lambda _: is_defined, self._premises):
            for _, example in self._environment.find_examples(TRUE, requirements, relevant_names):
                evaluate_claim(claim, example)
        cases = {}
        for outcome, term in outcome_terms.items():
            for facts, example in self._environment.find_examples(term, requirements, relevant_names):
                with suppress(RuleEvaluationError):
                    if example.evaluate_condition(claim) == (outcome == "true"):
                        cases[outcome] = {name: facts[name] for name in unknown_names}
                        break
        if "true" in cases and self._is_proved_impossible(lambda _: outcome_terms["false"], self._premises):
            return {"claim": "valid"}
        if "false" in cases and self._is_proved_impossible(lambda _: outcome_terms["true"], self._premises):
            return {"claim": "invalid"}
        missing = self._find_relevant_facts(
            relevant_names,
            lambda left, right: negate(
                equal_terms(left.encode_condition(claim)[1], right.encode_condition(claim)[1])
            ),
        )
        return {"claim": "depends", "claim_cases": cases, "claim_missing": missing or unknown_names}


def evaluate_claim(claim: Expression, evaluation: RulebookEvaluation) -> bool:
    """Return whether `claim` is true under `evaluation`.

    Raises:
        RuleEvaluationError: If a definition that `claim` reads fails.
        UsageError: If `claim` itself fails.
    """
    try:
        return evaluation.evaluate_condition(claim)
    except RuleEvaluationError as error:
        raise (error if error.definition else UsageError(f"the claim fails: {error}.")) from None


def _encode_true(_: SymbolicEnvironment) -> Term:
    return TRUE


def _minimize_subset[T](items: Sequence[T], is_sufficient: Callable[[list[T]], bool]) -> list[T]:
    """Return a minimal subset of `items` that `is_sufficient`, by trying to delete each item in order."""
    subset = list(items)
    for item in items:
        if is_sufficient(smaller_subset := [other for other in subset if other is not item]):
            subset = smaller_subset
    return subset
