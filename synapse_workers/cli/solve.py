"""`synapse solve`: solves a word problem or a solver program, and prints the answer with its proof.

A model formalizes a word problem into a program first. The exit status is 1 unless the answer is verified.
"""

import asyncio
import json
import re
import sys
from pathlib import Path
from typing import Any

import click

from neuron_core.error_text import escape_unprintable
from neuron_core.errors import UsageError
from neuron_core.models import ModelError, RetryingModel
from neuron_core.text_files import read_standard_input, read_text
from solvers.backends import Backend, iter_backends, list_backend_names, load_backend
from synapse_workers.durations import parse_duration
from synapse_workers.settings import Settings
lazy from solvers.agent import UnverifiedPolicy
lazy from solvers.formalization.extractor import FormalizationForm
lazy from solvers.proof import ProofTrace
lazy from solvers.request import solve_request
lazy from solvers.result import NeuroSymbolicResult

_CHECK_LABELS = {True: ("passed", "green"), False: ("failed", "red"), None: ("unsure", "yellow")}
_MAX_SOURCE_LINES = 40
_RETRY_SECONDS = 15


@click.command("solve", context_settings={"show_default": True})
@click.argument("problem", required=False)
@click.option("--file", "path", metavar="PATH", help="A solver program, such as a .smt2 file.")
@click.option("--query", metavar="GOAL", help="The goal to prove from a Prolog file.")
@click.option(
    "--backend",
    metavar="NAME",
    help=f"One of {', '.join(list_backend_names())}. Default: by file extension, or else z3.",
)
@click.option(
    "--on-unverified",
    type=click.Choice(["retry", "reject", "flag"]),
    default="retry",
    help="What to do with an answer that fails verification.",
)
@click.option(
    "--agreement", type=click.IntRange(1), default=2, help="The number of derivations that must agree."
)
@click.option("--max-proposals", type=click.IntRange(1), default=3, help="The maximum attempts with retry.")
@click.option("--any-solution", is_flag=True, help="Accept a solution that is not unique.")
@click.option("--whole-numbers", is_flag=True, help="Require an integer answer.")
@click.option(
    "--form",
    type=click.Choice(["auto", "equations", "native"]),
    default="auto",
    help="The form in which the model formalizes: plain equations or facts, or the solver's native language.",
)
@click.option(
    "--thinking/--no-thinking",
    default=None,
    help="Enable the model's reasoning mode. Default: off for a small model, or else the server's default.",
)
@click.option("--max-tokens", type=click.IntRange(1), help="The maximum tokens in each model reply.")
@click.option("--timeout", default="10s", metavar="DURATION", help="The timeout of each solver call.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def command(
    problem: str | None,
    path: str | None,
    query: str | None,
    backend: str | None,
    on_unverified: UnverifiedPolicy,
    agreement: int,
    max_proposals: int,
    any_solution: bool,
    whole_numbers: bool,
    form: FormalizationForm,
    thinking: bool | None,
    max_tokens: int | None,
    timeout: str,
    as_json: bool,
) -> None:
    """Solve a word PROBLEM or a solver program, and verify the answer.

    PROBLEM requires SYNAPSE_MODEL, and "-" reads it from standard input. A program requires no model.
    """
    if (problem is None) == (path is None):
        raise UsageError(
            'Give either a problem in quotes, as in synapse solve "Find x if 3x = 21.", or --file PATH.'
        )
    llm = None
    if path is not None:
        verifier = load_backend(backend) if backend else _detect_backend(path)
        payload: dict[str, Any] = {"source": read_text(path), "objective": query}
    else:
        verifier = load_backend(backend or "z3")
        flags = {"any_solution": any_solution or None, "whole_numbers": whole_numbers or None}
        payload = {"problem": _read_problem(problem or ""), **flags}
        if model := Settings.load().load_model():
            model = model.with_settings(thinking=thinking, max_tokens=max_tokens)
            llm = RetryingModel(model, deadline_seconds=_RETRY_SECONDS)
    _validate_query(query, payload, verifier)
    solve_coroutine = solve_request(
        payload,
        llm=llm,
        verifier=verifier,
        on_unverified=on_unverified,
        max_proposals=max_proposals,
        agreement=agreement,
        timeout_seconds=_parse_timeout(timeout),
        form=form,
    )
    if llm and sys.stderr.isatty():
        click.secho(f"Asking {escape_unprintable(llm.name)} ...", dim=True, err=True)
    try:
        result = asyncio.run(solve_coroutine)
    except ModelError as error:
        error_proof = ProofTrace(status="error", error=str(error))
        result = NeuroSymbolicResult.from_proof(error_proof, backend=verifier.name).model_dump(mode="json")
    if as_json:
        click.echo(json.dumps(result))
    else:
        _print_result(NeuroSymbolicResult.model_validate(result))
    if not result["verified"]:
        raise SystemExit(1)


def _find_backend_by_extension(path: str) -> Backend | None:
    return next(
        (backend for backend in iter_backends() if Path(path).suffix.lower() in backend.endings), None
    )


def _detect_backend(path: str) -> Backend:
    if backend := _find_backend_by_extension(path):
        return backend
    read_text(path)  # Report an unreadable file in preference to its unknown extension.
    *other_names, last_name = list_backend_names()
    raise UsageError(
        f"The extension of {path} does not identify a language. "
        f"Add --backend {', '.join(other_names)} or {last_name}."
    )


def _read_problem(argument: str) -> str:
    if argument == "-":
        return read_standard_input()
    if not re.search(r"\s", argument) and _find_backend_by_extension(argument):
        raise UsageError(f'"{argument}" looks like a file. Write --file {argument}.')
    return argument


def _validate_query(query: str | None, payload: dict[str, Any], verifier: Backend) -> None:
    if query is not None and not ("source" in payload and verifier.example_query):
        raise UsageError("--query applies only to a Prolog file. Remove it.")
    if "source" in payload and not (query or "").strip() and verifier.is_query_missing(payload["source"]):
        language, example = verifier.language.capitalize(), verifier.example_query
        raise UsageError(f'A {language} file needs a goal. Add --query, as in --query "{example}".')


def _parse_timeout(timeout: str) -> float:
    try:
        return parse_duration(timeout)
    except ValueError as error:
        raise UsageError(f"--timeout: {error}.") from None


def _print_result(result: NeuroSymbolicResult) -> None:
    if result.verified:
        multiplicity_note = " (one of several solutions)" if result.verdict == "one_of_several" else ""
        label = click.style("verified", fg="green", bold=True)
        click.echo(f"{label}: {_collapse_whitespace(result.answer)}{multiplicity_note}")
    elif result.verdict != "unverified":
        conflict = "; ".join(result.proof.unsat_core)
        detail = " (there are no others)" if result.solutions else conflict and f" These conflict: {conflict}"
        click.echo(
            f"{click.style('proved', fg='green', bold=True)}: {_collapse_whitespace(result.answer + detail)}"
        )
    else:
        click.echo(
            f"{click.style('not verified', fg='red', bold=True)}: {_collapse_whitespace(result.error or '')}"
        )
        _print_section("Unverified answer", result.answer.splitlines())
    _print_section("Explanation (not checked)", result.explanation.splitlines())
    givens = result.constraints.givens if result.constraints else ()
    _print_section("Givens", [f'{constant.value}: "{constant.source}"' for constant in givens])
    _print_section("Assumptions", [f"{constant.value}: {constant.source}" for constant in result.assumptions])
    if result.constraints:
        source = result.constraints.source.strip().expandtabs(4).splitlines()
        if len(source) > _MAX_SOURCE_LINES:
            source[_MAX_SOURCE_LINES:] = [f"... and {len(source) - _MAX_SOURCE_LINES} more lines"]
        objective = [f"objective: {result.constraints.objective}"] if result.constraints.objective else []
        attempts = f", {result.attempts} attempts" if result.attempts > 1 else ""
        _print_section(f"Constraints ({result.backend}: {result.proof.status}{attempts})", source + objective)
    if len(result.candidates) > 1:
        method_labels = {True: "by the solver", False: "by reasoning "}
        _print_section(
            "Derivations",
            [f"{method_labels[candidate.checked]}  {candidate.answer}" for candidate in result.candidates],
        )
    _print_section("Notes", list(result.proof.notes))
    if result.proof.checks:
        click.secho("\nChecks", bold=True)
    for name, check in result.proof.checks.items():
        # A user's own program can have many solutions, and any of them is an answer. A check that did not
        # pass is then shown as open.
        label, color = (
            ("open", "yellow")
            if result.verdict != "unverified" and not check
            else _CHECK_LABELS[check.passed]
        )
        click.echo(
            f"  {click.style(f'{label:6}', fg=color)}  {name:14}  {_collapse_whitespace(check.detail)}"
        )


def _print_section(title: str, lines: list[str]) -> None:
    if lines:
        click.secho(f"\n{title}", bold=True)
        click.echo("\n".join(f"  {escape_unprintable(line)}" for line in lines))


def _collapse_whitespace(text: str) -> str:
    return escape_unprintable(" ".join(text.split()))
