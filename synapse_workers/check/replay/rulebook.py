"""Counterexample replay of a rulebook role. The real rules decide on a model's assumed readings."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from solvers.extraction.facts import KnownFact, find_value_error
from solvers.rulebooks.decision import Decision
from solvers.rulebooks.facts import find_fact_errors, validate_facts
from solvers.rulebooks.rulebook import KnownFacts, build_schema_conflict, decide_from_facts
from solvers.rulebooks.rules import RulebookError, Rules
from solvers.rulebooks.smt_encoder import concretize_fact
from solvers.smt.terms import UnprovableError
from synapse_workers.check.encoding.roles.rulebook import RulebookEncoder
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.roles.rulebook import extract_facts, extract_text
from synapse_workers.step_control import WorkResult


def replay_rulebook(step: ReplayStep, encoder: RulebookEncoder) -> WorkResult:
    """Return the decision of the rulebook of `encoder` on the payload of `step`.

    Raises:
        StepFailedError: `text`, `facts` or the rules fail on this payload.
        UnprovableError: A reading in the solver's assignment is not a valid value of its fact.
    """
    config = encoder.config
    with step.evaluating_at(("rulebook", "text")):
        text = extract_text(config, step.payload)
    with step.evaluating_at(("rulebook", "facts")):
        given_facts = extract_facts(config, step.payload)
    if fact_errors := find_fact_errors(config.rules, given_facts):
        decision = build_schema_conflict(given_facts, fact_errors)
    else:
        try:
            decision = _decide_with_readings(step, encoder, given_facts, text or "")
        except RulebookError as error:
            raise step.record_failure(None, str(error)) from None
    output = decision.model_dump(mode="json")
    step.decision = {"status": decision.status, "values": output["values"]}
    step.notes += [f"it decides {encode_json(output['values'])}"] if decision.values else []
    return WorkResult(decision.status, output)


def _decide_with_readings(
    step: ReplayStep, encoder: RulebookEncoder, given_facts: Payload, text: str
) -> Decision:
    """Decide, and add the assumed readings of missing facts in the order in which a run asks for them."""
    assert encoder.decision
    rules, facts = encoder.config.rules, encoder.decision.facts
    known_facts = {name: KnownFact(value=value) for name, value in validate_facts(rules, given_facts).items()}
    readings = {name: fact.reading for name, fact in facts.items() if fact.reading and text.strip()}
    decision, read_values = _decide(rules, known_facts), {}
    while needed_names := [name for name in readings if name in decision.missing]:
        step.is_input_determined = False
        copied_names = [name for name in needed_names if rules.facts[name].extraction_method == "copied"]
        for name in copied_names or needed_names[:1]:
            reading, fact = readings.pop(name), rules.facts[name]
            if step.assignment[reading.is_found] and fact.extraction_method:
                read_values[name] = value = concretize_fact(reading.value, step.assignment)
                if find_value_error(fact, value):
                    raise UnprovableError(f'the counterexample has an invalid value for the fact "{name}"')
                known_facts[name] = KnownFact(
                    value=value, source=fact.extraction_method, quote=text, span=(0, len(text))
                )
        if known_facts != decision.facts:
            decision = _decide(rules, known_facts)
    step.notes += [f"the model reads {encode_json(read_values)}"] if read_values else []
    return decision


def _decide(rules: Rules, known_facts: KnownFacts) -> Decision:
    # Use another thread, since the calling thread may be running an event loop.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, decide_from_facts(rules, known_facts)).result()
