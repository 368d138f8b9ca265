"""The input and output of every solver backend: `ConstraintSet` and `ProofTrace`.

Both are stored and returned as JSON, so their field names are part of the wire format.
"""

import operator
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

SolverStatus = Literal["sat", "unsat", "unknown", "error"]


class DeclaredConstant(BaseModel):
    """A number that a program relies on.

    Attributes:
        value: The number, as text.
        source: For a given, a quote from the problem. For an assumption, its reason.
    """

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    value: str
    source: str = ""


class ConstraintSet(BaseModel):
    """A program in a solver's language.

    Attributes:
        language: The name of the language, such as "smtlib".
        source: The program's text.
        objective: A goal such as "maximize n", or Prolog's query.
        asked: The names that the problem asks for. If empty, the backend infers them from the program.
        givens: The constants that the model says are in the problem.
        assumptions: The other constants that the model declares.
        any_solution: The model's quote of the words in which the problem asks for any solution.
        probe: On a modified copy that a check solves, a description of what the copy tests.
    """

    model_config = ConfigDict(frozen=True)

    language: str
    source: str
    objective: str | None = None
    asked: tuple[str, ...] = ()
    # No solver reads the following fields, and they are serialized only when set.
    givens: tuple[DeclaredConstant, ...] = Field((), exclude_if=operator.not_)
    assumptions: tuple[DeclaredConstant, ...] = Field((), exclude_if=operator.not_)
    any_solution: str = Field("", exclude_if=operator.not_)
    probe: str = Field("", exclude_if=operator.not_)


class CheckResult(BaseModel):
    """The result of one check. It is truthy only if the check passed.

    Attributes:
        passed: True, False, or None if the check could not decide.
        detail: A sentence that explains the result.
    """

    model_config = ConfigDict(frozen=True)

    passed: bool | None
    detail: str = ""

    def __bool__(self) -> bool:
        return self.passed is True


class ProofTrace(BaseModel):
    """A solver's result, and the checks that were made on it.

    Attributes:
        status: The solver's verdict. A timeout or an exceeded limit gives "unknown".
        model: The solution, by name. Values are exact and JSON-safe: integers, booleans, lists, "15/2" for a
            fraction, and text for anything else.
        verified: Whether every required check passed.
        error: Why the proof is not verified.
        checks: Results by check name, such as `rechecked`, `not_vacuous`, `optimal`, `determined` and
            `answer_matches`.
        backend: The name of the backend.
        asked: The names that an answer must state. If empty, all the names in `model`.
        intermediate: The asked names that an answer may omit: givens, and inputs to another asked name.
        undetermined: The asked names whose value was not shown to be unique.
        passed_over: Solutions that the program found and discarded in favour of another, if no other cause
            leaves a value undetermined.
        unsat_core: For "unsat", the conflicting constraints as they were written.
        notes: The parts of the program that were not applied, such as solver options.
        elapsed_ms: The duration of the solve.
        digest: A hash of the program and the solution, by which `Backend.verify` detects a proof of another
            program.
    """

    model_config = ConfigDict(frozen=True)

    status: SolverStatus
    model: dict[str, Any] = Field(default_factory=dict)
    verified: bool = False
    error: str | None = None
    checks: dict[str, CheckResult] = Field(default_factory=dict)
    backend: str = ""
    asked: tuple[str, ...] = ()
    intermediate: tuple[str, ...] = ()
    undetermined: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = Field((), exclude_if=operator.not_)
    unsat_core: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    elapsed_ms: float = 0
    digest: str = ""

    @property
    def is_verified(self) -> bool:
        """Whether the status is "sat" and every required check passed."""
        return self.verified and self.status == "sat"

    @property
    def values(self) -> dict[str, Any]:
        """The entries of `model` that are in `asked`, or all of `model` if there are none."""
        return {name: self.model[name] for name in self.asked if name in self.model} or dict(self.model)

    def with_check(self, name: str, passed: bool | None, detail: str = "") -> ProofTrace:
        """Return a copy that also records the check `name`.

        Unless `passed` is True, the copy is unverified and `detail` becomes its `error`.
        """
        update: dict[str, Any] = {"checks": {**self.checks, name: CheckResult(passed=passed, detail=detail)}}
        if not passed:
            update |= {"verified": False, "error": detail or f"The check {name} did not pass."}
        return self.model_copy(update=update)


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the scalars in `value`, descending into lists, tuples and the values of dicts."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(item)
    else:
        yield value
