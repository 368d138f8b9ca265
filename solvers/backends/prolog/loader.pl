% Parses an untrusted program and its query, and adds each clause through guard.pl.
%
% Unlike consult/1, it halts at the first error, because skipping an invalid clause would change what is
% provable. A parsed term is represented as item(Line, Term, Bindings), where Bindings names its variables.
:- module(loader, [load_program/4]).

:- use_module(allowlist).
:- use_module(exact_arithmetic).
:- use_module(guard).
:- use_module(report).

% deferred_goal(Line, Goal): an initialization/1,2 goal, which runs after the last clause is added.
:- dynamic deferred_goal/2.

% load_program(+Source, +QueryText, -Query, -Bindings): load Source, and parse the query with the names of its
% variables. If QueryText is "", the query is the program's only `?-` line.
load_program(Source, QueryText, Query, Bindings) :-
    % The operators of clpfd determine how the text parses, so a missing import cannot be autoloaded later.
    (uses_clpfd(Source-QueryText) -> load_library(library(clpfd)) ; true),
    catch(parse_items(Source, AllItems), Exception, report_parse_error(Exception)),
    (   catch(term_string(end_of_file, Source), _, fail)
    ->  report_and_halt(vacuous, "The program is empty.", [])
    ;   true
    ),
    select_query(QueryText, AllItems, Items, Query, Bindings),
    forall(member(item(Line, Term, _), [item(0, (?- Query), _)|Items]),
           call_at_line(Line, declare_term_predicates(Term))),
    forall(member(item(Line, Term, _), Items), call_at_line(Line, load_term(Line, Term))),
    forall(deferred_goal(Line, Goal), call_at_line(Line, run_directive(Goal))).

uses_clpfd(Source-QueryText) :-
    member(Text, [Source, QueryText]),
    member(Operator, ["#=", "#\\=", "#<", "#>", " ins "]),
    sub_string(Text, _, _, _, Operator),
    \+ sub_string(Source, _, _, _, "op("),
    !.

% call_at_line(+Line, +Goal): call Goal. If it throws, report the exception with the line number and halt.
call_at_line(Line, Goal) :-
    catch(Goal, Exception,
          (format(string(Location), "Line ~d", [Line]), report_exception(Exception, Location))).

report_parse_error(error(syntax_error(Reason), stream(_, Line, _, _))) :-
    !,
    report_and_halt(error, "Line ~d: syntax error: ~w.", [Line, Reason]).
report_parse_error(Exception) :- report_exception(Exception, "While reading the program").

parse_items(Text, Items) :- open_string(Text, Stream), read_items(Stream, Items).

read_items(Stream, Items) :-
    read_term(Stream, RawTerm, [module(program), variable_names(Bindings), term_position(Position)]),
    rationalize_floats(RawTerm, Term),
    stream_position_data(line_count, Position, Line),
    (   Term == end_of_file
    ->  Items = []
    ;   call_at_line(Line, must_be(callable, Term)), Term = (:- Goal), nonvar(Goal),
        call_at_line(Line, apply_declaration(Goal))
    ->  read_items(Stream, Items)
    ;   call_at_line(Line, (Term = (_ --> _) -> dcg_translate_rule(Term, Clause) ; Clause = Term)),
        Items = [item(Line, Clause, Bindings)|RemainingItems],
        read_items(Stream, RemainingItems)
    ).

% select_query(+QueryText, +AllItems, -Items, -Query, -Bindings): Items is AllItems without the query.
select_query("", AllItems, Items, Query, Bindings) :-
    !,
    (   select(item(_, (?- Query), Bindings), AllItems, Items), \+ memberchk(item(_, (?- _), _), Items)
    ->  true
    ;   report_and_halt(error, "Nothing is asked. Give one query as the objective, such as: solve(X)", [])
    ).
select_query(QueryText, Items, Items, Query, Bindings) :-
    (   member(Terminator, ["", "\n."]),
        string_concat(QueryText, Terminator, Text),
        catch(parse_items(Text, [item(_, Term, Bindings)]), error(syntax_error(_), _), fail)
    ->  (memberchk(Term, [(?- Query), (:- Query)]) -> true ; Query = Term)
    ;   report_and_halt(error, "The query is not one Prolog goal, such as: solve(X)", [])
    ).

% apply_declaration(+Directive): apply a directive that takes effect during parsing. Fails for any other.
apply_declaration(use_module(Libraries)) :-
    forall(sequence_member(Library, Libraries), load_library(Library)).
apply_declaration(use_module(Library, _)) :- load_library(Library).
apply_declaration(ensure_loaded(Library)) :- load_library(Library).
apply_declaration(module(_, Exports)) :-
    forall(member(op(Priority, Type, Name), Exports), apply_declaration(op(Priority, Type, Name))).
apply_declaration(op(Priority, Type, Names)) :-
    forall(sequence_member(Name, Names), (must_be(atom, Name), op(Priority, Type, program:Name))).
apply_declaration(set_prolog_flag(Flag, Value)) :-
    (   atom(Flag), allowed_flag(Flag, Effect)
    ->  (Effect == set -> set_prolog_flag(program:Flag, Value) ; true)
    ;   report_and_halt(error, "Setting the flag ~q is not allowed.", [Flag])
    ).
apply_declaration(dynamic(Specs)) :- forall(spec_head(Specs, Head), declare_predicate(Head)).
apply_declaration(discontiguous(Specs)) :- apply_declaration(dynamic(Specs)).
apply_declaration(multifile(Specs)) :- apply_declaration(dynamic(Specs)).
apply_declaration(table(Specs)) :- forall(sequence_member(Spec, Specs), declare_table(Spec)).
apply_declaration(include(File)) :-
    report_and_halt(error, "Including ~q is not allowed. Put its clauses in the program.", [File]).
apply_declaration(encoding(_)).
apply_declaration(meta_predicate(_)).
apply_declaration(style_check(_)).

% sequence_member(-Member, +Sequence): Sequence is a list, a conjunction or a single term.
sequence_member(Member, Sequence) :-
    must_be(nonvar, Sequence),
    (   Sequence = (Left, Right) -> (sequence_member(Member, Left) ; sequence_member(Member, Right))
    ;   is_list(Sequence) -> member(Member, Sequence)
    ;   Member = Sequence
    ).

% spec_head(+Specs, -Head): Head is the most general head of one of the predicate indicators in Specs.
spec_head(Specs, Head) :-
    sequence_member(Spec, Specs),
    (   Spec = Name/Arity -> functor(Head, Name, Arity)
    ;   Spec = Name//GrammarArity -> Arity is GrammarArity + 2, functor(Head, Name, Arity)
    ;   Spec = (InnerSpecs as _) -> spec_head(InnerSpecs, Head)
    ;   type_error(predicate_indicator, Spec)
    ).

declare_table(Specs as _) :- !, apply_declaration(table(Specs)).
declare_table(Spec) :- memberchk(Spec, [_/_, _//_]), !, apply_declaration(dynamic(Spec)), table(program:Spec).
declare_table(Head) :-
    declare_predicate(Head),
    % A compound mode names a predicate that tabling calls, which must be the program's and not a built-in.
    forall((arg(_, Head, Mode), compound(Mode)),
           (mode_combiner(Mode, Combiner), declare_predicate(Combiner))),
    table(program:Head),
    Head =.. [Name|Modes],
    maplist(share_index_argument, Modes, Arguments, GeneralArguments),
    Call =.. [Name|Arguments],
    GeneralCall =.. [Name|GeneralArguments],
    assertz(guard:moded_table(Call, GeneralCall)).

% An index argument is passed to the table. An aggregated one stays unbound in the general call.
share_index_argument(Mode, Argument, GeneralArgument) :-
    ((var(Mode) ; memberchk(Mode, [index, +])) -> GeneralArgument = Argument ; true).

mode_combiner(Mode, Head) :-
    (   memberchk(Mode-Arity, [lattice(Spec)-3, po(Spec)-2]), (Spec = Name/Arity ; Spec = Name), atom(Name)
    ->  functor(Head, Name, Arity)
    ;   domain_error(table_mode, Mode)
    ).

% declare_term_predicates(+Term): declare the predicates that Term defines or asserts. This precedes the
% rewriting of any body, so that the program's own member/2 overrides the library's in every clause.
declare_term_predicates(Term) :-
    (directive_goal(Term, _) -> true ; clause_head(Term, Head), declare_predicate(Head)),
    forall((sub_term(Goal, Term), compound(Goal), modified_clause(Goal, Clause),
            clause_head(Clause, ModifiedHead), callable(ModifiedHead)),
           declare_predicate(ModifiedHead)).

modified_clause(Goal, Clause) :-
    compound_name_arguments(Goal, Name, [Clause]),
    memberchk(Name, [assert, asserta, assertz, retractall]),
    nonvar(Clause).

clause_head(Clause, Head) :- once(member(Clause, [(Head :- _), (Head, _ => _), (Head => _), Head])).

directive_goal((:- Goal), Goal).
directive_goal((?- Goal), Goal).

load_term(Line, Term) :-
    (   \+ directive_goal(Term, _)
    ->  add_clause(assertz, Term)
    ;   directive_goal(Term, Goal), nonvar(Goal),
        memberchk(Goal, [initialization(Main), initialization(Main, _)])
    ->  assertz(deferred_goal(Line, Main))
    ;   directive_goal(Term, Goal), run_directive(Goal)
    ).

% A directive, such as a script's main, may print, fail or halt. Only the clauses that it asserts persist.
run_directive(Goal) :- guard_goal(Goal, Guarded), ignore(\+ \+ catch(program:Guarded, halted, true)).
