"""`synapse decide`: applies a rulebook to one case, and prints the decision with its reasons.

The exit status is 1 unless the case is decided and the claim, if there is one, is valid.
"""

import asyncio
import json
import os
from typing import Any

import click

from neuron_core.error_text import escape_unprintable
from neuron_core.errors import UsageError
from neuron_core.models import RetryingModel
from neuron_core.serialization.json_values import format_excerpt
from neuron_core.text_files import read_standard_input, read_text
from synapse_workers.settings import Settings
lazy from solvers import Decision, Rulebook
lazy from solvers.tabular.json_records import parse_json

_RETRY_SECONDS = 15
_STATUS_COLORS = {"decided": "green", "valid": "green", "conflict": "red", "invalid": "red"}


@click.command("decide")
@click.argument("source", metavar="RULEBOOK")
@click.argument("text", required=False)
@click.option("--file", "path", metavar="PATH", help="Read the text from this file.")
@click.option("--facts", metavar="JSON", help="Known facts, or @FILE. They override the facts in the text.")
@click.option("--claim", metavar="CONDITION", help='A statement to verify, such as "refund == 40".')
@click.option("--json", "as_json", is_flag=True, help="Print the decision as one JSON object.")
def command(
    source: str, text: str | None, path: str | None, facts: str | None, claim: str | None, as_json: bool
) -> None:
    """Apply RULEBOOK to the given facts and to those that a model extracts from TEXT.

    TEXT requires SYNAPSE_MODEL, and "-" reads it from standard input. --facts alone requires no model.
    """
    rulebook, given_facts, text = Rulebook.load(source), _read_facts(facts), _read_case_text(text, path)
    model = Settings.load().load_model() if text else None
    llm = RetryingModel(model, deadline_seconds=_RETRY_SECONDS) if model else None
    decision = asyncio.run(rulebook.decide(text, llm=llm, facts=given_facts, claim=claim))
    if as_json:
        click.echo(json.dumps(decision.model_dump(mode="json")))
    else:
        _print_decision(decision)
    if decision.status != "decided" or decision.claim not in (None, "valid"):
        raise SystemExit(1)


def _read_facts(option_value: str | None) -> Any:
    if option_value is None:
        return {}
    try:
        return parse_json(read_text(option_value[1:]) if option_value.startswith("@") else option_value)
    except ValueError as error:
        hint = (
            f"For a file, write @{option_value}"
            if os.path.isfile(option_value)
            else """Write '{"name": 1}'"""
        )
        raise UsageError(escape_unprintable(f"--facts: {str(error).rstrip('.')}. {hint}.")) from None


def _read_case_text(text: str | None, path: str | None) -> str | None:
    if text is not None and path is not None:
        raise UsageError("Give either a text in quotes or --file PATH, not both.")
    if "-" in (text, path):
        return read_standard_input()
    if text and os.path.isfile(text):
        raise UsageError(escape_unprintable(f'"{text}" is a file. Write --file {text}.'))
    return text if path is None else read_text(path)


def _print_decision(decision: Decision) -> None:
    values = ", ".join(f"{name} = {format_excerpt(value, 2000)}" for name, value in decision.values.items())
    _print_headline(
        decision.status, values or ", ".join(decision.missing or decision.conflict) or "no facts fit"
    )
    if decision.claim:
        claim_subject = (
            f"the claim, on {', '.join(decision.claim_missing)}" if decision.claim_missing else "the claim"
        )
        _print_headline(decision.claim, claim_subject)
        for claim_result, case in decision.claim_cases.items():
            click.echo(escape_unprintable(f"  {claim_result} with {format_excerpt(case, 2000)}"))
    questions = zip(decision.missing, decision.questions, strict=True)
    _print_section("Questions", [f"{name}: {question}" for name, question in questions])
    _print_section("Because", [reason.says for reason in decision.because])
    explained_names = {reason.name for reason in decision.because}
    extracted_facts = (
        (name, fact) for name, fact in decision.facts.items() if fact.quote and name not in explained_names
    )
    _print_section(
        "Read",
        [
            f"{name} is {format_excerpt(fact.value)}, {fact.source} from {format_excerpt(fact.quote)}"
            for name, fact in extracted_facts
        ],
    )


def _print_headline(status: str, detail: str) -> None:
    label = click.style(status.replace("_", " "), fg=_STATUS_COLORS.get(status, "yellow"), bold=True)
    click.echo(f"{label}: {escape_unprintable(detail)}")


def _print_section(title: str, lines: list[str]) -> None:
    if lines:
        click.secho(f"\n{title}", bold=True)
        click.echo("\n".join(f"  {escape_unprintable(line)}" for line in lines))
