% Entry point of the confined SWI-Prolog process that PrologBackend (__init__.py) starts.
%
% It reads one term, job(Source, QueryText, Task), from standard input, loads Source through the allowlist
% (guard.pl), runs Task and writes JSON reports (report.pl). Task is one of:
%
%   search(AskedNames)   Report the first solution, and then whether backtracking gives other values.
%   alternatives(Text)   Report whether values other than the bindings in Text appear once cuts are relaxed
%                        (cut_relaxation.pl) or collected lists are permuted (reordering.pl).
%   recheck(Text)        Report whether the query succeeds with the bindings in Text applied beforehand.
%
% A list of bindings has the form [Name=Value, ...], as read_term/3 gives it for variable_names.
:- use_module(cut_relaxation).
:- use_module(guard).
:- use_module(loader).
:- use_module(reordering).
:- use_module(report).
:- use_module(soundness).

:- initialization(main, main).

main :-
    redirect_output,
    read(job(Source, QueryText, Task)),
    set_prolog_flag(prefer_rationals, true),
    (Task = alternatives(_) -> enable_relaxation ; true),
    load_program(Source, QueryText, Query, Bindings),
    (is_trivial_query(Query) -> report_and_halt(vacuous, "The query asks nothing.", []) ; true),
    catch((guard_goal(Query, Guarded), relax_body(Guarded, Relaxed),
           run_task(Task, Query, Relaxed, Bindings)),
          Exception, report_exception(Exception, "In the query")).

is_trivial_query(Query) :-
    nonvar(Query),
    (Query = (Left, Right) -> is_trivial_query(Left), is_trivial_query(Right) ; memberchk(Query, [true, !])).

% run_task(+Task, +Query, +Guarded, +Bindings): Guarded is Query after rewriting, and shares its variables.
run_task(search(AskedNames), Query, Guarded, Bindings) :-
    % State holds the watched bindings of the first solution, across backtracking.
    State = first(_),
    (   solve_goal(Guarded),
        (   \+ has_solution
        ->  report_solution(Query, Bindings, AskedNames, Watched),
            nb_setarg(1, State, Watched),
            assertz(guard:has_solution),
            Watched == []
        ;   State = first(Watched),
            convlist(has_changed(Bindings), Watched, ChangedNames),
            ChangedNames \== [],
            write_report([status=open, names=ChangedNames]),
            halt
        )
    ->  true
    ;   check_hidden_residue
    ),
    (has_solution -> true ; report_and_halt(unsat, "The query cannot be proved from the program.", [])),
    State = first(FirstWatched),
    % A non-empty watched_bindings tells the backend to run the task alternatives(Text).
    (   (has_commit ; is_order_sensitive), FirstWatched \== []
    ->  format(string(Text), "~k", [FirstWatched])
    ;   Text = ""
    ),
    write_report([status=unique, watched_bindings=Text]).
run_task(alternatives(Text), _, Guarded, Bindings) :-
    term_string(Watched, Text),
    (   has_commit,
        call_isolated((solve_goal(Guarded), assertz(guard:has_solution),
                       convlist(has_changed(Bindings), Watched, ChangedNames), ChangedNames \== []))
    ->  write_report([status=hidden, names=ChangedNames])
    ;   is_order_sensitive,
        alternative_order(Order),
        set_order(Order),
        % A valid program may rely on the order of a list that it built, and raise an error in another order.
        catch(call_isolated(solve_goal(Guarded)), error(_, _), fail),
        maplist(sort_nested_lists, [Bindings, Watched], [SortedBindings, SortedWatched]),
        convlist(has_changed(SortedBindings), SortedWatched, ChangedNames),
        ChangedNames \== []
    ->  maplist(get_binding(Bindings), ChangedNames, Alternatives),
        maplist(binding_to_field, Alternatives, Fields),
        write_report([status=positional, alternatives=object(Fields)])
    ;   write_report([status=unique])
    ).
run_task(recheck(Text), _, Guarded, Bindings) :-
    term_string(Solution, Text),
    subset(Solution, Bindings),
    set_random(seed(1)), FirstRandom is random_float, set_random(seed(1)),
    (   solve_goal(Guarded)
    ->  % A second run could confirm a random solution by chance. If the program has not used the random
        % generator, its next number is still FirstRandom.
        (   FirstRandom =:= random_float
        ->  true
        ;   report_and_halt(unknown, "The program draws random numbers.", [])
        ),
        (has_division_by_zero -> HasDivision = true ; HasDivision = false),
        write_report([status=sat, has_division_by_zero=value(HasDivision)])
    ;   write_report([status=unsat])
    ).

% call_isolated(+Goal): call Goal so that neither its facts nor its tables affect the next isolated call.
call_isolated(Goal) :- abolish_all_tables, snapshot(Goal).

% report_solution(+Query, +Bindings, +AskedNames, -Watched): report the current solution, or halt if it is
% unusable. Watched is the bindings whose uniqueness is to be checked.
report_solution(Query, Bindings, AskedNames, Watched) :-
    exclude(is_private_binding, Bindings, Visible),
    partition(ground, Visible, Bound, Unbound),
    (   member(Name=Value, Unbound), requires_value(Name=Value, Query, AskedNames, Bound)
    ->  report_and_halt(unknown, "The query succeeds, but leaves ~w without a value.", [Name])
    ;   cyclic_term(Bound)
    ->  report_and_halt(error, "The answer is an endless term.", [])
    ;   sub_term(Float, Bound), float(Float), float_class(Float, Class), memberchk(Class, [infinite, nan])
    ->  report_and_halt(error, "The answer is not a finite number.", [])
    ;   true
    ),
    maplist(binding_to_field, Bound, Fields),
    format(string(Text), "~k", [Bound]),
    write_report([status=sat, model=object(Fields), bindings=Text]),
    (AskedNames \== [], maplist(get_binding(Bound), AskedNames, Watched) -> true ; Watched = Bound).

is_private_binding(Name=_) :- sub_atom(Name, 0, _, _, '_').
binding_to_field(Name=Value, Name=value(Value)).
get_binding(Bindings, Name, Name=Value) :- memberchk(Name=Value, Bindings).

% requires_value(+Binding, +Query, +AskedNames, +Bound): the solution is incomplete unless Binding is ground.
% A puzzle's data structure may keep unbound arguments beside the answer, and a variable that is local to
% findall/3 is never bound.
requires_value(Name=_, _, AskedNames, _) :- memberchk(Name, AskedNames), !.
requires_value(_, _, AskedNames, Bound) :-
    AskedNames \== [], maplist(get_binding(Bound), AskedNames, _), !, fail.
requires_value(_=Value, _, _, Bound) :- nonvar(Value), !, Bound == [].
requires_value(_=Variable, Query, _, _) :- occurs_free(Variable, Query).

% occurs_free(+Variable, +Term): Variable occurs in Term outside the local scope of every goal.
occurs_free(Variable, Term) :- var(Term), !, Variable == Term.
occurs_free(Variable, Term) :-
    compound(Term),
    (   has_local_scope(Term, Result)
    ->  occurs_free(Variable, Result)
    ;   arg(_, Term, Argument), occurs_free(Variable, Argument)
    ).

% has_local_scope(+Goal, -Result): the variables of Goal are local to it, except those in Result.
has_local_scope(Goal, []) :- memberchk(Goal, [\+ _, not(_), forall(_, _), foreach(_, _), _ >> _]).
has_local_scope(Goal, Result) :-
    Goal =.. [Name|Arguments],
    memberchk(Name, [findall, bagof, setof, aggregate, aggregate_all]),
    last(Arguments, Result).

% has_changed(+Bindings, +FirstBinding, -Name): Name has another value in Bindings than in FirstBinding.
has_changed(Bindings, Name=First, Name) :-
    memberchk(Name=Current, Bindings),
    (number(First), number(Current) -> First =\= Current ; First \== Current).
