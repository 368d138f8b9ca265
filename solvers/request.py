"""The JSON interface to a solve, shared by the command `synapse solve` and by `solve` roles."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from neuron_core.errors import UsageError
from solvers.agent import NeuroSymbolicAgent, UnverifiedPolicy
from solvers.answer_text.formatting import format_exact_answer, format_refutation
from solvers.backends import Backend
from solvers.formalization.extractor import FormalizationForm
from solvers.formalization.model_call import TextGenerator
from solvers.proof import ConstraintSet
from solvers.result import NeuroSymbolicResult, VerificationFailure


async def solve_request(
    payload: Mapping[str, Any],
    *,
    llm: TextGenerator | None,
    verifier: Backend,
    on_unverified: UnverifiedPolicy = "retry",
    max_proposals: int = 3,
    agreement: int = 2,
    timeout_seconds: float = 10,
    form: FormalizationForm = "auto",
) -> dict[str, Any]:
    """Solve the problem or the program in `payload`.

    The arguments that are not listed here are those of `NeuroSymbolicAgent`.

    Args:
        payload: Either `problem`, with optional `any_solution` and `whole_numbers`, or `source`, with
            optional `language`, `objective` and `asked`.
        llm: The model. Only a `problem` needs one.
        verifier: The solver backend.
        on_unverified: As for the agent, except that "reject" does not raise: it returns an unverified result
            with an empty `answer`.

    Returns:
        The `NeuroSymbolicResult` as JSON data.

    Raises:
        UsageError: `payload` is invalid, or it has a `problem` and `llm` is None.
        ModelError: A model call failed. It is not retried here, because the caller decides how to wait.
    """
    if payload.get("source") is not None:
        result = await _solve_program(payload, verifier, timeout_seconds)
    elif "problem" not in payload:
        raise UsageError(
            f'The payload of a solve must have "problem" or "source", but its keys are {list(payload)}.'
        )
    elif llm is None:
        raise UsageError(
            "A problem in words needs a model. Set SYNAPSE_MODEL, such as ollama:qwen2.5:7b, "
            "or give a solver's program instead."
        )
    else:
        agent = NeuroSymbolicAgent(
            llm,
            verifier,
            on_unverified=on_unverified,
            max_proposals=max_proposals,
            timeout_seconds=timeout_seconds,
            agreement=agreement,
            form=form,
            retry_seconds=0,
        )
        flags = {name: payload.get(name) for name in ("any_solution", "whole_numbers")}
        try:
            result = await agent.solve(payload["problem"], **flags)
        except VerificationFailure as failure:
            result = failure.result
    if on_unverified == "reject" and result.verdict == "unverified":
        result = result.model_copy(update={"answer": ""})
    return result.model_dump(mode="json")


async def _solve_program(
    payload: Mapping[str, Any], verifier: Backend, timeout_seconds: float
) -> NeuroSymbolicResult:
    fields = {
        name: payload[name]
        for name in ("language", "source", "objective", "asked")
        if payload.get(name) is not None
    }
    try:
        constraints = ConstraintSet.model_validate({"language": verifier.language} | fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UsageError(
            f'The field "{first_error["loc"][0]}" of a solve is invalid: {first_error["msg"]}.'
        ) from None
    proof = await verifier.solve(constraints, timeout_seconds=timeout_seconds)
    if proof.status == "unsat" and proof.checks.get("refuted"):
        # The caller supplied the program, so "unsat" needs no corroboration by a model's reasoning.
        result_fields = {"answer": format_refutation(constraints), "verdict": "no_solution"}
        return NeuroSymbolicResult.from_proof(
            proof, backend=verifier.name, constraints=constraints, **result_fields
        )
    answer = format_exact_answer(proof) if proof.status == "sat" else ""
    if proof.is_verified:
        proof = await verifier.verify(constraints, answer, proof, timeout_seconds=timeout_seconds)
    return NeuroSymbolicResult.from_proof(
        proof, answer=answer, backend=verifier.name, constraints=constraints
    )
