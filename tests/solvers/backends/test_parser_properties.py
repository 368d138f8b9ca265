"""Seeded property tests of the SMT-LIB parser and evaluator, the SymPy interpreter and the answer matcher."""

import ast
import contextlib
import operator
from fractions import Fraction

import z3
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

from solvers.answer_text.answer_match import find_answer_mismatch
from solvers.backends.sympy.interpreter import Interpreter
from solvers.backends.sympy.parser import parse_program
from solvers.backends.z3.evaluator import TermEvaluator
from solvers.backends.z3.parser import format_term, parse_commands
from solvers.backends.z3.script import SmtQuery, build_query
from solvers.errors import ProgramRejectedError
from solvers.proof import ConstraintSet, ProofTrace


def given_seeded(*strategies):
    return lambda test: seed(3)(
        settings(max_examples=120, deadline=None, database=None)(given(*strategies)(test))
    )


def token_sequences(tokens):
    """Return a strategy for random sequences of the space-separated `tokens`."""
    return st.lists(st.sampled_from([*tokens.split(), " ", "\n"]), max_size=14).map(" ".join)


ATOMS = st.sampled_from(["x", "-3", "2.5", "#xFF", ":named", "|a (b|", '"say ""hi"" ;)"', "<="])
TERMS = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=4).map(tuple), max_leaves=12)


@given_seeded(st.lists(TERMS, max_size=4), st.sampled_from(["\n", " ", "; a ) comment |\n"]))
def test_smtlib_terms_round_trip(terms, gap):
    commands = parse_commands(gap.join(format_term(("assert", term)) for term in terms))
    assert [command.arguments for command in commands] == [(term,) for term in terms]


COMMANDS = st.tuples(
    st.sampled_from(
        ["assert", "declare-const", "declare-datatypes", "define-fun", "push", "pop", "get-value"]
    )
    | st.sampled_from(["set-option", "check-sat-assuming", "include", "maximize", "define-sort", "eval"]),
    st.lists(TERMS, max_size=3),
).map(lambda pair: format_term((pair[0], *pair[1])))


@given_seeded(
    st.lists(COMMANDS | token_sequences('( ) ( ) " | ; \\ # assert 3x é'), max_size=4).map(" ".join)
)
def test_any_smtlib_text_is_rejected_or_keeps_only_allowed_commands(source):
    with contextlib.suppress(ProgramRejectedError):
        for command in build_query(source).commands:
            assert command.name.startswith(("assert", "declare-", "define-", "maximize"))


def _extend_arithmetic(inner):
    return st.tuples(st.sampled_from(["+", "-", "*", "div", "mod"]), inner, inner) | st.tuples(
        st.just("ite"),
        st.tuples(st.sampled_from(["<", "=", ">=", "distinct"]), inner, inner, inner),
        inner,
        inner,
    )


@given_seeded(st.recursive(st.integers(-9, 9).map(str), _extend_arithmetic, max_leaves=10))
def test_evaluator_agrees_with_z3(term):
    try:
        value = TermEvaluator(SmtQuery(), {}).evaluate_term(term, {})
    except ZeroDivisionError:
        assume(False)
    assert z3.is_true(z3.simplify(z3.parse_smt2_string(f"(assert (= {format_term(term)} {value}))")[0]))


_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_OPERATORS |= {"//": operator.floordiv, "%": operator.mod}


def _combine_operands(parts):
    (left, left_value), symbol, (right, right_value) = parts
    is_undefined = (
        left_value is None or right_value is None or (right_value == 0 and symbol in ("/", "//", "%"))
    )
    return f"({left} {symbol} {right})", None if is_undefined else Fraction(
        _OPERATORS[symbol](left_value, right_value)
    )


ARITHMETIC_CASES = st.recursive(
    st.decimals(-50, 50, places=1).map(lambda number: (f"({number})", Fraction(number))),
    lambda inner: st.tuples(inner, st.sampled_from(list(_OPERATORS)), inner).map(_combine_operands),
    max_leaves=8,
)


@given_seeded(ARITHMETIC_CASES)
def test_sympy_arithmetic_is_exact_and_rejects_division_by_zero(case):
    interpreter, actual = Interpreter(), None
    with contextlib.suppress(ProgramRejectedError):
        interpreter.execute_module(parse_program(case[0]))
        actual = Fraction(str(interpreter.outputs[0][1]))
    assert actual == case[1]


@given_seeded(
    token_sequences("x 1 2.5 ( ) [ ] , . + ^ = : lambda import os __class__ 'a' sqrt( for in if { } not")
)
def test_any_sympy_text_is_rejected_or_has_no_private_names_or_functions(source):
    with contextlib.suppress(ProgramRejectedError):
        tree = parse_program(source)
        assert "__" not in ast.dump(tree) and "Lambda" not in ast.dump(tree)
        Interpreter().execute_module(tree)


def _find_mismatch(answer, **model):
    model = {name: str(value) for name, value in model.items()}
    return find_answer_mismatch(
        answer, ProofTrace(status="sat", model=model), ConstraintSet(language="smtlib", source="")
    )


NUMBERS = st.integers(-(10**25), 10**25).map(Fraction) | st.fractions(-99, 99, max_denominator=20)
ANSWER_TEMPLATES = st.sampled_from(
    ["y = {y}, x = {x}", "**x** is {x} and **y** is {y}.", "- x: {x}\n- y: {y}", "(x, y) = ({x}, {y})"]
)


@given_seeded(NUMBERS, NUMBERS, NUMBERS, ANSWER_TEMPLATES)
def test_wording_passes_exactly_when_each_name_has_its_own_value(x, y, other, form):
    for stated_values in ((x, y), (y, x), (other, y), (x, -y), (x + 1, y)):
        assert (_find_mismatch(form.format(x=stated_values[0], y=stated_values[1]), x=x, y=y) is None) == (
            stated_values == (x, y)
        )


@given_seeded(
    token_sequences(
        "x y = is 3 5 , . ( ) [ ] { } ^ / ± % and or not a half hundred point \\frac ** ≈ true than of"
    )
    | st.text()
)
def test_wording_without_the_value_never_passes_and_never_raises(answer):
    assert _find_mismatch(answer, x=Fraction(104729, 7919)) is not None
