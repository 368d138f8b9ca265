"""The errors and warnings that the loader and the checker report about a workflow file."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from neuron_core.serialization.toml.line_index import Location


class PathStep(BaseModel):
    """One step of a counterexample run. Its fields appear in `synapse check --json`.

    Attributes:
        role: The step's role.
        payload: The step's input.
        sources: The 1-based positions in the path of the steps that sent it. An entry role has none.
        outcome: The step's outcome, or None if the step violates a guarantee.
        note: What the step's function, model or approver is assumed to do.
    """

    model_config = ConfigDict(frozen=True)

    role: str
    payload: dict[str, Any]
    sources: tuple[int, ...]
    outcome: str | None
    note: str


@dataclass(frozen=True)
class Diagnostic:
    """An error or a warning, tied to the key of the workflow file that causes it.

    Attributes:
        location: The path of that key in the file.
        code: The finding code. The default is for errors that prevent loading.
        role: The role that it concerns, if any.
        example: The run's input, or the payload of the affected step if the input alone does not determine
            it.
        input: The input of the counterexample run.
        path: The steps of that run which lead to the error.
        reason: For a guarantee, the message without the guarantee's name.
    """

    location: Location
    message: str
    code: str = "invalid"
    role: str | None = None
    severity: Literal["error", "warning"] = "error"
    example: dict[str, Any] | None = None
    input: dict[str, Any] | None = None
    path: tuple[PathStep, ...] = ()
    reason: str = ""
