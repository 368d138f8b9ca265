"""Deterministic property tests of the MiniZinc parser, the FlatZinc translation and float serialization."""

import contextlib
import math
import operator
from fractions import Fraction

import pytest
import z3
from hypothesis import given, settings
from hypothesis import strategies as st

from solvers.backends.floats import serialize_float
from solvers.backends.minizinc.bounds_check import build_bounds_query
from solvers.backends.minizinc.flatzinc import apply_search_limits
from solvers.backends.minizinc.parser import parse_model
from solvers.errors import ProgramRejectedError

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def concatenate_fragments(fragments):
    """Return a strategy for strings that consist of up to eight of `fragments`."""
    return st.lists(st.sampled_from(fragments), max_size=8).map("".join)


MISLEADING_FRAGMENTS = [
    ";",
    "var 1..2: decoy;",
    "include ",
    "solve maximize x;",
    "(",
    "]",
    "'",
    "%",
    "/*",
    " ",
]
string_literals = concatenate_fragments(
    [*MISLEADING_FRAGMENTS, '\\"', "\\\\", "\\(1 + (2))", '\\(show("a;)"))']
).map(lambda text: f'"{text}"')
non_variable_items = st.one_of(
    concatenate_fragments([*MISLEADING_FRAGMENTS, '"']).map(lambda text: f"% {text}\n"),
    concatenate_fragments([*MISLEADING_FRAGMENTS, '"', "\n"]).map(lambda text: f"/* {text} */"),
    string_literals.map(lambda text: f"output [{text}];"),
    st.sampled_from(
        [
            "int: n = 3;",
            "constraint let { var 1..2: k; } in k > 1;",
            "function var int: f(var int: a) = a;",
            "var int: g(int: a) = a;",
        ]
    ),
)
variable_types = st.sampled_from(
    ["var 1..3", "var bool", "array[1..2, {1, 2}] of var set of 1..2", "var opt -1..(n)"]
)


@deterministic
@given(st.lists(st.tuples(non_variable_items, variable_types, st.booleans()), min_size=1, max_size=5))
def test_parser_finds_exactly_the_top_level_variables(parts):
    source = "".join(
        f"{other_item} {variable_type}: v{index} {'= w' if is_defined else ''};"
        for index, (other_item, variable_type, is_defined) in enumerate(parts)
    )
    program = parse_model(source)
    assert [(variable.key, variable.is_defined) for variable in program.variables] == [
        (f"v{index}", declaration[2]) for index, declaration in enumerate(parts)
    ]
    assert program.objective is None
    assert program.render_source().replace(" ::add_to_output ", "").startswith(source)


@deterministic
@given(
    non_variable_items,
    non_variable_items,
    st.sampled_from(["/data/x.mzn", "../x.mzn", "a/b.mzn", "x.dzn", "\\x2fx.mzn"]),
)
def test_include_outside_standard_library_is_rejected(before, after, path):
    with pytest.raises(ProgramRejectedError, match="standard library"):
        parse_model(f'{before}include /* a */ "{path}";{after}')


@deterministic
@given(
    concatenate_fragments(
        [
            *MISLEADING_FRAGMENTS,
            '"',
            "\\(",
            ")",
            "*/",
            "\n",
            "var",
            ":",
            "=",
            "array[",
            "solve ",
            "satisfy",
            "x",
        ]
    )
)
def test_any_text_is_parsed_or_rejected(text):
    with contextlib.suppress(ProgramRejectedError):
        assert parse_model(text).text.startswith(text)


OPERATIONS = {
    "int_plus(a,b,c)": operator.add,
    "int_times(a,b,c)": operator.mul,
    "int_div(a,b,c)": lambda a, b: math.trunc(Fraction(a, b)),
    "int_mod(a,b,c)": lambda a, b: a - b * math.trunc(Fraction(a, b)),
    "int_max(a,b,c)": max,
    "int_min(a,b,c)": min,
    "int_abs(a,c)": lambda a, b: abs(a),
    "int_lin_eq([2,-3,-1],[a,b,c],4)": lambda a, b: 2 * a - 3 * b - 4,
    "array_var_int_element(2,[a,b],c)": lambda a, b: b,
    "int_lt_reif(a,b,r);\nconstraint bool2int(r,c)": operator.lt,
}


@deterministic
@given(st.sampled_from(list(OPERATIONS)), st.integers(-9, 9), st.integers(-9, 9).filter(bool), st.booleans())
def test_bounds_query_preserves_flatzinc_semantics(constraint, a, b, right):
    c = OPERATIONS[constraint](a, b) + (not right)
    flatzinc = (
        f"var {a}..{a}: a;\nvar {{{b}}}: b;\nvar {c}..{c}: c;\nvar bool: r;\nvar int: free;\n"
        f"constraint {constraint};\nconstraint untranslated(a);\nsolve  satisfy;\n"
    )
    solver = z3.Solver()
    solver.from_string(build_bounds_query(apply_search_limits(flatzinc), None))
    assert solver.check() == (z3.sat if right else z3.unsat)


@deterministic
@given(st.integers(-(10**4), 10**4), st.integers(1, 1000))
def test_float_serializes_to_original_small_fraction(top, bottom):
    assert Fraction(serialize_float(top / bottom)) == Fraction(top, bottom)


@deterministic
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_float_serialization_error_is_within_tolerance(number):
    assert abs(Fraction(serialize_float(number)) - Fraction(number)) <= abs(Fraction(number)) * Fraction(
        2, 10**14
    )
