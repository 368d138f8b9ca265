"""Grades rulebook cases.

In the guarded variant, the model only extracts facts and the solver decides. In the unguarded variant, the
model decides by itself, with the rulebook's files in its prompt.
"""

import functools
import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from neuron_core.errors import UsageError
from neuron_core.models import Model
from neuron_core.serialization.json_values import format_excerpt, to_canonical_json
from solvers import Rulebook, RulebookError
from solvers.extraction.prompts import request_json
from solvers.formalization.model_call import Prompt
from solvers.rulebooks.decision import DecisionStatus
from solvers.rulebooks.facts import validate_facts
from solvers.rulebooks.loader import load_rules
from solvers.rulebooks.rulebook import parse_claim
from solvers.rulebooks.rules import Rules
from solvers.tabular.source import format_source
from synapse_workers.evaluation.verdict import TaskVerdict

type CaseInput = Literal["text", "facts"]
load_rules_cached = functools.cache(load_rules)

_UNGUARDED_PROMPT = (
    'Apply these rules to the case, and reply in JSON: {{"status": "decided", "needs_facts" or "conflict", '
    '"values": {{{values}}}, "missing": the names of the facts still needed, "claim": "valid", "invalid" or '
    '"depends" if there is a claim}}.\n\n{files}'
)


class ExpectedDecision(BaseModel):
    """The fields of a `Decision` that a case checks. A field that is None is not checked."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    status: DecisionStatus | None = None
    values: dict[str, Any] | None = None
    missing: list[str] | None = None
    claim: Literal["valid", "invalid", "depends"] | None = None


class RulebookCase(BaseModel):
    """One input to a rulebook, with the expected decision.

    Attributes:
        id: The case's name in the report.
        rulebook: The path of the rulebook's file.
        text: A text to extract facts from.
        facts: Facts that are given directly.
        claim: A condition to verify.
        expect: The expected decision.
        answer: Shorthand for `expect.values`. It can be a bare value if the rulebook decides only one.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: str = ""
    rulebook: Path
    text: str | None = None
    facts: dict[str, Any] = {}
    claim: str | None = None
    expect: ExpectedDecision = ExpectedDecision()
    answer: Any = None

    @property
    def rules(self) -> Rules:
        """The parsed rulebook, which is loaded once for each path."""
        return load_rules_cached(self.rulebook)

    @property
    def expected(self) -> dict[str, Any]:
        """The decision fields to check, from `expect` and `answer`."""
        fields, [first_name, *other_names] = self.expect.model_dump(exclude_none=True), self.rules.decides
        if self.answer is not None:
            is_keyed_by_name = isinstance(self.answer, dict) and (other_names or first_name in self.answer)
            fields["values"] = self.answer if is_keyed_by_name else {first_name: self.answer}
        return fields

    @model_validator(mode="after")
    def _validate_against_rulebook(self) -> Self:
        rules = self.rules
        try:
            validate_facts(rules, self.facts)
            parse_claim(rules, self.claim)
        except UsageError as error:
            raise ValueError(str(error).rstrip(".")) from None
        if not self.expected:
            raise ValueError('the case has no "answer" or "expect"')
        if unknown_names := self.expected.get("values", {}).keys() - set(rules.decides):
            raise ValueError(
                f'the rulebook decides {", ".join(rules.decides)}, and not "{min(unknown_names)}"'
            )
        return self

    def restrict_input(self, case_input: CaseInput | None) -> Self:
        """Return a copy with only the text or only the facts, or this case if `case_input` is None.

        With "text", the copy keeps the facts that the rulebook never extracts from a text.
        """
        non_extractable_facts = {
            name: value for name, value in self.facts.items() if not self.rules.facts[name].extraction_method
        }
        return (
            self.model_copy(
                update={"facts": non_extractable_facts} if case_input == "text" else {"text": None}
            )
            if case_input
            else self
        )


def build_column_schema(rules: Rules) -> dict[str, Any]:
    """Build the JSON Schema that types the columns, such as `facts.months`, of a sheet of cases for
    `rules`.
    """
    facts = {"type": "object", "properties": {name: fact.schema for name, fact in rules.facts.items()}}
    value = {"type": ["number", "boolean", "string"]}
    values = {"type": "object", "properties": dict.fromkeys(rules.decides, value)}
    expect = {"status": {}, "claim": {}, "values": values, "missing": {"type": "array"}}
    answer = {"type": [*value["type"], "object"], "properties": values["properties"]}
    typed_columns = {"facts": facts, "answer": answer, "expect": {"type": "object", "properties": expect}}
    return {"properties": {"id": {}, "text": {}, "claim": {}, **typed_columns}}


async def grade_guarded(case: RulebookCase, model: Model | None) -> TaskVerdict:
    """Decide `case` with its rulebook, and grade the decision. `model` extracts facts from its text."""
    try:
        decision = await Rulebook(case.rules).decide(case.text, llm=model, facts=case.facts, claim=case.claim)
    except RulebookError as error:
        return TaskVerdict(grade="abstained", answer=str(error))
    return _grade_decision(case, decision.model_dump(mode="json"))


async def grade_unguarded(case: RulebookCase, model: Model) -> TaskVerdict:
    """Ask `model` to decide `case` from the text of the rulebook, and grade its reply."""
    files = "\n\n".join(
        f"{Path(name).name}:\n{format_source(text)}" for name, text in case.rules.files.items()
    )
    instruction = _UNGUARDED_PROMPT.format(
        values=", ".join(f'"{name}": ...' for name in case.rules.decides), files=files
    )
    parts = {"Text": case.text, "Facts": case.facts and json.dumps(case.facts), "Claim": case.claim}
    question = "\n".join(f"{label}: {part}" for label, part in parts.items() if part) or "Nothing is known."
    reply = await request_json(model, Prompt(instruction, question, schema={"type": "object"}))
    return _grade_decision(case, {"status": "decided", **reply} if reply else {"status": "needs_facts"})


def _grade_decision(case: RulebookCase, result: dict[str, Any]) -> TaskVerdict:
    """Grade `result`. A request for more facts is an abstention, unless another request was expected."""

    def field_matches(field: str, expected: Any) -> bool:
        actual = result.get(field)
        if field == "values" and isinstance(actual, dict):
            actual = {name: actual.get(name) for name in expected}
        if field == "missing" and isinstance(actual, list):
            actual, expected = sorted(map(str, actual)), sorted(expected)
        return to_canonical_json(actual) == to_canonical_json(expected)

    answer_text = format_excerpt(
        {key: result[key] for key in ExpectedDecision.model_fields if result.get(key)}, 500
    )
    if all(field_matches(field, expected) for field, expected in case.expected.items()):
        return TaskVerdict(grade="right", answer=answer_text)
    requests_facts = result["status"] == "needs_facts" and result.get("claim") in (
        None,
        "depends",
        case.expect.claim,
    )
    expects_fact_request = case.expect.status == "needs_facts" or case.expect.missing is not None
    return TaskVerdict(
        grade="abstained" if requests_facts and not expects_fact_request else "wrong", answer=answer_text
    )
