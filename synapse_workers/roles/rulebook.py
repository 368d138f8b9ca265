"""The handler of a rulebook role (`rulebook = ...`), which decides a case from facts.

A model extracts facts from text in the `llm` pool, and the solver decides in the `solver` pool. The step
moves between the two, and `StoredCalls` keeps it from repeating a finished call.
"""

from neuron_core import RunEvent
from neuron_core.conditions import EvaluationError, parse_expression
from neuron_core.serialization.json_values import format_excerpt, to_canonical_json
from synapse_workers.payloads import Payload
from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.context import StepContext
from synapse_workers.step_control import WorkResult
from synapse_workers.workflow.definition import RulebookConfig
from synapse_workers.workflow.role_specs.rulebook import get_rulebook_config
lazy from solvers.rulebooks.decision import Decision
lazy from solvers.rulebooks.facts import find_fact_errors
lazy from solvers.rulebooks.rulebook import (
    KnownFacts,
    build_schema_conflict,
    decide_from_facts,
    extract_and_decide,
)
lazy from synapse_workers.roles.stored_calls import StoredCalls


class RulebookHandler(RoleHandler):
    """Returns the rulebook's decision as the output, and the decision's status as the outcome."""

    is_inline = False

    async def run_work(self, context: StepContext) -> WorkResult:
        config, payload, calls = get_rulebook_config(self.role), context.payload, StoredCalls(self, context)
        rules, text, input_facts = config.rules, extract_text(config, payload), extract_facts(config, payload)

        async def decide_once(known_facts: KnownFacts) -> Decision:
            async def run_solver(_call_id: str) -> Payload:
                context.move_to_pool("solver")
                with context.trace_solver_job("rulebook"):
                    return {"decision": (await decide_from_facts(rules, known_facts)).model_dump(mode="json")}

            request_key = to_canonical_json(
                {name: fact.model_dump(mode="json") for name, fact in known_facts.items()}
            )
            event_data = await calls.call_once("weighed", request_key, run_solver)
            return Decision.model_validate(event_data["decision"])

        if text and not any(event.type == "text_read" for event in context.events_since_retry):
            await context.host.record(RunEvent(type="text_read", data={"text": text}))
        # The checker cannot prove that every payload has valid facts. An invalid fact therefore gives the
        # outcome `conflict`, which must have a route, instead of failing the step.
        if fact_errors := find_fact_errors(rules, input_facts):
            decision = build_schema_conflict(input_facts, fact_errors)
        else:
            decision = await extract_and_decide(rules, text, input_facts, calls.get_model, decide_once)
        return WorkResult(decision.status, decision.model_dump(mode="json"), _describe_reason(decision))


def extract_text(config: RulebookConfig, payload: Payload) -> str | None:
    """Evaluate `config.text` on `payload`, and return the text to extract facts from, if any.

    Raises:
        EvaluationError: If the expression fails, or its value is neither a string nor null.
    """
    text = parse_expression(config.text).evaluate(payload) if config.text else None
    if not isinstance(text, str | None):
        raise EvaluationError(f"a rulebook reads text, but {config.text} is {format_excerpt(text, 80)}.")
    return text


def extract_facts(config: RulebookConfig, payload: Payload) -> Payload:
    """Return the facts that `payload` states directly, ignoring fields that the rulebook does not declare.

    They come from `config.facts`, or from the payload's own fields if neither `facts` nor `text` is set.

    Raises:
        EvaluationError: If the expression fails, or its value is neither an object nor null.
    """
    record = (
        parse_expression(config.facts).evaluate(payload) if config.facts else None if config.text else payload
    )
    if not isinstance(record, dict | None):
        raise EvaluationError(
            f"a rulebook's facts are an object, but {config.facts} is {format_excerpt(record, 80)}."
        )
    return {name: value for name, value in (record or {}).items() if name in config.rules.facts}


def _describe_reason(decision: Decision) -> str:
    if decision.status == "conflict":
        return "; ".join(reason.says for reason in decision.because)
    return f"it lacks {', '.join(decision.missing)}" if decision.missing else ""
