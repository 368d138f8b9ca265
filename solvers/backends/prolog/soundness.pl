% Detects two cases in which the success or failure of a goal is unsound: residual constraints, which may have
% no solution, and a division by zero that a constraint library or catch/3 turns into an ordinary result.
:- module(soundness, [solve_goal/1, check_hidden_residue/0, is_collector/2, add_residue_check/3,
                      is_constraint/1, record_caught_exception/1, has_division_by_zero/0]).

:- use_module(report).

% uses_constraints:    the program has loaded clpfd, clpq or clpr.
% has_hidden_residue:  a goal inside a negation or a collector succeeded with residual constraints.
% has_zero_divisor:    a constraint was posted with a zero divisor, or the program caught an evaluation error.
:- dynamic uses_constraints/0, has_hidden_residue/0, has_zero_divisor/0.

% solve_goal(+Goal): call Goal in the module `program`. Halt with `unknown` if it leaves residual constraints.
solve_goal(Goal) :-
    b_setval(divisors, []),
    call_residue_vars(program:Goal, ResidualVariables),
    check_hidden_residue,
    (   has_residual_constraints(ResidualVariables)
    ->  report_and_halt(unknown, "Constraints are left unsolved. Label every variable, or give each a value.",
                        [])
    ;   true
    ).

check_hidden_residue :-
    (   has_hidden_residue
    ->  report_and_halt(unknown,
                        "A goal in a negation, findall or forall leaves constraints unsolved. Label it.", [])
    ;   true
    ).

has_residual_constraints(Variables) :- copy_term(Variables, _, [_|_]).

% is_collector(+Goal, -Template): Goal backtracks over its inner goal, which discards the residual constraints
% of every variable that is not in Template.
is_collector(Goal, []) :- functor(Goal, Name, _), memberchk(Name, [not, forall]).
is_collector(Goal, Template) :-
    Goal =.. [Name, Template|_],
    memberchk(Name, [findall, bagof, setof, aggregate, aggregate_all]).

% add_residue_check(+Template, +Goal, -Checked): Checked calls Goal, and records the residual constraints that
% the enclosing collector or negation would discard.
add_residue_check(Template, Goal, Checked) :-
    (   uses_constraints
    ->  Checked = soundness:call_with_residue_check(Template, program:Goal)
    ;   Checked = Goal
    ).

call_with_residue_check(Template, Goal) :-
    call_residue_vars(Goal, ResidualVariables),
    (   \+ has_hidden_residue, term_attvars(Template, []), has_residual_constraints(ResidualVariables)
    ->  assertz(has_hidden_residue)
    ;   true
    ).

is_constraint(Goal) :- functor(Goal, Name, _), (Name == {} -> true ; sub_atom(Name, 0, _, _, #)).

% record_divisors(+Constraint): a constraint that divides by zero fails without an error, so its negation
% succeeds. Divisors that are still unbound are kept in the global variable `divisors` and tested later.
record_divisors(Constraint) :-
    collect_divisors(Constraint, [], NewDivisors),
    (member(Divisor, NewDivisors), is_zero(Divisor), \+ has_zero_divisor -> assertz(has_zero_divisor) ; true),
    (   NewDivisors \== [], nb_current(divisors, OldDivisors)
    ->  append(NewDivisors, OldDivisors, Divisors), b_setval(divisors, Divisors)
    ;   true
    ).

collect_divisors(Term, Divisors, Divisors) :- \+ compound(Term), !.
collect_divisors(Term, Divisors0, Divisors) :-
    compound_name_arguments(Term, Name, Arguments),
    (   Arguments = [_, Divisor], memberchk(Name, [/, //, div, mod, rem, rdiv])
    ->  Divisors1 = [Divisor|Divisors0]
    ;   Divisors1 = Divisors0
    ),
    foldl(collect_divisors, Arguments, Divisors1, Divisors).

record_caught_exception(Exception) :-
    (   member(Reason, [zero_divisor, undefined]),
        subsumes_term(error(evaluation_error(Reason), _), Exception)
    ->  assertz(has_zero_divisor)
    ;   true
    ).

% has_division_by_zero: the current solution relies on a division by zero, or on another undefined value.
has_division_by_zero :- has_zero_divisor.
has_division_by_zero :- b_getval(divisors, Divisors), member(Divisor, Divisors), is_zero(Divisor).

is_zero(Divisor) :- ground(Divisor), catch(Divisor =:= 0, error(_, _), fail).
