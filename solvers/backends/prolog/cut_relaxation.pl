% Relaxes a program's commits (cut, ->, once/1, memberchk/2 and similar), to find the solutions they prune.
%
% A relaxed cut or if-then-else still selects its branch, but every solution of its condition is tried. Inside
% findall/3, a negation and similar goals, commits stay strict, because relaxing them would change a count.
%
% The rewriting applies only in the process that runs the task `alternatives` (driver.pl). Other processes
% only record that the program has a commit, so that the backend knows to start that process.
:- module(cut_relaxation, [enable_relaxation/0, is_relaxation_enabled/0, has_commit/0, relax_goal/2,
                           relax_body/2, make_strict/2, is_strict/0]).

:- dynamic is_relaxation_enabled/0, has_commit/0.

enable_relaxation :- assertz(is_relaxation_enabled), nb_setval(strict, false).

% record_commit: assert has_commit, and succeed only if relaxation is enabled.
record_commit :- (has_commit -> true ; assertz(has_commit)), is_relaxation_enabled.

% relax_goal(+Guarded, -Relaxed): relax one guarded goal, whose subgoals are already relaxed.
relax_goal(Goal, Relaxed) :- relaxed_form(Goal, Relaxed), record_commit, !.
relax_goal(Goal, Goal).

relaxed_form((If -> Then), (cut_relaxation:call_relaxed(program:If) *-> Then)).
relaxed_form(memberchk(Item, List), cut_relaxation:call_relaxed(lists:member(Item, List))).
relaxed_form(_:selectchk(Item, List, Remainder),
             cut_relaxation:call_relaxed(lists:select(Item, List, Remainder))).
relaxed_form(_:once(Goal), cut_relaxation:call_relaxed(Goal)).
relaxed_form(_:limit(_, Goal), cut_relaxation:call_relaxed(Goal)).
relaxed_form(_:ignore(Goal), (cut_relaxation:call_relaxed(Goal) *-> true ; true)).

call_relaxed(Goal) :- (is_strict -> once(Goal) ; Goal).

is_strict :- b_getval(strict, true).

% make_strict(+Goal, -Strict): Strict calls Goal with relaxation suspended until backtracking undoes the call.
make_strict(Goal, (b_setval(strict, true), Goal)) :- is_relaxation_enabled, !.
make_strict(Goal, Goal).

% relax_body(+Guarded, -Relaxed): defer the cuts of a clause body. If a cut was reached, the later clauses are
% pruned only after the body has no more solutions. State records across backtracking that it was reached.
relax_body(Body,
           (Initial = cut(no), duplicate_term(Initial, State), (Relaxed ; State == cut(yes), !, fail))) :-
    replace_cuts(Body, State, Relaxed),
    Body \== Relaxed,
    record_commit,
    !.
relax_body(Body, Body).

replace_cuts(!, State, (cut_relaxation:is_strict -> ! ; nb_setarg(1, State, yes))) :- !.
replace_cuts((A, B), State, (X, Y)) :- !, replace_cuts(A, State, X), replace_cuts(B, State, Y).
replace_cuts((A ; B), State, (X ; Y)) :- !, replace_cuts(A, State, X), replace_cuts(B, State, Y).
replace_cuts((If -> A), State, (If -> X)) :- !, replace_cuts(A, State, X).
replace_cuts((If *-> A), State, (If *-> X)) :- !, replace_cuts(A, State, X).
replace_cuts(Goal, _, Goal).
