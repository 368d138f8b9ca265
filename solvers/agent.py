"""The neuro-symbolic agent: a model formalizes a problem, a solver solves it, and checks verify the answer.

A derivation is one independent attempt at the problem: either a program that a solver solves, or the model's
step-by-step reasoning. The agent runs derivations in rounds until enough of them agree (self-consistency
voting), and sends the error of each failed program back to the model.
"""

import asyncio
import math
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from typing import Any, Literal, get_args

from neuron_core.errors import UsageError
from neuron_core.models.base import Model
from neuron_core.models.retry import RetryingModel
from solvers.answer_text.answer_match import has_wrong_value
from solvers.backends import Backend, get_language_backend, load_backend
from solvers.errors import ProgramRejectedError
from solvers.formalization import prompts
from solvers.formalization.extractor import (
    ConstraintExtractor,
    FormalizationForm,
    has_formalization,
    parse_json_reply,
)
from solvers.formalization.model_call import TextGenerator, request_reply
from solvers.problem_statement import ProblemStatement
from solvers.proof import ConstraintSet, ProofTrace
from solvers.result import CandidateAnswer, NeuroSymbolicResult, VerificationFailure, describe_failure
from solvers.verification.agreement import AgreementChecker, VoteTally
from solvers.verification.conclusions import ConclusionParser, extract_conclusion
from solvers.verification.derivations import FormalDerivation, ReasonedDerivation
from solvers.verification.pipeline import solve_and_verify

UnverifiedPolicy = Literal["retry", "reject", "flag"]

MAX_PROBLEM_CHARACTERS = 50_000
_MAX_FEEDBACK_CHARACTERS = 2_000


class NeuroSymbolicAgent:
    """Solves problems that are stated in natural language, and verifies the answers.

    An agent keeps no state between problems, so it can solve many concurrently, from any event loop.
    """

    def __init__(
        self,
        llm: TextGenerator,
        verifier: Backend | None = None,
        *,
        on_unverified: UnverifiedPolicy = "retry",
        max_proposals: int = 3,
        timeout_seconds: float = 10,
        agreement: int = 1,
        form: FormalizationForm = "auto",
        retry_seconds: float = 15,
    ) -> None:
        """Configure the agent.

        Args:
            llm: A Synapse model, or any object with `async generate(prompt)`.
            verifier: The solver backend. The default is Z3.
            on_unverified: What follows a failed check: "retry" starts another round, "reject" raises
                `VerificationFailure`, and "flag" returns the unverified result.
            max_proposals: The maximum number of rounds under "retry".
            timeout_seconds: The time limit of each solver call.
            agreement: The number of independent derivations that must reach the same values.
            form: The formalization to request. See `ConstraintExtractor`.
            retry_seconds: How long to retry a Synapse model after a rate limit or an outage. 0 disables
                retries.

        Raises:
            UsageError: An argument has an invalid type or value.
        """
        if on_unverified not in get_args(UnverifiedPolicy):
            raise UsageError(f'on_unverified must be "retry", "reject" or "flag", but is {on_unverified!r}.')
        for name, count in (("max_proposals", max_proposals), ("agreement", agreement)):
            if not isinstance(count, int) or count < 1:
                raise UsageError(f"{name} must be an integer of at least 1, but is {count!r}.")
        if not 0 < timeout_seconds < math.inf:
            raise UsageError(f"timeout_seconds must be a finite number above 0, but is {timeout_seconds}.")
        if isinstance(verifier, type | str):
            raise UsageError(
                f"verifier must be a backend instance, such as Z3Backend(), but is {verifier!r}."
            )
        needs_retry_wrapper = retry_seconds and isinstance(llm, Model) and not isinstance(llm, RetryingModel)
        self.llm = (
            RetryingModel(llm, deadline_seconds=retry_seconds)
            if needs_retry_wrapper and isinstance(llm, Model)
            else llm
        )
        self.verifier = verifier or load_backend("z3")
        self.extractor = ConstraintExtractor(self.llm, form=form)
        self.on_unverified = on_unverified
        self.max_proposals = max_proposals
        self.timeout_seconds = timeout_seconds
        self.agreement = agreement

    async def solve(
        self, problem: str, *, any_solution: bool | None = None, whole_numbers: bool | None = None
    ) -> NeuroSymbolicResult:
        """Solve `problem` and verify the answer.

        Args:
            problem: The problem, in natural language.
            any_solution: Whether to accept values that the constraints do not determine uniquely. By default,
                only if the problem explicitly asks for any solution.
            whole_numbers: Whether the values must be integers. By default, only if the problem explicitly
                asks for integers.

        Returns:
            The answer with its proof. It may be unverified, unless `on_unverified` is "reject".

        Raises:
            UsageError: `problem` is empty or too long, or a flag is not a boolean.
            VerificationFailure: The result is not verified, and `on_unverified` is "reject".
            ModelError: A model call failed, and its retries are exhausted.
        """
        if not isinstance(problem, str) or not problem.strip():
            raise UsageError(f"problem must be a non-empty string, but is {problem!r:.80}.")
        if len(problem) > MAX_PROBLEM_CHARACTERS:
            raise UsageError(
                f"problem has {len(problem):,} characters, but the limit is {MAX_PROBLEM_CHARACTERS:,}."
            )
        for name, flag in (("any_solution", any_solution), ("whole_numbers", whole_numbers)):
            if not isinstance(flag, bool | None):
                raise UsageError(f'"{name}" must be true or false, but is {flag!r:.80}.')
        text = problem.strip().encode(errors="replace").decode()
        result = await _SolveSession(self, ProblemStatement(text, any_solution, whole_numbers)).run_rounds()
        if not result.verified and self.on_unverified == "reject":
            raise VerificationFailure(result)
        return result


class _SolveSession:
    """The state of the derivations of one problem.

    The same replies always lead to the same model and solver calls, so a workflow step can replay a session
    from its stored calls.
    """

    def __init__(self, agent: NeuroSymbolicAgent, statement: ProblemStatement) -> None:
        self._agent = agent
        self._language_backend = get_language_backend(agent.verifier)
        self._statement, self._problem = statement, statement.problem
        self._agreement_checker = AgreementChecker(
            statement.problem, self._language_backend, self._solve_constraints
        )
        self._is_retry_enabled = agent.on_unverified == "retry"
        self._attempt_count = 0
        self._program_request_count = self._reasoning_request_count = 0
        self._solved_programs: list[FormalDerivation] = []
        self._conclusions: list[str] = []
        self._failed_programs: list[FormalDerivation] = []

    async def run_rounds(self) -> NeuroSymbolicResult:
        """Run rounds of derivations until enough agree or no retry remains, and return the result."""
        required_votes = self._agent.agreement
        tally: VoteTally | None = None
        while True:
            self._attempt_count += 1
            await self._run_derivations(
                required_votes
                if self._attempt_count == 1
                else max(required_votes - self._count_votes(tally), 1)
            )
            await self._accept_corroborated_failures()
            tally = (
                await self._agreement_checker.tally_votes(self._solved_programs, self._conclusions)
                if self._solved_programs
                else None
            )
            if tally and tally.vote_count >= required_votes and not tally.is_contested:
                return await self._build_agreed_result(tally)
            if not self._can_retry():
                return self._build_unverified_result(tally)

    def _count_votes(self, tally: VoteTally | None) -> int:
        return tally.vote_count if tally else len(self._conclusions)

    def _can_retry(self) -> bool:
        return self._is_retry_enabled and self._attempt_count < self._agent.max_proposals

    async def _run_derivations(self, count: int) -> None:
        """Run `count` derivations concurrently: retries of failed programs, then each kind in turn."""
        program_count, reasoning_count = len(self._solved_programs), len(self._conclusions)
        failed_programs, self._failed_programs = self._failed_programs[:count], []
        pending: list[Awaitable[FormalDerivation | ReasonedDerivation]] = []
        for _ in range(count):
            if failed_programs or program_count <= reasoning_count:
                pending.append(
                    self._derive_by_program(
                        self._program_request_count, failed_programs.pop() if failed_programs else None
                    )
                )
                self._program_request_count += 1
                program_count += 1
            else:
                pending.append(self._derive_by_reasoning(self._reasoning_request_count))
                self._reasoning_request_count += 1
                reasoning_count += 1
        for derivation in await _gather_derivations(pending):
            if isinstance(derivation, FormalDerivation):
                programs = self._solved_programs if derivation.proof.is_verified else self._failed_programs
                programs.append(derivation)
            elif derivation.conclusion:
                self._conclusions.append(derivation.conclusion)

    async def _accept_corroborated_failures(self) -> None:
        """Accept each failed program whose result a reasoned conclusion confirms.

        No solution, or several, usually indicates an incorrect program, so such a result needs corroboration.
        """
        for derivation in list(self._failed_programs):
            for conclusion in self._conclusions:
                if corroborated := await self._agreement_checker.corroborate(derivation, conclusion):
                    self._failed_programs.remove(derivation)
                    self._solved_programs.append(corroborated)
                    break

    async def _derive_by_program(
        self, variant: int, failed_program: FormalDerivation | None
    ) -> FormalDerivation:
        feedback = (
            describe_failure(failed_program.proof)[:_MAX_FEEDBACK_CHARACTERS] if failed_program else None
        )
        try:
            constraints = await self._agent.extractor.extract(
                self._problem,
                self._language_backend,
                previous_error=feedback,
                variant=variant,
                whole_numbers=self._statement.whole_numbers,
            )
        except ProgramRejectedError as error:
            return FormalDerivation(
                None, ProofTrace(status="error", error=str(error), backend=self._agent.verifier.name)
            )
        return await solve_and_verify(
            self._statement, constraints, self._language_backend, self._solve_constraints
        )

    async def _derive_by_reasoning(self, variant: int) -> FormalDerivation | ReasonedDerivation:
        """Request step-by-step reasoning. If the reply contains a program instead, solve that."""
        try:
            reply = await request_reply(
                self._agent.llm, prompts.build_reasoning_prompt(self._problem, variant)
            )
            constraints = parse_json_reply(
                reply, self._problem, self._language_backend, self._statement.whole_numbers
            )
        except ProgramRejectedError:
            return ReasonedDerivation("")
        if constraints is None:
            return ReasonedDerivation(extract_conclusion(reply, self._problem))
        return await solve_and_verify(
            self._statement, constraints, self._language_backend, self._solve_constraints
        )

    async def _solve_constraints(self, constraints: ConstraintSet) -> ProofTrace:
        return await self._agent.verifier.solve(constraints, timeout_seconds=self._agent.timeout_seconds)

    async def _verify_answer(self, derivation: FormalDerivation, answer: str) -> FormalDerivation:
        assert derivation.constraints is not None
        proof = await self._agent.verifier.verify(
            derivation.constraints, answer, derivation.proof, timeout_seconds=self._agent.timeout_seconds
        )
        return replace(derivation, proof=proof)

    async def _build_agreed_result(self, tally: VoteTally) -> NeuroSymbolicResult:
        derivation = tally.leader
        if self._agent.agreement > 1:
            detail = f"{tally.vote_count} independent derivations reach this answer."
            derivation = replace(derivation, proof=derivation.proof.with_check("agreed", True, detail))
        if not tally.conclusions:
            return await self._build_model_worded_result(derivation)
        # An agreeing conclusion already states the answer, so no wording is requested from the model.
        conclusion = tally.conclusions[0]
        wording = (
            conclusion
            if conclusion[0].isalpha() and (" " in conclusion or "=" in conclusion)
            else f"The answer is {conclusion}."
        )
        if not derivation.proof.is_verified:
            verdict = "all_solutions" if derivation.enumerated_solutions else "no_solution"
            fields = {
                "verdict": verdict,
                "solutions": derivation.enumerated_solutions,
                "explanation": wording,
            }
            return self._build_result(derivation, derivation.answer_text, **fields)
        if (checked_derivation := await self._verify_answer(derivation, wording)).proof.is_verified:
            return self._build_result(checked_derivation, wording)
        return await self._build_plain_result(derivation, wording)

    async def _build_model_worded_result(self, derivation: FormalDerivation) -> NeuroSymbolicResult:
        """Request the answer as a sentence and verify it.

        A wording that contradicts the values is retried. One that only adds to them becomes the explanation.
        """
        assert derivation.constraints is not None
        parser, feedback = ConclusionParser(self._problem, derivation.constraints, derivation.proof), ""
        while wording := await self._request_wording(derivation.answer_text, feedback):
            if (checked_derivation := await self._verify_answer(derivation, wording)).proof.is_verified:
                return self._build_result(checked_derivation, wording)
            has_wrong_values = has_wrong_value(wording, derivation.proof, derivation.constraints)
            if not (has_wrong_values or parser.contradicts_solutions(wording, derivation.solutions)):
                return await self._build_plain_result(derivation, wording)
            if not self._is_retry_enabled:
                return self._build_result(checked_derivation, wording)
            if not self._can_retry():
                break
            self._attempt_count += 1
            feedback = describe_failure(checked_derivation.proof)[:_MAX_FEEDBACK_CHARACTERS]
        return await self._build_plain_result(derivation, "")

    async def _build_plain_result(
        self, derivation: FormalDerivation, explanation: str
    ) -> NeuroSymbolicResult:
        """Build a result whose answer is the formatted values, without a model's wording."""
        return self._build_result(
            await self._verify_answer(derivation, derivation.answer_text),
            derivation.answer_text,
            explanation=explanation,
        )

    async def _request_wording(self, values: str, feedback: str) -> str:
        """Return the model's sentence for `values`, or "" if the call fails or the reply is a program."""
        prompt = prompts.build_wording_prompt(self._problem, values, feedback, self._attempt_count - 1)
        try:
            reply = await request_reply(self._agent.llm, prompt)
        except Exception:
            # The values are already verified, so a model failure here must not discard them.
            return ""
        return "" if has_formalization(reply) else reply

    def _build_unverified_result(self, tally: VoteTally | None) -> NeuroSymbolicResult:
        if tally is None:
            last_failure = self._failed_programs[-1]
            return self._build_result(
                last_failure, last_failure.answer_text if last_failure.proof.status == "sat" else ""
            )
        candidate_list = "; ".join(candidate.answer for candidate in self._list_candidates())
        required_votes = self._agent.agreement
        reason = (
            "The derivations disagree"
            if tally.is_contested
            else f"Fewer than {required_votes} derivations agree"
        )
        proof = tally.leader.proof.with_check("agreed", False, f"{reason}. The candidates: {candidate_list}.")
        return self._build_result(replace(tally.leader, proof=proof), "")

    def _list_candidates(self) -> tuple[CandidateAnswer, ...]:
        solver_candidates = [
            CandidateAnswer(answer=source.answer_text, checked=True) for source in self._solved_programs
        ]
        return (
            *solver_candidates,
            *(CandidateAnswer(answer=source, checked=False) for source in self._conclusions),
        )

    def _build_result(self, derivation: FormalDerivation, answer: str, **fields: Any) -> NeuroSymbolicResult:
        return NeuroSymbolicResult.from_proof(
            derivation.proof,
            answer=answer,
            backend=self._agent.verifier.name,
            attempts=self._attempt_count,
            constraints=derivation.constraints,
            candidates=self._list_candidates(),
            assumptions=derivation.assumptions,
            **fields,
        )


async def _gather_derivations(
    pending: Iterable[Awaitable[FormalDerivation | ReasonedDerivation]],
) -> list[FormalDerivation | ReasonedDerivation]:
    """Await every derivation before raising any failure, so that none keeps running or loses its reply."""
    outcomes = await asyncio.gather(*pending, return_exceptions=True)
    failures = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if failures:
        # A control-flow BaseException, such as a worker's signal to suspend the step, takes priority over
        # errors.
        raise min(failures, key=lambda failure: isinstance(failure, Exception))
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
