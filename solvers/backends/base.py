"""The base class of solver backends, which implements everything except the search (template method pattern).

`Backend.solve` validates the program, calls the subclass's `search`, and decides from the recorded checks
whether the proof is verified. `Backend.verify` checks a natural-language answer against a proof.
"""

import copy
import hashlib
import json
import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self

from neuron_core.errors import UsageError
from solvers.answer_text.answer_match import find_answer_mismatch
from solvers.backends.equation_ast import EquationWriter
from solvers.confinement import LimitExceededError
from solvers.errors import ProgramRejectedError
from solvers.parsing.numerals import NumeralFinder, find_infix_numerals
from solvers.parsing.statements import StatementSplitter, split_minizinc_items
from solvers.proof import CheckResult, ConstraintSet, ProofTrace

MAX_SOURCE_CHARACTERS = 1_000_000
MAX_NESTING_DEPTH = 500

_CODE_FENCE_PATTERN = re.compile(
    r"^[ \t]*```[\w+.-]*[ \t]*\n(.*?)(?:```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)


class Backend:
    """A solver for one language. A subclass sets `name` and `language`, and implements `search`.

    Attributes:
        name: The name that selects the backend in a workflow or on the command line.
        language: The value of `ConstraintSet.language` that it solves.
        aliases: Other names that a model may use for the language.
        endings: The file extensions of its programs, such as ".smt2".
        guide: Prompt text that tells a model what to write in "source" and "objective".
        example_query: A sample query, if programs need one in `objective`.
        packages: The Python distributions that it needs.
        programs: The executables that it runs, each as (executable, apt package, brew package).
        write_equations: Compiles parsed equations to the language. None if that is not supported.
        read_statements: Splits a program into infix statements, for the check `grounded`.
        find_numerals: Locates the numeric literals in a program, for the check `grounded`.
        restrict: Takes a program, values by name and a boolean, and returns a program that requires (True) or
            excludes (False) those values. The agent uses it to enumerate solutions.
    """

    name: str = "custom"
    language: str = ""
    aliases: tuple[str, ...] = ()
    endings: tuple[str, ...] = ()
    guide: str = ""
    example_query: str = ""
    packages: tuple[str, ...] = ()
    programs: tuple[tuple[str, str, str], ...] = ()
    write_equations: EquationWriter | None = None
    read_statements: StatementSplitter = staticmethod(split_minizinc_items)
    find_numerals: NumeralFinder = staticmethod(find_infix_numerals)
    restrict: Callable[[ConstraintSet, dict[str, Any], bool], ConstraintSet] | None = None

    def accepts_language(self, language: str) -> bool:
        """Return whether `language` is the language, name or an alias, ignoring case and separators."""
        names = (self.language, self.name, *self.aliases)
        return re.sub(r"[\s_-]", "", language.lower()) in {
            re.sub(r"[\s_-]", "", name.lower()) for name in names
        }

    def is_query_missing(self, source: str) -> bool:
        """Return whether the program `source` needs a query in `objective`."""
        return bool(self.example_query)

    def evaluates_to_false(self, constraints: ConstraintSet, proof: ProofTrace) -> bool:
        """Return whether `constraints` is a boolean test that `proof` evaluates to false.

        Such a proof is verified, because the value is correct, but a verified tool must treat it as a
        failure.
        """
        return False

    def with_solve(self, solve: Callable[..., Awaitable[ProofTrace]]) -> Self:
        """Return a copy whose `solve` method is replaced by `solve(constraints, timeout_seconds=...)`."""
        wrapped = copy.copy(self)
        vars(wrapped)["solve"] = solve
        return wrapped

    async def search(self, constraints: ConstraintSet, timeout_seconds: float) -> ProofTrace:
        """Run the solver. Subclasses implement this method, and callers use `solve`.

        Args:
            constraints: A validated program, without Markdown fences.
            timeout_seconds: The time limit, which the implementation must enforce itself.

        Returns:
            The result with its checks. It can be verified only if it records that `rechecked` passed.

        Raises:
            ProgramRejectedError: The program is invalid or not allowed.
            LimitExceededError: The solver exceeded its time, memory or output limit.
        """
        raise NotImplementedError(f"{type(self).__name__} must define search(constraints, timeout_seconds).")

    async def solve(self, constraints: ConstraintSet, timeout_seconds: float = 10) -> ProofTrace:
        """Solve `constraints` within `timeout_seconds`, and check the solution.

        Returns:
            The proof. An invalid program or a missing solver gives the status "error", and an exceeded limit
            gives "unknown".

        Raises:
            UsageError: `timeout_seconds` is not a positive, finite number.
        """
        if not 0 < timeout_seconds < math.inf:
            raise UsageError(f"timeout_seconds must be a finite number above 0, but is {timeout_seconds}.")
        started_at = time.monotonic()
        try:
            proof = await self.search(self._validate_constraints(constraints), timeout_seconds)
        except ProgramRejectedError as rejection:
            proof = ProofTrace(status="error", error=str(rejection))
        except OSError as error:
            proof = ProofTrace(status="error", error=f"The solver could not be run: {error}")
        except LimitExceededError as limit_error:
            proof = ProofTrace(status="unknown", error=str(limit_error))
        proof = _apply_check_results(_narrow_to_asked_names(proof, constraints.asked))
        metadata = {
            "backend": self.name,
            "elapsed_ms": round((time.monotonic() - started_at) * 1000, 2),
            "digest": _compute_digest(constraints, proof),
        }
        return proof.model_copy(update=metadata)

    async def verify(
        self, constraints: ConstraintSet, answer: str, proof: ProofTrace, timeout_seconds: float = 10
    ) -> ProofTrace:
        """Check that `answer` states the values of `proof` and nothing else.

        Args:
            constraints: The program that `proof` is claimed to solve.
            answer: The answer, in natural language.
            proof: A result of `solve`. If its digest does not match, `constraints` is solved again and must
                give the same model.
            timeout_seconds: The time limit of that second solve.

        Returns:
            A copy of the proof with the check `answer_matches`, or with a failed `rechecked` if it belongs to
            another program.
        """
        if proof.status != "sat":
            reason = proof.error or f"The status is {proof.status}, so there is no solution to state."
            return proof.with_check("answer_matches", False, reason)
        sets_digests = type(self).solve is Backend.solve
        if (proof.digest or sets_digests) and proof.digest != _compute_digest(constraints, proof):
            new_proof = await self.solve(constraints, timeout_seconds=timeout_seconds)
            if new_proof.status != "sat" or new_proof.model != proof.model:
                return proof.with_check("rechecked", False, "This proof is not one of these constraints.")
            proof = new_proof
        if "answer_matches" in proof.checks:
            # Discard the result for an earlier answer, which does not apply to this one.
            checks = {name: check for name, check in proof.checks.items() if name != "answer_matches"}
            proof = _apply_check_results(proof.model_copy(update={"checks": checks, "error": None}))
        if mismatch := find_answer_mismatch(answer, proof, constraints):
            return proof.with_check("answer_matches", False, mismatch)
        return proof.with_check("answer_matches", True, "The answer states the solver's values.")

    def _validate_constraints(self, constraints: ConstraintSet) -> ConstraintSet:
        """Strip Markdown fences. Reject a wrong language, an excessive size or binary data."""
        if constraints.language.lower() not in (self.language.lower(), self.name.lower()):
            raise ProgramRejectedError(
                f'The {self.name} backend reads "{self.language}", not "{constraints.language}".'
            )
        if len(constraints.source) + len(constraints.objective or "") > MAX_SOURCE_CHARACTERS:
            raise ProgramRejectedError(
                f"The program is longer than the limit of {MAX_SOURCE_CHARACTERS:,} characters."
            )
        source, objective = (
            strip_code_fences(constraints.source),
            strip_code_fences(constraints.objective or "").strip(),
        )
        for text in (source, objective):
            if re.search("[\0\ud800-\udfff]", text):
                raise ProgramRejectedError("The program is not text: it holds a NUL or a broken character.")
            if _measure_nesting_depth(text) > MAX_NESTING_DEPTH:
                raise ProgramRejectedError(
                    f"The program nests brackets deeper than the limit of {MAX_NESTING_DEPTH}."
                )
        return constraints.model_copy(update={"source": source, "objective": objective or None})


def strip_code_fences(text: str) -> str:
    """Return the contents of the Markdown code blocks in `text`, or all of `text` if it has none.

    A byte order mark is removed, and line endings are normalized.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return "\n".join(_CODE_FENCE_PATTERN.findall(text)) or text


def _measure_nesting_depth(text: str) -> int:
    depth = max_depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "([{" else max(depth - 1, 0)
        max_depth = max(max_depth, depth)
    return max_depth


def _narrow_to_asked_names(proof: ProofTrace, requested_names: tuple[str, ...]) -> ProofTrace:
    """Restrict `asked`, `undetermined` and `determined` to `requested_names`, if all are in the model."""
    if proof.status != "sat":
        return proof
    has_requested_names = requested_names and all(name in proof.model for name in requested_names)
    asked_names = requested_names if has_requested_names else proof.asked or tuple(proof.model)
    undetermined = tuple(
        name for name in proof.undetermined if name in asked_names or name not in proof.model
    )
    update: dict[str, Any] = {"asked": asked_names, "undetermined": undetermined}
    if has_requested_names:
        update["intermediate"] = ()
    if proof.undetermined and not undetermined:
        determined_check = CheckResult(
            passed=True, detail=f"No other value is possible for {', '.join(asked_names)}."
        )
        update["checks"] = {**proof.checks, "determined": determined_check}
    return proof.model_copy(update=update)


def _apply_check_results(proof: ProofTrace) -> ProofTrace:
    """Return `proof` with `verified` and `error` derived from its checks."""
    if proof.status != "sat":
        return proof.model_copy(update={"verified": False})
    # `determined` is excluded: only the agent knows whether the problem accepts a solution that is not
    # unique.
    required_checks = {name: check for name, check in proof.checks.items() if name != "determined"}
    if not proof.verified:
        required_checks.setdefault(
            "rechecked", CheckResult(passed=None, detail="The solution was not rechecked.")
        )
    failures = [
        check.detail or f"The check {name} did not pass."
        for name, check in required_checks.items()
        if not check
    ]
    error = proof.error or (failures[0] if failures else None)
    return proof.model_copy(update={"verified": not failures, "error": error})


def _compute_digest(constraints: ConstraintSet, proof: ProofTrace) -> str:
    text = json.dumps([constraints.model_dump(), proof.status, proof.model], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
