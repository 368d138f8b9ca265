"""Runs a rulebook whose rules are a MiniZinc, SMT-LIB or Prolog program, with the facts appended as data.

Not every language has records, so a list of objects becomes one list for each field, such as `items_weight`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from typing import Any

from neuron_core.conditions import Expression
from neuron_core.errors import UsageError
from solvers.backends import BUILT_IN_BACKENDS, load_backend
from solvers.backends.z3.parser import Term, format_term, parse_commands
from solvers.errors import ProgramRejectedError
from solvers.extraction.facts import Fact
from solvers.proof import ConstraintSet, ProofTrace
from solvers.result import describe_failure
from solvers.rulebooks.decision import Decision, Reason, fractions_to_json
from solvers.rulebooks.evaluation import RulebookEvaluation
from solvers.rulebooks.explanation import explain_names
from solvers.rulebooks.rules import FactValues, RulebookError, RulebookProgram, Rules
from solvers.rulebooks.solver import evaluate_claim
from solvers.smt.terms import UnprovableError, encode_string

type ProgramData = Mapping[str, Any]


def detect_language(file: str) -> str:
    """Return the solver language for the extension of `file`, or raise `UsageError`."""
    languages = {
        extension: backend.language
        for backend in BUILT_IN_BACKENDS
        if backend.language in _PROGRAM_BUILDERS
        for extension in backend.endings
    }
    if (suffix := PurePath(file).suffix.lower()) not in languages:
        raise UsageError(f'the program "{file}" must end in one of {", ".join(languages)}')
    return languages[suffix]


async def solve_program(rules: Rules, program: RulebookProgram, facts: FactValues) -> ProofTrace:
    """Solve `program` with `facts` as its data.

    Returns:
        The proof, whose model has the names in `rules.decides`. Its status is "error" if a fact cannot be
        written in the program's language, or the program lacks one of those names.
    """
    data = dict(
        pair for name, value in facts.items() for pair in _flatten_fact(rules.facts[name], name, value)
    )
    try:
        constraints = _PROGRAM_BUILDERS[program.language](program.source, data, rules.decides)
    except (ProgramRejectedError, UnprovableError) as error:
        return ProofTrace(status="error", error=str(error))
    proof = await load_backend(program.language).solve(constraints)
    if proof.status != "sat":
        return proof
    names = dict(zip(constraints.asked, rules.decides, strict=True))
    if missing_names := [names[name] for name in names if name not in proof.model]:
        return ProofTrace(status="error", error=f'the program has no variable "{missing_names[0]}".')
    undetermined = tuple(names[name] for name in proof.undetermined if name in names)
    model = {names[name]: proof.model[name] for name in names}
    return proof.model_copy(update={"model": model, "asked": rules.decides, "undetermined": undetermined})


async def decide_with_program(
    rules: Rules, program: RulebookProgram, partial_decision: Decision, claim: Expression | None
) -> Decision:
    """Complete `partial_decision`, in which every fact is known, by solving `program`.

    Returns:
        A `decided` decision with the verdict on `claim`, or a `conflict` if the program has no solution.

    Raises:
        RulebookError: If the result is not verified, or is not unique.
    """
    facts = {name: fact.value for name, fact in partial_decision.facts.items()}
    proof = await solve_program(rules, program, facts)
    if proof.status == "unsat":
        description = f"{program.file} has no solution for these facts"
        because = [Reason(kind="require", name=program.file, value=False, says=description)]
        because += explain_names(rules, facts, {}, partial_decision.facts)
        return partial_decision.model_copy(
            update={
                "status": "conflict",
                "conflict": list(facts),
                "because": because,
                "proof": proof,
                "claim": None,
            }
        )
    if not proof.is_verified:
        raise RulebookError(f"{program.file} gave no decision: {describe_failure(proof)}")
    if proof.undetermined:
        reason = f"the facts were not proved to determine {', '.join(proof.undetermined)}"
        raise RulebookError(f"{program.file} gave no decision: {reason}. {proof.checks['determined'].detail}")
    values = _parse_fractions(proof.model)
    update = {"status": "decided", "values": fractions_to_json(values), "proof": proof}
    update["because"] = explain_names(rules, {*facts, *values}, values, partial_decision.facts)
    if claim:
        update["claim"] = (
            "valid" if evaluate_claim(claim, RulebookEvaluation(rules, facts | values)) else "invalid"
        )
    return partial_decision.model_copy(update=update)


def _parse_fractions(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parse_fractions(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_parse_fractions(child) for child in value]
    return Fraction(value) if isinstance(value, str) and re.fullmatch(r"-?\d+/[1-9]\d*", value) else value


def _flatten_fact(fact: Fact, name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the parameter names and values for one fact. A list also gets a `NAME_count` parameter."""
    if isinstance(value, list):
        yield f"{name}_count", len(value)
    if not (fields := fact.item.fields):
        yield name, value
    for field in fields:
        column = (
            [item.get(field.name) for item in value] if isinstance(value, list) else value.get(field.name)
        )
        yield from _flatten_fact(field, f"{name}_{field.name}", column)


def _format_number(value: int | float) -> str:
    return f"{Decimal(str(value)):f}" if value != int(value) else str(int(value))


def _build_unsupported_value_error(value: Any) -> ProgramRejectedError:
    return ProgramRejectedError(
        f"{'null' if value is None else 'an object without declared fields'} cannot be passed to a program."
    )


def _build_minizinc_program(source: str, data: ProgramData, decides: tuple[str, ...]) -> ConstraintSet:
    """Assign each parameter that `source` declares. A text value becomes a string or an enum member."""

    def format_literal(value: Any, declared_type: str) -> str:
        match value:
            case bool():
                return str(value).lower()
            case int() | float():
                return _format_number(value)
            case list():
                return f"[{', '.join(format_literal(item, declared_type) for item in value)}]"
            case str() if declared_type == "string":
                return '"' + re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", r"\n").replace("\r", "") + '"'
            case str() if value in members:
                return f"'{value}'"
            case str():
                raise ProgramRejectedError(
                    f'the text "{value[:60]}" is not a member of an enum, and its parameter is not a string.'
                )
        raise _build_unsupported_value_error(value)

    code = re.sub(r"%[^\n]*|/\*.*?\*/", "", source, flags=re.DOTALL)
    enums = re.findall(r"\benum\s+\w+\s*=\s*\{([^}]*)\}", code)
    members = {member.strip().strip("'") for member_list in enums for member in member_list.split(",")}
    declared_type = {
        name: type_name for type_name, name in re.findall(r"(\w*)\W*?:\s*(\w+)\s*(?:;|\Z)", code)
    }
    lines = [
        f"{name} = {format_literal(value, declared_type[name])};"
        for name, value in data.items()
        if name in declared_type
    ]
    return ConstraintSet(language="minizinc", source="\n".join([source, *lines]), asked=decides)


def _build_smtlib_program(source: str, data: ProgramData, decides: tuple[str, ...]) -> ConstraintSet:
    """Assert the value of each constant that `source` declares. A list is an array that is indexed from 0."""

    def format_assertions(name: str, value: Any, sort: Term) -> Iterator[str]:
        match value:
            case list():
                for index, item in enumerate(value):
                    yield from format_assertions(f"(select {name} {index})", item, sort[-1])
            case bool():
                yield f"(assert (= {name} {str(value).lower()}))"
            case int() | float():
                literal = f"(- {_format_number(-value)})" if value < 0 else _format_number(value)
                yield f"(assert (= {name} {literal}))"
            case str() if sort == "String":
                yield f"(assert (= {name} {encode_string(value)}))"
            case str() if value in members:
                yield f"(assert (= {name} |{value}|))"
            case str():
                raise ProgramRejectedError(
                    f'the text "{value[:60]}" is not a constructor, and {name} is not a String.'
                )
            case _:
                raise _build_unsupported_value_error(value)

    commands = parse_commands(source)
    datatypes = " ".join(
        format_term(command.arguments) for command in commands if command.name.startswith("declare-datatype")
    )
    members = {bare or quoted for quoted, bare in re.findall(r"\|([^|]*)\||([^\s()|]+)", datatypes)}
    sorts = {
        command.arguments[0]: command.arguments[-1]
        for command in commands
        if command.name in ("declare-const", "declare-fun") and command.arguments
    }
    lines = [
        line
        for name, value in data.items()
        if name in sorts
        for line in format_assertions(name, value, sorts[name])
    ]
    script = re.sub(r"\(\s*exit\s*\)", "", source)
    return ConstraintSet(language="smtlib", source="\n".join([script, *lines, "(check-sat)"]), asked=decides)


def _build_prolog_program(source: str, data: ProgramData, decides: tuple[str, ...]) -> ConstraintSet:
    """Add each fact as a clause such as `months(14).`, and query each decided name as a unary predicate."""

    def format_term(value: Any) -> str:
        match value:
            case bool() | None:
                return {True: "true", False: "false", None: "null"}[value]
            case int() | float():
                return str(Fraction(str(value))).replace("/", "r")
            case str():
                return "'" + re.sub(r"[^ A-Za-z0-9_]", lambda match: f"\\x{ord(match[0]):x}\\", value) + "'"
            case list():
                return f"[{', '.join(map(format_term, value))}]"
        raise _build_unsupported_value_error(value)

    clauses = [f"{format_term(name)}({format_term(value)})." for name, value in data.items()]
    variables = tuple(f"Value{index}" for index in range(len(decides)))
    query = ", ".join(
        f"{format_term(name)}({variable})" for name, variable in zip(decides, variables, strict=True)
    )
    return ConstraintSet(
        language="prolog", source="\n".join([source, *clauses]), objective=query, asked=variables
    )


_PROGRAM_BUILDERS: dict[str, Callable[[str, ProgramData, tuple[str, ...]], ConstraintSet]] = {
    "minizinc": _build_minizinc_program,
    "smtlib": _build_smtlib_program,
    "prolog": _build_prolog_program,
}
