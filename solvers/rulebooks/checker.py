"""Static checks of a rulebook: proves with Z3 that its definitions have a value for all valid facts.

A counterexample is reported only after the interpreter has reproduced the failure.
"""

import asyncio
import string
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from neuron_core.conditions import Expression
from neuron_core.error_text import format_suggestion, format_suggestion_or_choices
from neuron_core.serialization.toml.line_index import Location
from solvers.rulebooks import programs
from solvers.rulebooks.evaluation import HitPolicyError, RulebookEvaluation, RuleEvaluationError
from solvers.rulebooks.loader import RulebookDiagnostic, check_names_and_types, iterate_expressions
from solvers.rulebooks.rules import RulebookProgram, Rules, find_referenced_names
from solvers.rulebooks.smt_encoder import RulebookEncoder, SymbolicEnvironment
from solvers.rulebooks.table_checker import MAX_FINDINGS_PER_CODE, TableChecker
from solvers.rulebooks.type_inference import TypeInference
from solvers.smt.expression_encoder import get_date_assumption
from solvers.smt.terms import TRUE, Term, UnprovableError, all_of, negate

_MAX_SPELLING_COMPARISONS = 100_000


def check_rulebook(rules: Rules) -> list[RulebookDiagnostic]:
    """Return the errors and warnings for `rules`, without duplicates.

    If a name or type is invalid, only those errors are returned and no proof is attempted.
    """
    if diagnostics := check_names_and_types(rules):
        return diagnostics
    diagnostics = [*_find_unknown_options(rules), *_find_misspelt_cells(rules), *_find_unused_facts(rules)]
    try:
        with closing(RulebookEncoder(rules, {})) as encoder:
            diagnostics += _prove_totality(rules, encoder)
    except UnprovableError as error:
        diagnostics.append(
            RulebookDiagnostic(
                (), f"not proved that the rulebook is total: {error}.", "not_proved", "warning"
            )
        )
    # One cause can fail several definitions. Failures that share a location and a message prefix are
    # reported once.
    return list(
        {
            (
                diagnostic.location,
                diagnostic.code,
                diagnostic.message[: 40 if diagnostic.code == "failing_definition" else None],
            ): diagnostic
            for diagnostic in diagnostics
        }.values()
    )


def _prove_totality(rules: Rules, encoder: RulebookEncoder) -> Iterator[RulebookDiagnostic]:
    """Yield the unsatisfiable schemas and requirements, and the expressions that can fail on valid facts."""
    environment = SymbolicEnvironment(encoder, {})
    violated_tables: set[str] = set()

    def check_defined(
        location: Location, is_defined: Term, require: Sequence[Expression], relevant_names: Sequence[str]
    ) -> Iterator[RulebookDiagnostic]:
        names = rules.get_dependencies(relevant_names) & rules.definitions.keys()
        trees = [
            expression.tree for expression in (*rules.require, *map(rules.definitions.__getitem__, names))
        ]
        is_failure = all_of(negate(is_defined), get_date_assumption(encoder.formula, trees))
        if (
            encoder.prover.is_satisfiable(all_of(environment.encode_preconditions(require), is_failure))
            is False
        ):
            return
        for facts, example in environment.find_examples(is_failure, require, relevant_names):
            try:
                _evaluate_location(rules, example, location)
            except HitPolicyError as error:
                if (table_name := str(error.definition)) not in violated_tables:
                    violated_tables.add(table_name)
                    yield TableChecker(rules, table_name, environment).describe_violation(facts, example)
                return
            except RuleEvaluationError as error:
                location = rules.get_location(error.definition) if error.definition else location
                message = f"{error}." if error.definition else f"this requirement fails: {error}."
                yield RulebookDiagnostic(location, message, "failing_definition", example=facts)
                return
        yield RulebookDiagnostic(
            location, "not proved that this has a value for all facts.", "not_proved", "warning"
        )

    for name in rules.facts:
        if encoder.prover.is_satisfiable(encoder.get_variable(name, is_copy=False)[1]) is False:
            yield RulebookDiagnostic(
                ("facts", name), f'no value satisfies the schema of "{name}".', "impossible_fact"
            )
            return
    for index, condition in enumerate(rules.require):
        earlier_requirements = rules.require[:index]
        yield from check_defined(
            ("require", index),
            environment.encode_condition(condition)[0],
            earlier_requirements,
            find_referenced_names(condition.tree),
        )
        if (
            encoder.prover.is_satisfiable(
                environment.encode_preconditions([*earlier_requirements, condition])
            )
            is False
        ):
            is_unsatisfiable_alone = (
                encoder.prover.is_satisfiable(environment.encode_preconditions([condition])) is False
            )
            qualifier = "" if is_unsatisfiable_alone else " and the requirements before it"
            message = f"no facts satisfy {condition.source!r}{qualifier}, so every decision is a conflict."
            yield RulebookDiagnostic(("require", index), message, "impossible_require")
            return
    for name in rules.decision_tables:
        for diagnostic in TableChecker(rules, name, environment).check_table():
            if diagnostic.code in ("table_gap", "table_overlap") and diagnostic.severity == "error":
                violated_tables.add(name)
            yield diagnostic
    # A definition may fail where its caller guards it, as in `b > 0 and ratio > 2`. So only the decided and
    # the unreferenced definitions are checked.
    used_names = {
        *(used_name for names in rules.direct_dependencies.values() for used_name in names),
        *find_referenced_names(*(requirement.tree for requirement in rules.require)),
    }
    for name in rules.definitions:
        if (name in rules.decides or name not in used_names) and name not in violated_tables:
            yield from check_defined(
                rules.get_location(name), environment.get_child(name)["present"], rules.require, [name]
            )
    if rules.program:
        yield from _check_program(rules, rules.program, environment)


def _evaluate_location(rules: Rules, example: RulebookEvaluation, location: Location) -> None:
    match location:
        case ("require", int(index)):
            example.evaluate_condition(rules.require[index])
        case (_, str(name)):
            example.get_values([name])


def _check_program(
    rules: Rules, program: RulebookProgram, environment: SymbolicEnvironment
) -> Iterator[RulebookDiagnostic]:
    """Run `program` on one example.

    That shows that it is well-formed, and proves nothing about other facts.
    """
    for facts, _ in environment.find_examples(TRUE, rules.require, list(rules.facts)):
        # Use another thread, since the calling thread may be running an event loop.
        with ThreadPoolExecutor(1) as executor:
            solve_result = executor.submit(
                asyncio.run, programs.solve_program(rules, program, facts)
            ).result()
        if solve_result.status == "error":
            yield RulebookDiagnostic(
                ("program",), f"{program.file} fails: {solve_result.error}", "failing_program", example=facts
            )
            return
        break
    message = f"not proved that {program.file} decides for all facts. Each of its decisions is checked."
    yield RulebookDiagnostic(("program",), message, "not_proved", "warning")


def _find_unknown_options(rules: Rules) -> Iterator[RulebookDiagnostic]:
    type_inference = TypeInference(rules)
    for location, expression in iterate_expressions(rules):
        for operator, tested_operand, literal_operand in type_inference.find_comparisons(expression.tree):
            # Check only literals, which have no name. A table may have more entries than are used.
            is_literal = not literal_operand.name and (
                operator == "in" or (operator == "==" and not literal_operand.options[1:])
            )
            for text in (
                literal_operand.options
                if is_literal and tested_operand.name and tested_operand.options
                else ()
            ):
                if isinstance(text, str) and text not in tested_operand.options:
                    hint = format_suggestion_or_choices(text, set(map(str, tested_operand.options)))
                    # A table may get that row later, and a definition may be a configuration constant, so
                    # those get a warning.
                    may_change = (
                        tested_operand.name in rules.tables or tested_operand.name in rules.definitions
                    )
                    message = f'"{tested_operand.name}" is never "{text}". {hint}'
                    yield RulebookDiagnostic(
                        location, message, "unknown_option", "warning" if may_change else "error"
                    )


def _find_misspelt_cells(rules: Rules) -> Iterator[RulebookDiagnostic]:
    """Yield a warning for each table cell that resembles an option of the fact that it is compared with.

    A table may have more entries than the fact has options, so other cells are not reported.
    """
    type_inference = TypeInference(rules)
    for _, expression in iterate_expressions(rules):
        for operator, subject, column in type_inference.find_comparisons(expression.tree):
            if (
                operator not in ("==", "in")
                or column.name not in rules.tables
                or subject.name in rules.tables
            ):
                continue
            options = {option for option in subject.options if isinstance(option, str)}
            cells = [cell for cell in column.options if isinstance(cell, str) and cell not in options]
            if operator == "in":  # A list or a key column has no reason to repeat an option.
                options -= {cell for cell in column.options if isinstance(cell, str)}
            # Names such as zone_1 and zone_2 are similar, but are not misspellings of each other.
            stems = {option.rstrip(string.digits) for option in map(str, subject.options)}
            cells = [cell for cell in dict.fromkeys(cells) if cell.rstrip(string.digits) not in stems]
            for cell in cells[: max(MAX_FINDINGS_PER_CODE, _MAX_SPELLING_COMPARISONS // (len(options) + 1))]:
                if hint := format_suggestion(cell, options, cutoff=0.75):
                    message = (
                        f'the table "{column.name}" has "{cell}", but "{subject.name}" is never that.{hint}'
                    )
                    yield RulebookDiagnostic(("tables", column.name), message, "unknown_option", "warning")


def _find_unused_facts(rules: Rules) -> Iterator[RulebookDiagnostic]:
    used_names = rules.get_dependencies(
        [
            *rules.decides,
            *rules.definitions,
            *find_referenced_names(*(requirement.tree for requirement in rules.require)),
        ]
    )
    for name in () if rules.program else rules.facts:
        if name not in used_names:
            yield RulebookDiagnostic(
                ("facts", name), f'nothing uses the fact "{name}".', "unused_fact", "warning"
            )
