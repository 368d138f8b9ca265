% Rewrites each goal of an untrusted program so that it can call only the program's own predicates and those
% in allowlist.pl. The same pass inserts the instrumentation of cut_relaxation.pl, exact_arithmetic.pl,
% reordering.pl and soundness.pl.
%
% The program's clauses are asserted in the module `program`, and its libraries are imported into the module
% `libraries`. Both inherit from `system` only, so neither can see the driver's predicates.
%
% library(sandbox) must know every goal before the run, so it rejects call(Goal), assertz(Fact) and
% format(Text, Arguments) in ordinary programs. Here such a goal is checked at run time, when it is reached.
:- module(guard, [guard_goal/2, declare_predicate/1, add_clause/2, load_library/1, has_solution/0]).

:- use_module(allowlist).
:- use_module(cut_relaxation).
:- use_module(exact_arithmetic).
:- use_module(reordering).
:- use_module(report).
:- use_module(soundness).

% program_predicate(Name, Arity):                  the program defines or declares this predicate.
% resolved_predicate(Name, Arity, Module, Modes):  the cache of resolve_predicate/3.
% moded_table(Call, GeneralCall):                  a table with answer subsumption; see call_moded_table/1.
% has_solution:                                    the query has succeeded at least once.
:- dynamic program_predicate/2, resolved_predicate/4, moded_table/2, has_solution/0.
:- set_module(program:base(system)).
:- set_module(libraries:base(system)).

is_program_goal(Goal) :- callable(Goal), functor(Goal, Name, Arity), program_predicate(Name, Arity).

% load_library(+Library): load library(Name) for the program, or halt if the allowlist does not have it.
load_library(Library) :-
    (   ground(Library), Library = library(Name), allowed_library(Name, Module)
    ->  load_library(Library, Module)
    ;   report_and_halt(error, "Loading ~q is not allowed. Only libraries such as clpfd, clpq and lists are.",
                        [Library])
    ).

load_library(_, none) :- !.
load_library(Library, Module) :-
    libraries:use_module(Library),
    program:use_module(Library, [op(_, _, _)]),
    (memberchk(Module, [clpfd, clpq, clpr]) -> assertz(soundness:uses_constraints) ; true).

% declare_predicate(+Head): make the predicate of Head a dynamic predicate of the program, or halt if its
% name is reserved.
declare_predicate(Head) :- is_program_goal(Head), !.
declare_predicate(Head) :-
    must_be(callable, Head),
    functor(Head, Name, Arity),
    functor(GeneralHead, Name, Arity),
    (   is_definable(GeneralHead)
    ->  true
    ;   report_and_halt(error, "~q cannot be defined. Choose another name.", [Name/Arity])
    ),
    (current_predicate(system:Name/Arity) -> program:redefine_system_predicate(GeneralHead) ; true),
    dynamic(program:Name/Arity),
    assertz(program_predicate(Name, Arity)).

% The compiler executes some control constructs itself, even if the program redefines them.
is_definable(Head) :-
    functor(Head, Name, Arity),
    \+ memberchk(Name, [:, :-, -->, =>, '|', '[|]', call, term_expansion, goal_expansion]),
    \+ sub_atom(Name, 0, _, _, $),
    (   current_predicate(system:Name/Arity)
    ->  \+ predicate_property(system:Head, iso),
        atom_chars(Name, [Initial|_]),
        char_type(Initial, lower),
        (allowed_builtin(Name/Arity) ; \+ predicate_property(system:Head, transparent))
    ;   true
    ).

% add_clause(+Assert, +Clause): guard the body of Clause and add it to the program. Assert is asserta or
% assertz.
add_clause(_, Clause) :- var(Clause), !, instantiation_error(Clause).
add_clause(Assert, (Head :- Body)) :-
    !,
    declare_predicate(Head),
    guard_goal(Body, Guarded),
    relax_body(Guarded, Relaxed),
    call(Assert, program:(Head :- Relaxed)).
add_clause(Assert, (Head, Test => Body)) :-
    !,
    declare_predicate(Head),
    maplist(guard_goal, [Test, Body], [GuardedTest, Guarded]),
    call(Assert, program:'?=>'(Head, (GuardedTest, !, Guarded))).
add_clause(Assert, (Head => Body)) :-
    !,
    declare_predicate(Head),
    guard_goal(Body, Guarded),
    call(Assert, program:(Head => Guarded)).
% A fact gets the body `true`, so that a rule of any other form cannot be asserted unguarded as a fact.
add_clause(Assert, Fact) :- add_clause(Assert, (Fact :- true)).

% guard_goal(+Goal, -Guarded): Guarded is the rewritten Goal, to be called in the module `program`.
guard_goal(Goal, guard:call_guarded(Goal)) :- var(Goal), !.
guard_goal(Goal, _) :- \+ callable(Goal), !, type_error(callable, Goal).
guard_goal(Goal, guard:call_moded_table(Goal)) :- \+ \+ moded_table(Goal, _), !.
guard_goal(Goal, Goal) :- is_program_goal(Goal), !.
guard_goal(Goal, Relaxed) :-
    control_construct(Goal, Subgoals, Guarded, GuardedSubgoals),
    !,
    maplist(guard_goal, Subgoals, GuardedSubgoals),
    relax_goal(Guarded, Relaxed).
guard_goal(\+ Goal, \+ Guarded) :-
    !,
    guard_goal(Goal, Inner),
    make_strict(Inner, Strict),
    add_residue_check([], Strict, Guarded).
guard_goal(Goal, guard:call_closure(Closure, ExtraArguments)) :- Goal =.. [call, Closure|ExtraArguments], !.
guard_goal(Goal, guard:Guarded) :- safe_replacement(Goal, Guarded), !.
guard_goal(Goal, Relaxed) :-
    resolve_predicate(Goal, Module, Modes),
    !,
    wrap_library_goal(Goal, Module, Modes, Guarded),
    add_reordering(Guarded, Reordered),
    relax_goal(Reordered, Relaxed).
guard_goal(Goal, guard:call_undeclared(Goal)).

% control_construct(+Goal, -Subgoals, -Template, -Slots): Template rebuilds Goal with Slots for its Subgoals.
control_construct((A, B), [A, B], (X, Y), [X, Y]).
control_construct((A ; B), [A, B], (X ; Y), [X, Y]).
control_construct('|'(A, B), [A, B], (X ; Y), [X, Y]).
control_construct((A -> B), [A, B], (X -> Y), [X, Y]).
control_construct((A *-> B), [A, B], (X *-> Y), [X, Y]).
control_construct(_ ^ A, [A], call(X), [X]).
% A module qualifier is discarded, so it gives no access to that module.
control_construct(_ : A, [A], X, [X]).

% resolve_predicate(+Goal, -Module, -Modes): Goal is on the allowlist. Modes is the arguments of its
% meta_predicate declaration, which mark the arguments that it calls, or [] if it has none.
resolve_predicate(Goal, Module, Modes) :-
    functor(Goal, Name, Arity), resolved_predicate(Name, Arity, Module, Modes), !.
resolve_predicate(Goal, Module, Modes) :-
    functor(Goal, Name, Arity),
    functor(GeneralGoal, Name, Arity),
    (Name == {}, \+ current_predicate(libraries:{}/1) -> load_library(library(clpq)) ; true),
    (   allowed_builtin(Name/Arity)
    ;   allowed_library(_, Owner), module_property(Owner, exports(Exports)), memberchk(Name/Arity, Exports)
    ;   predicate_property(libraries:GeneralGoal, implementation_module(Owner)), allowed_library(_, Owner)
    ),
    predicate_property(libraries:GeneralGoal, defined),
    (predicate_property(libraries:GeneralGoal, meta_predicate(Spec)) -> Spec =.. [_|Modes] ; Modes = []),
    \+ memberchk(:, Modes),
    (current_predicate(system:Name/Arity) -> Module = system ; Module = libraries),
    !,
    assertz(resolved_predicate(Name, Arity, Module, Modes)).

% wrap_library_goal(+Goal, +Module, +Modes, -Guarded): instrument an allowed goal, and guard each argument
% that it calls.
wrap_library_goal(Goal, system, [], Guarded) :- !, add_rounding_check(Goal, Guarded).
wrap_library_goal(Goal, Module, [], (soundness:record_divisors(Goal), Module:Goal)) :- is_constraint(Goal), !.
wrap_library_goal(Goal, Module, [], Module:Goal) :- !.
wrap_library_goal(Goal, Module, Modes, Guarded) :-
    Goal =.. [Name|Arguments],
    (   nth1(Index, Modes, ^), nth1(Index, Arguments, UnboundGoal), var(UnboundGoal)
    ->  Guarded = guard:(must_be(callable, UnboundGoal), call_guarded(Goal))
    ;   maplist(guard_argument(Goal), Modes, Arguments, GuardedArguments),
        Inner =.. [Name|GuardedArguments],
        Guarded = Module:Inner
    ).

% guard_argument(+Outer, +Mode, +Argument, -Guarded): guard one argument of the meta-predicate call Outer.
guard_argument(Outer, ^, Goal, Existential^Guarded) :-
    nonvar(Goal), Goal = Existential^Inner, !, guard_argument(Outer, ^, Inner, Guarded).
guard_argument(Outer, Mode, Goal, program:Guarded) :-
    memberchk(Mode, [0, ^]),
    !,
    guard_goal(Goal, Inner),
    (   is_collector(Outer, Template)
    ->  make_strict(Inner, Strict),
        add_residue_check(Template, Strict, Checked),
        add_collector_reordering(Outer, Checked, Guarded)
    ;   Guarded = Inner
    ).
guard_argument(_, //, Body, guard:call_grammar(Body)) :- !.
guard_argument(_, Mode, Closure, guard:call_guarded(Closure)) :- integer(Mode), !.
guard_argument(_, _, Data, Data).

% call_guarded(+Closure, ...): the equivalent of call/1..7, which guards its goal at run time.
call_guarded(Goal) :- must_be(callable, Goal), Goal \= _:_, !, guard_goal(Goal, Guarded), program:Guarded.
call_guarded(_:Goal) :- call_guarded(Goal).
call_guarded(Closure, A) :- call_closure(Closure, [A]).
call_guarded(Closure, A, B) :- call_closure(Closure, [A, B]).
call_guarded(Closure, A, B, C) :- call_closure(Closure, [A, B, C]).
call_guarded(Closure, A, B, C, D) :- call_closure(Closure, [A, B, C, D]).
call_guarded(Closure, A, B, C, D, E) :- call_closure(Closure, [A, B, C, D, E]).
call_guarded(Closure, A, B, C, D, E, F) :- call_closure(Closure, [A, B, C, D, E, F]).

call_closure(Qualified, ExtraArguments) :-
    must_be(callable, Qualified),
    (   Qualified = _:Closure
    ->  call_closure(Closure, ExtraArguments)
    ;   Qualified =.. Parts, append(Parts, ExtraArguments, AllParts), Goal =.. AllParts, call_guarded(Goal)
    ).

% A table that keeps only the best answer rejects a call whose aggregated argument is bound, as it is in the
% recheck. So the table is called with that argument unbound, and the result is unified afterwards.
call_moded_table(Goal) :- moded_table(Goal, GeneralGoal), program:GeneralGoal, GeneralGoal = Goal.

% The predicate was unknown when its caller was rewritten, but the program may have asserted it since.
call_undeclared(Goal) :- is_program_goal(Goal), !, program:Goal.
call_undeclared(Goal) :-
    functor(Goal, Name, Arity),
    (   predicate_property(libraries:Goal, visible)
    ->  report_and_halt(error, "~q is not allowed: a program may compute, and nothing else.", [Name/Arity])
    ;   report_and_halt(error, "Unknown predicate ~q. Define it, load its library, or declare it dynamic.",
                        [Name/Arity])
    ).

% safe_replacement(+Goal, -Replacement): Goal is safe only with some arguments, so Replacement is called
% instead, in this module.
safe_replacement(assert(Clause), safe_assert(assertz, Clause)).
safe_replacement(asserta(Clause), safe_assert(asserta, Clause)).
safe_replacement(assertz(Clause), safe_assert(assertz, Clause)).
safe_replacement(retract(Clause), safe_retract(Clause)).
safe_replacement(retractall(Head), (declare_predicate(Head), retractall(program:Head))).
safe_replacement(clause(Head, Body), safe_clause(Head, Body)).
safe_replacement(current_predicate(Name/Arity), program_predicate(Name, Arity)).
safe_replacement(catch(Goal, Pattern, Recovery), safe_catch(Goal, Pattern, Recovery)).
safe_replacement(phrase(Body, List), call_grammar(Body, List, [])).
safe_replacement(phrase(Body, List, Remainder), call_grammar(Body, List, Remainder)).
safe_replacement(format(Text), safe_format(current_output, Text, [])).
safe_replacement(format(Text, Arguments), safe_format(current_output, Text, Arguments)).
safe_replacement(format(Sink, Text, Arguments), safe_format(Sink, Text, Arguments)).
safe_replacement(labeling(Options, Variables), safe_labeling(Options, Variables)) :-
    current_predicate(clpfd:labeling/2).
safe_replacement(time(Goal), call_guarded(Goal)).
safe_replacement(assertion(Goal), (\+ \+ call_guarded(Goal) -> true ; throw(assertion_failed(Goal)))).
safe_replacement(halt, throw(halted)).
safe_replacement(halt(_), throw(halted)).
safe_replacement(Goal, true) :-
    functor(Goal, Name, _),
    memberchk(Name, [debug, listing, portray_clause, print_message, print_term, write_term, writef]).
safe_replacement(Goal, access_global(Name, Key, Value)) :-
    Goal =.. [Name, Key, Value],
    memberchk(Name, [b_getval, b_setval, nb_getval, nb_setval]).
safe_replacement(Goal, call_lambda(Parameters, Body, ExtraArguments)) :-
    Goal =.. [>>, Parameters, Body|ExtraArguments].

% A library predicate that is already resolved cannot be redefined: the goals that were rewritten earlier
% would still call the library's version.
safe_assert(Assert, Clause) :-
    (nonvar(Clause), Clause = (Head :- _) -> true ; Head = Clause),
    (   callable(Head), \+ is_program_goal(Head),
        functor(Head, Name, Arity), resolved_predicate(Name, Arity, _, _)
    ->  report_and_halt(error, "~q is a library predicate. Declare it dynamic, or choose another name.",
                        [Name/Arity])
    ;   add_clause(Assert, Clause)
    ).

safe_retract(Clause) :-
    must_be(callable, Clause),
    (Clause = (Head :- _) -> true ; Head = Clause),
    is_program_goal(Head),
    retract(program:Clause).

safe_clause(Head, Body) :- is_program_goal(Head), !, clause(program:Head, Body).
safe_clause(Head, _) :-
    must_be(callable, Head),
    (Head = _:_ ; predicate_property(libraries:Head, visible)),
    !,
    report_and_halt(error, "clause/2 may read only the program's own predicates, not ~q.", [Head]).

% A resource error proves nothing, so the program may not catch one and turn it into a solution. Nor may it
% catch `halted`, which replaces halt/0,1.
safe_catch(Goal, Pattern, Recovery) :-
    catch(call_guarded(Goal), Exception, true),
    (   var(Exception)
    ->  true
    ;   Exception \== halted, \+ subsumes_term(error(resource_error(_), _), Exception), Exception = Pattern
    ->  record_caught_exception(Exception), call_guarded(Recovery)
    ;   throw(Exception)
    ).

call_grammar(Body, List, Remainder) :-
    must_be(nonvar, Body),
    dcg_translate_rule((body --> Body), (body(Start, End) :- Goal)),
    Start-End = List-Remainder,
    call_guarded(Goal).

safe_format(Sink, Text, Arguments) :-
    text_to_string(Text, String),
    string_codes(String, Codes),
    (   append(_, [0'~|Directive], Codes), is_calling_directive(Directive)
    ->  report_and_halt(error, "The format directives ~~@ and ~~W are not allowed.", [])
    ;   Sink == current_output
    ->  format(String, Arguments)
    ;   format(Sink, String, Arguments)
    ).

% is_calling_directive(+Codes): the format directive that follows a tilde can call a goal.
is_calling_directive([Code|_]) :- memberchk(Code, `@W`).
is_calling_directive([0'`, _|Codes]) :- is_calling_directive(Codes).
is_calling_directive([Code|Codes]) :- memberchk(Code, `0123456789*:`), is_calling_directive(Codes).

% The program's keys get a prefix, because the libraries keep their own state in global variables.
access_global(Accessor, Key, Value) :-
    atom_concat('program ', Key, PrefixedKey), call(Accessor, PrefixedKey, Value).

call_lambda(Parameters, Body, ExtraArguments) :-
    Lambda =.. [>>, Parameters, guard:call_guarded(Body)|ExtraArguments],
    libraries:Lambda.

% With min/1 or max/1 in Options, labeling/2 enumerates ever worse solutions on backtracking. Once the query
% has a solution, only those with equal objective values count as alternatives to it.
safe_labeling(Options, Variables) :-
    Best = best(_),
    clpfd:labeling(Options, Variables),
    convlist(evaluate_objective, Options, ObjectiveValues),
    (   \+ has_solution
    ->  nb_setarg(1, Best, ObjectiveValues)
    ;   Best \= best(ObjectiveValues)
    ->  !, fail
    ;   true
    ).

evaluate_objective(Option, Value) :-
    memberchk(Option, [min(Expression), max(Expression)]), clpfd:'#='(Value, Expression).
