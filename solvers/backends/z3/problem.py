"""Converts an `SmtQuery` to Z3 expressions, and Z3 values to the JSON values of a proof.

In SMT-LIB a division by zero has an arbitrary value, which a solver may exploit. So each assertion also gets
a definedness guard: a condition under which its value does not depend on such a division.
"""

import itertools
import re
from fractions import Fraction
from typing import Any

import z3

from solvers.backends.report import serialize_fraction
from solvers.backends.z3.parser import NUMBER_PATTERN, Command, Term, format_term, iter_subterms
from solvers.backends.z3.script import DECLARATION_COMMANDS, GOAL_COMMANDS, SmtQuery
from solvers.errors import ProgramRejectedError

DIVISION_OPERATORS = {"/", "div", "mod", "rem", "^", "**"}
BIT_DIVISION_OPERATORS = {"bvudiv", "bvsdiv", "bvurem", "bvsrem", "bvsmod", "fp.div", "fp.rem"}
_DIVISION_KINDS = {z3.Z3_OP_DIV, z3.Z3_OP_IDIV, z3.Z3_OP_MOD, z3.Z3_OP_REM}
_DIVISION_KINDS |= {z3.Z3_OP_BUDIV, z3.Z3_OP_BSDIV, z3.Z3_OP_BUREM, z3.Z3_OP_BSREM, z3.Z3_OP_BSMOD}


class Z3Problem:
    """The Z3 expressions of one query, in a context of their own.

    Attributes:
        query: The query.
        context: The Z3 context.
        atoms: Every symbol and literal in the query.
        declared_constants: The names of the declared constants.
        defined_constants: The names of the constants that have a definition.
        assert_commands: The `assert` commands.
        assertions: The Z3 expression of each of `assert_commands`.
        objectives: (expression, is maximized) pairs, in order of priority.
        terms: The expressions of the constants and of the requested terms, by label.
        applications: The applications of declared functions to constants, such as age(1), by label.
        definedness_guards: The guards of the assertions and the objectives.
    """

    def __init__(self, query: SmtQuery) -> None:
        """Parse `query` with Z3. Raises `ProgramRejectedError` if it is invalid."""
        self.query = query
        self.context = z3.Context()
        self.atoms = {
            subterm
            for command in query.commands
            for subterm in iter_subterms(command.arguments)
            if isinstance(subterm, str)
        }
        self.atoms |= {
            subterm for subterm in iter_subterms(tuple(query.requested_terms)) if isinstance(subterm, str)
        }
        self.declared_constants = [
            format_term(command.arguments[0])
            for command in query.get_commands("declare-const", "declare-fun")
            if command.name == "declare-const" or command.arguments[1:2] == ((),)
        ]
        self.defined_constants = [
            format_term(command.arguments[0])
            for command in query.get_commands("define-const", "define-fun")
            if command.name == "define-const" or command.arguments[1:2] == ((),)
        ]
        self.assert_commands = query.get_commands("assert")
        goals = query.get_commands(*GOAL_COMMANDS)
        # A name that is declared with two sorts is ambiguous, so it is omitted from the model.
        constants = self.declared_constants + self.defined_constants
        overloaded_names = (
            {name for name in constants if constants.count(name) > 1} if len(constants) < 2000 else set()
        )
        reported_terms = list(
            dict.fromkeys(
                [*[name for name in constants if name not in overloaded_names], *query.requested_terms]
            )
        )
        parsed = self._parse_terms([*[goal.arguments[0] for goal in goals], *reported_terms])
        self.assertions, probes = parsed[: len(self.assert_commands)], parsed[len(self.assert_commands) :]
        terms = [probe.arg(0) for probe in probes]
        self.objectives = _build_objectives(goals, terms)
        self.terms = dict(zip(map(self.get_label, reported_terms), terms[len(goals) :], strict=True))
        self.applications: dict[str, Any] = {}
        self._guard_cache: dict[int, Any] = {}
        has_functions = len(query.get_commands("declare-const", "declare-fun")) > len(self.declared_constants)
        self._needs_traversal = has_functions or bool(
            self.atoms & (DIVISION_OPERATORS | BIT_DIVISION_OPERATORS)
        )
        guarded_terms = [*self.assertions, *[term for term, _ in self.objectives]]
        self.definedness_guards = [
            guard for guard in map(self.get_definedness_guard, guarded_terms) if guard is not None
        ]

    def _parse_terms(self, extra_terms: list[Term]) -> list[Any]:
        """Return the assertions, then `(= t t)` for each of `extra_terms`: Z3 parses only assertions."""
        chunks, line = [], 1
        for command in self.query.get_commands("assert", *DECLARATION_COMMANDS):
            # Keep each command on its original line, so that Z3's error messages have the right line number.
            chunks.append("\n" * (command.line - line) + str(command))
            line += chunks[-1].count("\n")
        chunks += [f"(assert (= {term} {term}))" for term in map(format_term, extra_terms)]
        try:
            parsed = list(z3.parse_smt2_string("".join(chunks), ctx=self.context))
        except z3.Z3Exception as error:
            message = error.value.decode(errors="replace") if isinstance(error.value, bytes) else str(error)
            first_error = re.sub(
                r'^\(error "| column \d+|"\)\s*$', "", message.split('\n(error "')[0]
            ).strip()
            if re.search(r"unknown constant [-+*/<>=]+$", first_error):
                first_error += ". SMT-LIB puts the operator first, as in (= x 3)."
            elif unknown_constant := re.search(r"unknown constant ([^\s(]+)$", first_error):
                first_error += f". Declare it first, as in (declare-const {unknown_constant[1]} Int)."
            raise ProgramRejectedError(first_error[:500]) from None
        if len(parsed) != len(self.assert_commands) + len(extra_terms):
            raise ProgramRejectedError("Z3 did not read every assertion of this script.")
        self._reject_implicit_truncation("".join(chunks), parsed)
        return parsed

    def _reject_implicit_truncation(self, text: str, parsed: list[Any]) -> None:
        """Reject a Real where an Int is required. Z3 would round it down, so that 10.0 div 2.5 gives 5."""
        if "to_int" in self.atoms:
            # Rename the script's explicit to_int calls, so that any remaining one was inserted by Z3.
            renamed = re.sub(r"\(to_int ", "(floor! ", text)
            parsed = list(z3.parse_smt2_string(f"(declare-fun floor! (Real) Int){renamed}", ctx=self.context))
        for term, statement in itertools.zip_longest(parsed, self.assert_commands):
            if "(to_int " in term.sexpr():
                location = f"line {statement.line}: " if statement else ""
                raise ProgramRejectedError(
                    f"{location}a Real stands where an Int is due, as in div or mod. "
                    "Declare it Int, or round a quotient yourself, as in (to_int (/ a b))."
                )

    def get_label(self, term: Term) -> str:
        """Return the name of `term` in the proof's model, such as "x" or "age(ann)"."""
        if isinstance(term, str):
            return term.strip("|") or term
        function_names = [
            command.arguments[0] for command in self.query.get_commands("declare-fun", "define-fun")
        ]
        if term and term[0] in function_names and all(isinstance(subterm, str) for subterm in term):
            return f"{self.get_label(term[0])}({', '.join(map(self.get_label, term[1:]))})"
        return format_term(term)

    def get_definedness_guard(self, term: Any) -> Any:
        """Return the condition under which `term` is defined, or None if it always is."""
        if not self._needs_traversal or not z3.is_app(term) or term.num_args() == 0:
            return None
        if term.get_id() not in self._guard_cache:
            # The cache keeps a reference to the term, because Z3 reuses the ids of freed terms.
            self._guard_cache[term.get_id()] = (term, self._build_definedness_guard(term))
        return self._guard_cache[term.get_id()][1]

    def _build_definedness_guard(self, term: Any) -> Any:
        """Build the guard of `term` from its children's, and add any application to `applications`.

        A conditional or a connective needs only the children that decide its value to be defined.
        """
        kind, children = term.decl().kind(), term.children()
        child_guards = [self.get_definedness_guard(child) for child in children]
        conditions = [condition for condition in child_guards if condition is not None]
        if kind == z3.Z3_OP_UNINTERPRETED and all(z3.is_const(child) for child in children):
            arguments = ", ".join(str(serialize_value(child)) for child in children)
            self.applications[f"{term.decl().name()}({arguments})"] = term
        if kind in _DIVISION_KINDS:
            nonzero = [z3.simplify(divisor != 0) for divisor in children[1:]]
            conditions += [condition for condition in nonzero if not z3.is_true(condition)]
        elif kind in (z3.Z3_OP_FPA_DIV, z3.Z3_OP_FPA_REM):
            conditions.append(z3.Not(z3.fpIsZero(children[-1], self.context)))
        elif kind == z3.Z3_OP_POWER:
            # Z3 also gives an arbitrary value to 0^0 and to a root of a negative number.
            base, exponent = children
            is_integer_exponent = (
                z3.IsInt(exponent) if z3.is_real(exponent) else z3.BoolVal(True, self.context)
            )
            is_defined = z3.simplify(
                z3.And(z3.Or(base != 0, exponent > 0), z3.Or(base >= 0, is_integer_exponent))
            )
            conditions += [] if z3.is_true(is_defined) else [is_defined]
        if not conditions:
            return None
        child_guards = [
            z3.BoolVal(True, self.context) if condition is None else condition for condition in child_guards
        ]
        if kind == z3.Z3_OP_ITE:
            return z3.And(child_guards[0], z3.If(children[0], child_guards[1], child_guards[2]))
        if kind == z3.Z3_OP_AND:
            short_circuit_conditions = [z3.Not(child) for child in children]
        elif kind == z3.Z3_OP_IMPLIES:
            short_circuit_conditions = [*[z3.Not(child) for child in children[:-1]], children[-1]]
        elif kind == z3.Z3_OP_OR:
            short_circuit_conditions = children
        else:
            return z3.And(conditions)
        return z3.Or(
            z3.And(conditions),
            *[z3.And(pair) for pair in zip(child_guards, short_circuit_conditions, strict=True)],
        )


def _build_objectives(goals: list[Command], terms: list[Any]) -> list[tuple[Any, bool]]:
    """Return (expression, is maximized) pairs. Soft assertions with one :id form one sum of penalties."""
    objectives: dict[object, tuple[Any, bool]] = {}
    for goal, term in zip(goals, terms, strict=False):
        if goal.name != "assert-soft":
            if not (z3.is_arith(term) or z3.is_bv(term)):
                raise ProgramRejectedError(f"line {goal.line}: {goal.name} takes a number.")
            objectives[goal] = (z3.BV2Int(term) if z3.is_bv(term) else term, goal.name == "maximize")
            continue
        settings = dict(zip(goal.arguments[1::2], goal.arguments[2::2], strict=False))
        weight, group = format_term(settings.pop(":weight", "1")), settings.pop(":id", "")
        if (
            settings
            or len(goal.arguments) % 2 == 0
            or not NUMBER_PATTERN.fullmatch(weight)
            or not z3.is_bool(term)
        ):
            raise ProgramRejectedError(
                f"line {goal.line}: assert-soft takes a condition, then :weight NUMBER or :id NAME."
            )
        penalty = z3.If(term, z3.RealVal(0, term.ctx), z3.RealVal(weight, term.ctx))
        objectives[group] = (objectives[group][0] + penalty if group in objectives else penalty, False)
    return list(objectives.values())


def convert_to_fraction(value: Any) -> Fraction | None:
    """Return the Z3 integer or rational `value` as a `Fraction`, or None for any other expression."""
    if z3.is_int_value(value) or z3.is_rational_value(value):
        return Fraction(value.as_string())
    return None


def serialize_value(value: Any) -> Any:
    """Return the Z3 `value` as a proof value: a boolean, an exact number, or text."""
    if z3.is_true(value) or z3.is_false(value):
        return z3.is_true(value)
    if (number := convert_to_fraction(value)) is not None:
        return serialize_fraction(number)
    if z3.is_bv_value(value):
        return serialize_fraction(Fraction(value.as_long()))
    if z3.is_fp_value(value) and not (value.isNaN() or value.isInf() or value.isZero()):
        return serialize_value(z3.simplify(z3.fpToReal(value, value.ctx)))
    if z3.is_algebraic_value(value):
        return _format_algebraic(value)
    if z3.is_string_value(value):
        return re.sub(r"\\u\{([0-9a-f]+)\}", _decode_escape, value.as_string())
    return (
        value.decl().name() if z3.is_const(value) and not z3.is_fp(value) else " ".join(value.sexpr().split())
    )


def _decode_escape(escape: re.Match[str]) -> str:
    code = int(escape[1], 16)
    return escape[0] if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF else chr(code)


def _format_algebraic(value: Any) -> str:
    """Format a square root as "sqrt(2)", and any other irrational number as 20 decimals followed by "..."."""
    square = convert_to_fraction(z3.simplify(value * value))
    if square is not None:
        return f"{'-' if z3.is_true(z3.simplify(value < 0)) else ''}sqrt({square})"
    return str(value.as_decimal(20).replace("?", "..."))
