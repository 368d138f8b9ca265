% Keeps a program's arithmetic exact. In floating point, ceiling(100 * 1.1) is 111.
%
% Decimal literals become rationals. Where a float can still arise, as from sqrt/1, a comparison or a rounding
% that depends on the rounding error ends the job with the status `unknown`.
:- module(exact_arithmetic, [rationalize_floats/2, add_rounding_check/2]).

:- use_module(report).

% has_float_source: the program mentions a function or a predicate that can produce a float.
:- dynamic has_float_source/0.

% rationalize_floats(+Term, -Exact): replace each float in Term with the decimal fraction that was written.
rationalize_floats(Term, Exact) :-
    (   sub_term(Subterm, Term), callable(Subterm), can_produce_float(Subterm), \+ has_float_source
    ->  assertz(has_float_source)
    ;   true
    ),
    mapsubterms(float_to_fraction, Term, Exact).

float_to_fraction(Float, Fraction) :-
    float(Float),
    float_class(Float, Class),
    memberchk(Class, [normal, zero]),
    format(string(Text), "~14e", [Float]),
    split_string(Text, ".e", "+", [IntegerText, DecimalsText, ExponentText]),
    string_concat(IntegerText, DecimalsText, MantissaText),
    maplist(number_string, [Mantissa, Exponent], [MantissaText, ExponentText]),
    Fraction is Mantissa * 10 ^ (Exponent - 14).

can_produce_float(Term) :-
    functor(Term, Name, _),
    memberchk(Name, [sqrt, exp, log, log2, log10, pi, e, sin, cos, tan, asin, acos, atan, atan2, **, ^, float,
                     {}, atom_number, number_codes, number_chars, number_string]).

% add_rounding_check(+Goal, -Checked): if floats can arise, precede an arithmetic Goal with check_rounding/1.
add_rounding_check(Goal, (exact_arithmetic:check_rounding(Goal), Goal)) :-
    has_float_source,
    functor(Goal, Name, 2),
    memberchk(Name, [is, <, >, =<, >=, =:=, =\=]),
    !.
add_rounding_check(Goal, Goal).

check_rounding(Goal) :-
    forall(depends_on_rounding(Goal),
           report_and_halt(unknown, "A float's rounding error would decide the result. ~w",
                           ["Use whole numbers and fractions, or the sympy backend."])).

depends_on_rounding(Goal) :-
    Goal =.. [Name, Left, Right],
    Name \== is,
    are_nearly_equal(Left, Right).
% A rounding function is discontinuous at each integer plus Offset.
depends_on_rounding(Goal) :-
    sub_term(Subterm, Goal),
    compound(Subterm),
    compound_name_arguments(Subterm, Name, [Argument]),
    memberchk(Name-Offset, [ceiling-0, floor-0, truncate-0, float_integer_part-0, round-1r2, integer-1r2]),
    are_nearly_equal(Argument, round(Argument - Offset) + Offset).

% are_nearly_equal(+Left, +Right): at least one value is a float, and they differ by a relative 1e-12 or less.
are_nearly_equal(Left, Right) :-
    LeftValue is Left,
    RightValue is Right,
    (float(LeftValue) -> true ; float(RightValue)),
    LeftValue =\= RightValue,
    abs(LeftValue - RightValue) < 1.0e-12 * min(abs(LeftValue), abs(RightValue)).
