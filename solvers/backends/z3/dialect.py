"""Rewrites SMT-LIB that other solvers accept, and that models often write, into Z3's dialect.

It expands `min`, `max`, `sqrt`, `!=` and `divisible`, renames sorts that Z3 reserves, and rejects the
features on which Z3 gives wrong verdicts.
"""

import functools
import re
from dataclasses import replace

from solvers.backends.z3.parser import Command, Term, iter_subterms
from solvers.errors import ProgramRejectedError

# Z3 reserves these sort names in every logic, although the standard reserves them only in some.
_Z3_RESERVED_SORTS = {
    "bv",
    "List",
    "Set",
    "FiniteSet",
    "Seq",
    "String",
    "RegEx",
    "RegLan",
    "Array",
    "Unicode",
    "Proof",
}
_DIVISION_BY_ZERO_PATTERN = re.compile(r"(/|\^|div|mod|rem)0|bv[su](div|rem|mod)_i")


def rewrite_for_z3(commands: list[Command]) -> list[Command]:
    """Return `commands` in Z3's dialect. A function that the script defines itself is not expanded.

    Raises:
        ProgramRejectedError: The script uses a feature on which Z3 is unsound.
    """
    user_symbols: set[Term] = set()
    user_sorts: set[Term] = set()
    for command in commands:
        first_argument = command.arguments[0] if command.arguments else ""
        if command.name.startswith(("declare-datatype", "define-funs")):
            user_symbols |= {
                subterm for subterm in iter_subterms(command.arguments) if isinstance(subterm, str)
            }
        elif command.name.startswith(("declare-", "define-")):
            user_symbols.add(first_argument)
        if command.name in ("declare-sort", "define-sort", "declare-datatype"):
            user_sorts.add(first_argument)
        elif command.name == "declare-datatypes":
            user_sorts |= {entry[0] for entry in first_argument if entry}
    _reject_unsound_features(commands, user_symbols)
    colliding_sorts = user_sorts & _Z3_RESERVED_SORTS

    def rewrite_term(term: Term) -> Term:
        if isinstance(term, str):
            return f"{term}!" if term in colliding_sorts else term
        return _rewrite_application(tuple([rewrite_term(subterm) for subterm in term]), user_symbols)

    rewritten_commands = [
        replace(command, arguments=tuple(map(rewrite_term, command.arguments))) for command in commands
    ]
    return list(map(_coerce_body_to_real, rewritten_commands))


def _reject_unsound_features(commands: list[Command], user_symbols: set[Term]) -> None:
    """Reject the features that Z3 parses without an error, and then gives a wrong verdict on."""
    versions = [
        command.arguments[-1] for command in commands if command.arguments[:1] == (":smt-lib-version",)
    ]
    has_legacy_strings = any(version in ("2", "2.0", "2.5") for version in versions)
    for command in commands:
        for subterm in iter_subterms(command.arguments) if command.name != "set-info" else ():
            head = subterm[0] if subterm and not isinstance(subterm, str) else ""
            if (
                isinstance(subterm, str)
                and has_legacy_strings
                and subterm.startswith('"')
                and "\\" in subterm
            ):
                reason = "before SMT-LIB 2.6, each solver reads string escapes in its own way. Use 2.6"
            elif not isinstance(head, str) or head in user_symbols:
                continue
            elif head == "FiniteSet" or head.startswith("set."):
                reason = "Z3 decides finite sets unreliably. Use (Array Int Bool), or the minizinc backend"
            elif len(subterm) == 3 and _DIVISION_BY_ZERO_PATTERN.fullmatch(head):
                reason = f"{head} gives a value to a division by zero, which has none"
            else:
                continue
            raise ProgramRejectedError(f"line {command.line}: {reason}.")


def _rewrite_application(term: tuple[Term, ...], user_symbols: set[Term]) -> Term:
    if len(term) == 2 and term[0][:2] == ("_", "divisible") and len(term[0]) == 3:
        return ("=", ("mod", term[1], term[0][2]), "0")
    if len(term) == 2 and term[0] == "sqrt" and "sqrt" not in user_symbols:
        return ("^", term[1], "0.5")
    if len(term) < 3 or not isinstance(term[0], str) or term[0] in user_symbols:
        return term
    if term[0] == "!=" and len(term) == 3:
        return ("distinct", *term[1:])
    if term[0] in ("min", "max"):
        choice = ("ite", ("<" if term[0] == "min" else ">", "a!", "b!"), "a!", "b!")
        return functools.reduce(lambda left, right: ("let", (("a!", left), ("b!", right)), choice), term[1:])
    return term


def _coerce_body_to_real(command: Command) -> Command:
    """Multiply the body of a Real definition by 1.0. Z3 coerces Int to Real everywhere except there."""
    if command.name in ("define-fun", "define-const") and command.arguments[-2:-1] == ("Real",):
        return replace(command, arguments=(*command.arguments[:-1], ("*", "1.0", command.arguments[-1])))
    return command
