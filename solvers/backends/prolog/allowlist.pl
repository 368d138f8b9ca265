% The allowlist: every library, built-in predicate and flag that an untrusted program may use. It may also
% call its own predicates, and those that safe_replacement/2 in guard.pl replaces.
:- module(allowlist, [allowed_library/2, allowed_builtin/1, allowed_flag/2]).

% allowed_library(?Library, ?Module): every export of Module computes on terms and has no other side effect.
allowed_library(Name, Name) :-
    member(Name, [aggregate, apply, assoc, clpb, clpfd, clpq, clpr, dif, error, gensym, heaps, lists, nb_set,
                  occurs, ordsets, pairs, rbtrees, simplex, solution_sequences, ugraphs, when]).
allowed_library(clp/Name, Name) :- member(Name, [clpb, clpfd, clpq, clpr]).
allowed_library(dcg/basics, dcg_basics).
allowed_library(dcg/high_order, dcg_high_order).
% These imports are accepted but load nothing. Their allowed predicates are listed below or in guard.pl.
allowed_library(Name, none) :-
    member(Name, [apply_macros, arithmetic, backcomp, debug, listing, sort, strings, tabling, yall]).

allowed_builtin(Indicator) :- builtins(Indicators), memberchk(Indicator, Indicators), !.

% Control
builtins([!/0, true/0, fail/0, false/0, repeat/0, not/1, once/1, ignore/1, forall/2, throw/1, freeze/2,
          findall/3, findall/4, findnsols/4, bagof/3, setof/3, abolish_all_tables/0]).
% Comparison and arithmetic
builtins([(=)/2, (\=)/2, (==)/2, (\==)/2, (@<)/2, (@>)/2, (@=<)/2, (@>=)/2, (=@=)/2, (\=@=)/2, (?=)/2,
          compare/3, unify_with_occurs_check/2, subsumes_term/2, (is)/2, (=:=)/2, (=\=)/2, (<)/2, (>)/2,
          (=<)/2, (>=)/2, between/3, succ/2, plus/3, divmod/4, rational/3, nth_integer_root_and_remainder/4]).
% Terms
builtins([var/1, nonvar/1, atom/1, number/1, integer/1, float/1, rational/1, atomic/1, compound/1, callable/1,
          is_list/1, string/1, ground/1, acyclic_term/1, functor/3, arg/3, (=..)/2, compound_name_arity/3,
          compound_name_arguments/3, copy_term/2, duplicate_term/2, setarg/3, nb_setarg/3,
          term_variables/2, numbervars/3, term_hash/2, flag/3]).
% Lists
builtins([length/2, memberchk/2, sort/2, sort/4, msort/2, keysort/2, predsort/3, sumlist/2, merge/3]).
% Text
builtins([atom_chars/2, atom_codes/2, atom_concat/3, atom_length/2, atom_number/2, atom_string/2, char_code/2,
          atom_to_term/3, atomic_list_concat/2, atomic_list_concat/3, concat_atom/2, concat_atom/3, name/2,
          char_type/2, code_type/2, downcase_atom/2, upcase_atom/2, number_chars/2, number_codes/2,
          number_string/2, normalize_space/2, split_string/4, string_chars/2, string_code/3, string_codes/2,
          string_concat/3, string_length/2, string_lower/2, string_upper/2, string_to_atom/2, sub_atom/5,
          string_to_list/2, sub_string/5, term_string/2, term_to_atom/2, text_concat/3, text_to_string/2]).
% Output, which is discarded unless with_output_to/2 captures it
builtins([write/1, write/2, writeln/1, writeln/2, writeq/1, print/1, write_canonical/1, nl/0, nl/1, tab/1,
          put_char/1, flush_output/0, flush_output/1, with_output_to/2]).

% allowed_flag(?Flag, ?Effect): Effect is `set` or `ignored`. An ignored flag affects only output, or a
% setting that the backend controls.
allowed_flag(Flag, set) :- member(Flag, [double_quotes, occurs_check]).
allowed_flag(Flag, ignored) :-
    member(Flag, [answer_write_options, encoding, optimise, prefer_rationals, stack_limit,
                  toplevel_print_options, verbose]).
