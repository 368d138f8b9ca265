"""The public `Rulebook` class, and the loop that alternates between deciding and extracting facts."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Self

from neuron_core.conditions import Expression, parse_expression
from neuron_core.error_text import escape_unprintable
from neuron_core.errors import UsageError
from solvers.extraction.classifier import classify_fact
from solvers.extraction.facts import KnownFact
from solvers.extraction.span_extractor import extract_facts
from solvers.formalization.model_call import TextGenerator
from solvers.proof import ProofTrace
from solvers.rulebooks import programs, solver
from solvers.rulebooks.decision import Decision, Reason
from solvers.rulebooks.facts import validate_facts
from solvers.rulebooks.loader import find_name_errors, find_type_mismatches, load_rules
from solvers.rulebooks.normalizer import normalize_expression
from solvers.rulebooks.rules import FactValues, Rules
from solvers.rulebooks.type_inference import TypeInference

type KnownFacts = dict[str, KnownFact]


class Rulebook:
    """A loaded rulebook. It is stateless, so any number of decisions may use it concurrently."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load the rulebook in the TOML or DMN file at `path`.

        Raises:
            UsageError: If the rulebook is invalid. The message has the file and line of each error.
        """
        return cls(load_rules(path))

    async def decide(
        self,
        text: str | None = None,
        *,
        llm: TextGenerator | None = None,
        facts: Mapping[str, Any] | None = None,
        claim: str | None = None,
    ) -> Decision:
        """Make a decision from given facts, and from facts that a model extracts from a text.

        Args:
            text: The text to extract facts from. A fact is extracted only while it can change the result.
            llm: The model that reads `text`. It is needed only if a fact must be extracted.
            facts: The values of the facts that are already known, by name.
            claim: A condition to evaluate as well, such as `refund > 100`.

        Returns:
            The decision, whose `status` says whether it has values, needs more facts, or found a conflict.

        Raises:
            UsageError: If an argument is invalid.
            RulebookError: If the rules fail on these facts.
            ModelError: If the model cannot be reached.
        """
        rules, condition = self._rules, parse_claim(self._rules, claim)

        async def get_model() -> TextGenerator:
            if llm is None:
                raise UsageError(
                    "Reading a text needs a model. Set SYNAPSE_MODEL, such as ollama:qwen2.5:7b, "
                    "or from Python pass llm. Given facts need none."
                )
            return llm

        return await extract_and_decide(
            rules,
            text,
            facts,
            get_model,
            lambda known_facts: decide_from_facts(rules, known_facts, condition),
        )


async def decide_from_facts(
    rules: Rules, known_facts: KnownFacts, claim: Expression | None = None
) -> Decision:
    """Decide `rules` and `claim` from `known_facts`, without a model. The solver runs off the event loop."""
    decision = await asyncio.to_thread(solver.compute_decision, rules, known_facts, claim)
    if rules.program and decision.status == "needs_facts" and not decision.missing:
        return await programs.decide_with_program(rules, rules.program, decision, claim)
    return decision


def build_schema_conflict(given_facts: FactValues, errors: Mapping[str, str]) -> Decision:
    """Return a `conflict` decision for `given_facts` that have schema `errors`, by fact name."""
    return Decision(
        status="conflict",
        facts={name: KnownFact(value=value) for name, value in given_facts.items() if value is not None},
        conflict=list(errors),
        because=[
            Reason(kind="fact", name=fact_name, value=given_facts[fact_name], says=message)
            for fact_name, message in errors.items()
        ],
        proof=ProofTrace(status="unsat", backend="interpreter", error="A given fact violates its schema."),
    )


async def extract_and_decide(
    rules: Rules,
    text: object,
    given_facts: object,
    get_model: Callable[[], Awaitable[TextGenerator]],
    decide: Callable[[KnownFacts], Awaitable[Decision]],
) -> Decision:
    """Decide again after each extraction, so that the model is never asked for a fact that cannot matter.

    Args:
        rules: The rulebook.
        text: The text to extract facts from, or None.
        given_facts: A mapping of the facts that are already known, or None.
        get_model: Returns the model. It is called at most once, before the first extraction.
        decide: Makes a decision from the facts that are known so far.

    Returns:
        The last decision.

    Raises:
        UsageError: If `text` is not a string, or `given_facts` is invalid.
    """
    if not isinstance(text, str | None):
        raise UsageError(f"the text argument must be a string, not {type(text).__name__}.")
    known_facts = {
        name: KnownFact(value=value)
        for name, value in validate_facts(rules, {} if given_facts is None else given_facts).items()
    }
    decision = await decide(known_facts)
    pending_facts = (
        [fact for fact in rules.facts.values() if fact.extraction_method] if text and text.strip() else []
    )
    llm = None
    while text and (
        needed_facts := [
            pending_fact
            for pending_fact in pending_facts
            if pending_fact.name in (*decision.missing, *decision.claim_missing)
        ]
    ):
        llm = llm or await get_model()
        # Extract copied facts first: one request covers all of them, and code can verify the reply.
        if batch := [fact for fact in needed_facts if fact.extraction_method == "copied"]:
            extracted_facts = await extract_facts(llm, text, batch)
        else:
            batch, classified_fact = needed_facts[:1], await classify_fact(llm, text, needed_facts[0])
            extracted_facts = {needed_facts[0].name: classified_fact} if classified_fact else {}
        pending_facts = [fact for fact in pending_facts if fact not in batch]
        if extracted_facts:
            known_facts = known_facts | extracted_facts
            decision = await decide(known_facts)
    return decision


def parse_claim(rules: Rules, claim: str | None) -> Expression | None:
    """Parse, check and normalize `claim` as a condition on `rules`. Return None if `claim` is None.

    Raises:
        UsageError: If `claim` has a syntax error, an unknown name, or a type or case mismatch.
    """
    if claim is None:
        return None
    condition = parse_expression(claim)
    for message, _ in find_name_errors(
        condition, {*rules.facts, *rules.tables, *rules.definitions, *rules.decides}
    ):
        raise UsageError(escape_unprintable(f"in the claim, {message}"))
    type_inference = TypeInference(rules)
    for message in (
        *find_type_mismatches(condition, rules, type_inference),
        *_find_case_mismatches(condition, type_inference),
    ):
        raise UsageError(escape_unprintable(f"in the claim, {message}"))
    return normalize_expression(condition, type_inference)


def _find_case_mismatches(claim: Expression, type_inference: TypeInference) -> Iterator[str]:
    """Yield a message for each literal that differs from an option only in case.

    Other non-options are allowed.
    """
    for operator, subject, other in type_inference.find_comparisons(claim.tree):
        options_by_casefold = {
            option.casefold(): option for option in subject.options if isinstance(option, str)
        }
        for text in other.options if operator in ("==", "in") and subject.name and not other.name else ():
            if text not in subject.options and (
                intended_option := options_by_casefold.get(str(text).casefold())
            ):
                yield f'"{subject.name}" is never "{text}". Did you mean "{intended_option}"?'
