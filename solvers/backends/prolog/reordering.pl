% Permutes the lists that a program collects, filters or sorts, to detect an answer that is selected by index.
%
% The order in which findall/3 finds solutions is arbitrary, and so is alphabetical order. After a sort, the
% items that start with the same numbers, or with none, are therefore treated as ties and permuted too.
%
% The rewriting applies only in the process that runs the task `alternatives` (driver.pl). Other processes
% only record that the order could matter, so that the backend knows to start that process.
:- module(reordering, [set_order/1, alternative_order/1, is_order_sensitive/0, add_reordering/2,
                       add_collector_reordering/3, sort_nested_lists/2]).

:- use_module(cut_relaxation).

:- dynamic is_order_sensitive/0.

% Reversal changes the first and last items of a list, and of its ties. Rotation also changes the middle item.
alternative_order(Order) :- member(Order, [reversed, rotated]).

set_order(Order) :- b_setval(order, Order).

% active_order(-Order): fails before set_order/1, and inside a strict goal (see cut_relaxation.pl).
active_order(Order) :- nb_current(order, Order), \+ is_strict.

% record_order_sensitivity: assert is_order_sensitive, and succeed only if relaxation is enabled.
record_order_sensitivity :-
    (is_order_sensitive -> true ; assertz(is_order_sensitive)), is_relaxation_enabled.

% add_collector_reordering(+Collector, +Inner, -Reordered): Inner is the goal whose solutions Collector,
% such as a call of findall/3, gathers. Reordered yields them in the active order.
add_collector_reordering(Collector, Inner, reordering:call_reordered(program:Inner)) :-
    preserves_order(Collector), record_order_sensitivity, !.
add_collector_reordering(_, Inner, Inner).

preserves_order(Collector) :- functor(Collector, Name, _), memberchk(Name, [findall, bagof]).
preserves_order(Collector) :-
    Collector =.. [Name, Template|_],
    memberchk(Name, [aggregate, aggregate_all]),
    \+ (member(Commutative, [count, sum(_), max(_), min(_)]), subsumes_term(Commutative, Template)).

call_reordered(Goal) :-
    active_order(Order),
    !,
    term_variables(Goal, Variables),
    findall(Variables, Goal, Solutions),
    permute_list(Order, Solutions, Permuted),
    member(Variables, Permuted).
call_reordered(Goal) :- Goal.

% add_reordering(+Guarded, -Reordered): if the guarded goal sorts or filters, permute its result.
add_reordering(Goal, Reordered) :-
    (reordered_sort(Goal, Reordered) ; reordered_filter(Goal, Reordered)), record_order_sensitivity, !.
add_reordering(Goal, Goal).

reordered_sort(_:Goal, Reordered) :- reordered_sort(Goal, Reordered).
reordered_sort(setof(Item, Goal, Set),
               (setof(Item, Goal, Sorted), reordering:permute_solutions(Sorted, Set))).
reordered_sort(aggregate_all(Template, Goal, Set), (Inner, reordering:permute_solutions(Sorted, Set))) :-
    subsumes_term(set(_), Template),
    Inner = libraries:aggregate_all(Template, Goal, Sorted).
reordered_sort(sort(List, Set), (sort(List, Sorted), reordering:permute_ties(Sorted, Set))).
reordered_sort(msort(List, Bag), (msort(List, Sorted), reordering:permute_ties(Sorted, Bag))).
reordered_sort(min_member(Minimum, List),
               (msort(List, Sorted), reordering:permute_ties(Sorted, [Minimum|_]))).
reordered_sort(max_member(Maximum, List),
               (msort(List, Sorted), reordering:permute_ties(Sorted, Bag), lists:last(Bag, Maximum))).

% The items that pass a filter count as solutions, like those that findall/3 collects.
reordered_filter(Module:Goal, (Module:Inner, reordering:permute_solutions(Filtered, Result))) :-
    Goal =.. [Name, First, Second, Result],
    memberchk(Name, [include, exclude, intersection, subtract]),
    Inner =.. [Name, First, Second, Filtered].

% permute_solutions(+Solutions, -Permuted): permute a list of numbers as a whole, and otherwise only ties.
permute_solutions(Solutions, Permuted) :-
    active_order(Order), maplist(number, Solutions), !, permute_list(Order, Solutions, Permuted).
permute_solutions(Solutions, Permuted) :- permute_ties(Solutions, Permuted).

permute_ties(Sorted, Permuted) :-
    active_order(Order),
    !,
    map_list_to_pairs(numeric_sort_key, Sorted, Pairs),
    group_pairs_by_key(Pairs, Groups),
    pairs_values(Groups, Ties),
    maplist(permute_list(Order), Ties, PermutedTies),
    append(PermutedTies, Permuted).
permute_ties(List, List).

% numeric_sort_key(+Item, -Key): Key is the numbers in Item that precede its first other atomic subterm.
numeric_sort_key(Item, Key) :-
    findall(Subterm, (sub_term(Subterm, Item), atomic(Subterm)), Subterms), leading_numbers(Subterms, Key).

leading_numbers([Term|Terms], [Term|Numbers]) :- number(Term), !, leading_numbers(Terms, Numbers).
leading_numbers(_, []).

permute_list(_, [], []) :- !.
permute_list(reversed, List, Reversed) :- reverse(List, Reversed).
permute_list(rotated, [Head|Tail], Rotated) :- append(Tail, [Head], Rotated).

% sort_nested_lists(+Term, -Sorted): sort every list in Term. A list that is itself the answer is compared as
% a multiset, so permuting it gives no new answer.
sort_nested_lists(List, Sorted) :-
    is_list(List), !, maplist(sort_nested_lists, List, Items), msort(Items, Sorted).
sort_nested_lists(Term, Sorted) :- compound(Term), !, mapargs(sort_nested_lists, Term, Sorted).
sort_nested_lists(Term, Term).
