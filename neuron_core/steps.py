"""The value types that planners, rules and the engine share: steps, proposals and rejections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar

from neuron_core.errors import SynapseError


@dataclass(frozen=True, slots=True)
class ToolStep:
    """A proposed call of the tool `name`.

    Attributes:
        malformed: The raw text of the arguments, if they were not a JSON object.
        id: Set by the engine, as "TURN.INDEX".
        original_arguments: The arguments as they were proposed, if `arguments` are normalized, as they are in
            each step that a rule or a host gets.
        earlier_try_ids: Set by the engine to the ids of the started calls that this one repeats.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    malformed: str | None = None
    id: str = ""
    original_arguments: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    earlier_try_ids: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def proposed_arguments(self) -> dict[str, Any]:
        """The arguments as the planner wrote them, without defaults or validators applied."""
        return self.arguments if self.original_arguments is None else self.original_arguments


@dataclass(frozen=True, slots=True)
class CompletionStep:
    """A proposal to complete the run with `output` and `outcome`.

    Attributes:
        malformed: The raw text of the answer, if a JSON object was required and it was not one.
        id: Set by the engine, as "TURN.INDEX".
        validation_error: Why a pydantic model rejected `output`, if one did.
    """

    output: dict[str, Any]
    outcome: str = "done"
    malformed: str | None = None
    id: str = ""
    validation_error: str | None = None

    # These let a rule test `step.name == "refund"` without first checking the step's type.
    name: ClassVar[None] = None
    arguments: ClassVar[Mapping[str, Any]] = MappingProxyType({})


Step = ToolStep | CompletionStep


@dataclass(frozen=True, slots=True)
class Rejection:
    """A rule's decision that a step may not run. Its fields are stored by name in the `rejected` event.

    Attributes:
        code: A machine-readable category, such as "policy_violation".
        reason: Feedback for the planner, which should say what to change.
        rule: The rule's name. The evaluator sets it if it is empty.
        fatal: Whether the run fails, with `code` as its stop reason.
        withdraw: Whether to stop offering the tool for now, because other arguments would not help.
        cure: The tools that must be called first. The model's next reply is forced to call one of them.
    """

    code: str
    reason: str
    rule: str = ""
    fatal: bool = False
    withdraw: bool = False
    cure: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Proposal:
    """The steps of one turn.

    Attributes:
        event_data: More keys to store in the `proposed` event.
        rejection: If set, the whole turn is rejected, as for a truncated reply. It is stored as "fault".
    """

    steps: Sequence[Step] = ()
    event_data: Mapping[str, Any] = field(default_factory=dict)
    rejection: Rejection | None = None


class RunStopped(SynapseError):
    """Raised by a planner or a host to fail the run with the code `stop_reason` and `message`."""

    def __init__(self, stop_reason: str, message: str) -> None:
        super().__init__(message)
        self.stop_reason = stop_reason
