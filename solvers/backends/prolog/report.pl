% Writes reports to PrologBackend: one JSON object per line, on a stream that the program cannot name.
:- module(report, [redirect_output/0, write_report/1, report_and_halt/3, report_exception/2]).

:- dynamic report_stream/1.

% redirect_output: reserve standard output for reports, and discard everything that the program prints.
redirect_output :-
    stream_property(Stream, alias(user_output)),
    set_stream(Stream, encoding(utf8)),
    assertz(report_stream(Stream)),
    open_null_stream(NullStream),
    set_stream(NullStream, alias(user_output)),
    set_stream(NullStream, alias(user_error)),
    set_output(NullStream).

% write_report(+Fields): Fields is a list of Key=Term. A term from the program must be wrapped in value/1.
write_report(Fields) :-
    with_output_to(string(Line), write_json(object(Fields))),
    report_stream(Stream),
    format(Stream, "~w~n", [Line]),
    flush_output(Stream).

% report_and_halt(+Status, +Format, +Arguments): write a final report. It halts instead of throwing, because
% the program could catch an exception and turn it into a solution.
report_and_halt(Status, Format, Arguments) :-
    format(string(Message), Format, Arguments),
    write_report([status=Status, message=Message]),
    halt.

% report_exception(+Exception, +Location): report an exception and halt. The message is built here, because
% print_message/2 would execute any format directive in a term that the program throws.
report_exception(Exception, Location) :-
    exception_message(Exception, Status, Format, Arguments),
    !,
    format(string(Message), Format, Arguments),
    report_and_halt(Status, "~w: ~w.", [Location, Message]).

% exception_message(+Exception, -Status, -Format, -Arguments)
exception_message(error(Formal, _), unknown,
                  "out of memory. Is there an endless recursion, or a missing table", []) :-
    subsumes_term(resource_error(_), Formal).
exception_message(halted, error, "halt was called before there was an answer", []).
exception_message(error(instantiation_error, _), error, "a variable is used before it has a value", []).
exception_message(error(evaluation_error(zero_divisor), _), error, "division by zero", []).
exception_message(error(type_error(evaluable, Name/0), _), error,
                  "~q is not a number. Variables start with a capital", [Name]).
exception_message(error(type_error(Type, Term), _), error, "~W is not a valid ~w",
                  [Term, [quoted(true), max_depth(8)], Type]).
exception_message(error(Formal, _), error, "~W", [Formal, [quoted(true), max_depth(8)]]).
exception_message(Exception, error, "uncaught exception ~W", [Exception, [quoted(true), max_depth(8)]]).

write_json(object(Fields)) :- !, write('{'), write_comma_separated(Fields), write('}').
write_json(Key=Term) :- !, write_json_string(Key), write(:), write_json(Term).
write_json(value(Term)) :- !, write_value(Term).
write_json(List) :- is_list(List), !, write('['), write_comma_separated(List), write(']').
write_json(Atomic) :- write_json_string(Atomic).

write_comma_separated([]).
write_comma_separated([First|Items]) :-
    write_json(First), forall(member(Item, Items), (write(','), write_json(Item))).

% write_value(+Term): write a term from the program as an exact JSON value.
write_value(List) :-
    is_list(List), !, findall(value(Member), member(Member, List), Values), write_json(Values).
write_value(Boolean) :- memberchk(Boolean, [true, false]), !, write(Boolean).
% Python rejects a JSON integer of more than 4,300 digits, so one of 13,000 bits or more becomes a string.
write_value(Integer) :-
    integer(Integer), !, (msb(abs(Integer) + 1) < 13000 -> write(Integer) ; write_json_string(Integer)).
write_value(Rational) :-
    rational(Rational, Numerator, Denominator), !, write_json_string(Numerator/Denominator).
write_value(Float) :- float(Float), !, write(Float).
write_value(Atomic) :- atomic(Atomic), !, write_json_string(Atomic).
write_value(Term) :-
    mapsubterms(fraction_to_decimal, Term, DecimalTerm),
    format(string(Text), "~W", [DecimalTerm, [quoted(true), module(program)]]),
    write_json_string(Text).

% Inverts rationalize_floats/2, so that price(2.5) is reported as it was written.
fraction_to_decimal(Fraction, Float) :-
    rational(Fraction, _, Denominator), Denominator > 1, 10 ^ 15 mod Denominator =:= 0,
    Float is float(Fraction).

write_json_string(Term) :-
    format(codes(Codes), "~w", [Term]),
    put_char('"'),
    forall(member(Code, Codes), write_escaped_code(Code)),
    put_char('"').

write_escaped_code(Code) :- (Code < 32 ; Code == 0'" ; Code == 0'\\), !, format("\\u~|~`0t~16r~4+", [Code]).
write_escaped_code(Code) :- put_code(Code).
