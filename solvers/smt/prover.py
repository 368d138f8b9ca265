"""Checks the satisfiability of terms with Z3. It is the only module of this package that imports Z3."""

import ctypes
import time
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

import z3

from solvers.smt.string_codes import CODED_SORT, DECLARATIONS, LITERAL_PATTERN, StringCodes
from solvers.smt.terms import FALSE, TRUE, Assignment, Formula, Term, all_of

_QUERY_TIMEOUT_SECONDS = 3.0
_REDUCED_TIMEOUT_SECONDS = 0.1
_UNDECIDED_BUDGET_SECONDS = 9.0
_SOFT_CONSTRAINT_BUDGET_SECONDS = 1.0
_MAX_TIMEOUT_FACTOR = 10
_MAX_UNCODED_LITERALS = 48
_TIMEOUT_REASONS = ("timeout", "canceled")


class Prover:
    """An incremental Z3 solver for the terms of one `Formula`, which may keep growing between queries.

    Call `close` after the last query.

    Args:
        formula: The formula.
        string_codes: If given, the prover solves with these codes in place of strings.
    """

    def __init__(self, formula: Formula, string_codes: StringCodes | None = None) -> None:
        self._formula, self.string_codes = formula, string_codes
        # Z3's global context is not thread-safe, and the web console runs checks on several threads.
        self._context = z3.Context()
        self._parser = z3.ParserContext(self._context)
        if string_codes:
            self._parser.from_string("\n".join(map(string_codes.rewrite_text, DECLARATIONS)))
        self._solver = z3.SimpleSolver(ctx=self._context)
        self._set_timeout(_QUERY_TIMEOUT_SECONDS)
        self._loaded_command_count = self._asserted_axiom_count = self._seen_axiom_count = 0
        self._parsed_terms: dict[Term, Any] = {}
        self._satisfiability_cache: dict[Term, bool | None] = {TRUE: True, FALSE: False}
        self._recent_assignments: deque[Assignment] = deque(maxlen=2)
        self._undecided_seconds = 0.0

    def is_satisfiable(self, term: Term) -> bool | None:
        """Return whether `term` can be true, or None if Z3 could not decide. The result is cached."""
        if term not in self._satisfiability_cache:
            self._satisfiability_cache[term] = self._find_assignment(term)[0]
        return self._satisfiability_cache[term]

    def find_assignments(self, term: Term) -> Iterator[Assignment]:
        """Yield up to three assignments that satisfy `term`, or none if Z3 finds none.

        The first satisfies as many soft constraints as possible, the second also prefers numbers with at most
        six decimals, and the third is Z3's original model.
        """
        if not (initial_assignment := self._find_assignment(term)[1]):
            return
        hard_constraints, assignment = [term], initial_assignment
        if realism_constraints := list(dict.fromkeys(self._formula.realism_constraints)):
            for batch in [realism_constraints, *([constraint] for constraint in realism_constraints)]:
                if all(assignment[constraint] for constraint in batch):
                    hard_constraints += batch
                elif improved := self._solve_terms([*hard_constraints, *batch])[1]:
                    assignment = improved
                    hard_constraints += batch
        assignment = self._apply_soft_constraints(
            assignment, hard_constraints, list(dict.fromkeys(self._formula.soft_constraints))
        )
        yield assignment
        # Z3 often picks values such as 1/3, which a JSON number cannot represent.
        yield self._apply_soft_constraints(
            assignment,
            hard_constraints,
            [f"(is_int (* 1000000.0 {variable}))" for variable in self._formula.real_variables],
        )
        yield initial_assignment

    def parse_term(self, term: Term) -> Any:
        """Return `term` as a Z3 expression, after loading the formula's new declarations."""
        if term not in self._parsed_terms:
            commands = self._formula.commands
            lines = [*commands[self._loaded_command_count :], f"(assert (= {term} {term}))"]
            text = "\n".join(map(self.string_codes.rewrite_text, lines) if self.string_codes else lines)
            self._loaded_command_count = len(commands)
            self._parsed_terms[term] = self._parser.from_string(text)[0].arg(0)
        return self._parsed_terms[term]

    def close(self) -> None:
        """Free the Z3 context now, so that the next prover can reuse its memory."""
        self._recent_assignments.clear()
        self._parsed_terms.clear()
        if coded_prover := vars(self).pop("_coded_prover", None):
            coded_prover.close()
        del self._solver, self._parser, self._context

    def _find_assignment(self, term: Term) -> tuple[bool | None, Assignment | None]:
        if len(self._formula.axioms) > self._seen_axiom_count:
            self._seen_axiom_count = len(self._formula.axioms)
            self._recent_assignments.clear()
        # One assignment usually satisfies many queries, and evaluating it is faster than solving.
        for assignment in self._recent_assignments:
            if assignment[term]:
                return True, assignment
        result, new_assignment = self._solve_terms([term])
        # An assignment with codes does not distinguish the literals that a later query introduces.
        if new_assignment and not self._coded_prover:
            self._recent_assignments.appendleft(new_assignment)
        return result, new_assignment

    def _apply_soft_constraints(
        self, assignment: Assignment, hard_constraints: list[Term], soft_constraints: list[Term]
    ) -> Assignment:
        """Greedily move soft constraints into `hard_constraints`, and return the last assignment."""
        deadline = time.thread_time() + _SOFT_CONSTRAINT_BUDGET_SECONDS
        for _ in range(40):
            # Each query about a large table is slow, and the example is valid without further improvement.
            if self._coded_prover and time.thread_time() > deadline:
                break
            if not (
                violated := [constraint for constraint in soft_constraints if not assignment[constraint]]
            ):
                break
            for batch in (violated, violated[:1]):
                if improved := self._solve_terms([*hard_constraints, *batch])[1]:
                    assignment = improved
                    hard_constraints += batch
                    break
            else:
                soft_constraints.remove(violated[0])
        return assignment

    @cached_property
    def _coded_prover(self) -> Prover | None:
        """A prover without strings, if the formula has many string literals at the first query."""
        literals = set(LITERAL_PATTERN.findall("".join(self._formula.commands)))
        return Prover(self._formula, StringCodes()) if len(literals) > _MAX_UNCODED_LITERALS else None

    def _solve_terms(self, terms: list[Term]) -> tuple[bool | None, Assignment | None]:
        if not (coded_prover := self._coded_prover):
            return self._run_solver(terms)
        assert coded_prover.string_codes
        coded_result = coded_prover._run_solver(terms)
        if coded_result[0] and any(
            map(coded_prover.string_codes.has_operations, [*terms, *self._formula.axioms])
        ):
            return self._run_solver(terms)
        return coded_result

    def _run_solver(self, terms: list[Term]) -> tuple[bool | None, Assignment | None]:
        solver, start_time = self._solver, time.thread_time()
        if new_axioms := self._formula.axioms[self._asserted_axiom_count :]:
            solver.add(self.parse_term(all_of(*new_axioms)))
            self._asserted_axiom_count += len(new_axioms)
        expressions = [self.parse_term(term) for term in terms]
        if self.string_codes and (code_axioms := self.string_codes.take_axioms()):
            solver.add(self.parse_term(all_of(*code_axioms)))
        solver.push()
        try:
            solver.add(*expressions)
            result = self._check_with_retry()
            if result == z3.sat:
                return True, _Z3Assignment(self, solver.model())
            if result == z3.unsat:
                return False, None
        finally:
            solver.pop()
        self._undecided_seconds += time.thread_time() - start_time
        if self._undecided_seconds > _UNDECIDED_BUDGET_SECONDS:
            self._set_timeout(_REDUCED_TIMEOUT_SECONDS)
        return None, None

    def _check_with_retry(self) -> Any:
        """Run Z3.

        Its timeout is in wall-clock time, so retry with a longer one if this thread was starved of CPU.
        """
        timeout_seconds, start_time = self._timeout_seconds, time.thread_time()
        result, cpu_seconds = self._solver.check(), time.thread_time() - start_time
        if (
            result == z3.unknown
            and cpu_seconds < timeout_seconds / 2
            and self._solver.reason_unknown() in _TIMEOUT_REASONS
        ):
            self._set_timeout(
                timeout_seconds * min(timeout_seconds / max(cpu_seconds, 1e-3), _MAX_TIMEOUT_FACTOR)
            )
            result = self._solver.check()
            self._set_timeout(timeout_seconds)
        return result

    def _set_timeout(self, seconds: float) -> None:
        self._timeout_seconds = seconds
        self._solver.set(timeout=int(seconds * 1000))


class _Z3Assignment:
    def __init__(self, prover: Prover, model: Any) -> None:
        self._prover, self._model = prover, model

    def __getitem__(self, term: Term) -> Any:
        if term in (TRUE, FALSE):
            return term == TRUE
        value = self._model.eval(self._prover.parse_term(term), model_completion=True)
        if z3.is_string_value(value):
            length = z3.Z3_get_string_length(value.ctx_ref(), value.as_ast())
            code_points = (ctypes.c_uint * length)()
            z3.Z3_get_string_contents(value.ctx_ref(), value.as_ast(), length, code_points)
            return "".join(map(chr, code_points))
        if (string_codes := self._prover.string_codes) and value.sort().name() == CODED_SORT:
            literal = string_codes.decode_literal(code := self[f"(to_code {term})"])
            is_literal = literal is not None and self[f"(= {term} (from_code {code}))"]
            # Any other string becomes a placeholder in the form that Z3 uses.
            return literal if is_literal else f"!{str(value).rpartition('!')[2]}!"
        if z3.is_algebraic_value(value):
            value = value.approx(20)
        if z3.is_int_value(value):
            return value.as_long()
        if z3.is_rational_value(value):
            ratio: Fraction = value.as_fraction()
            return int(ratio) if ratio.denominator == 1 else float(ratio)
        return z3.is_true(value)
