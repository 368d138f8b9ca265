"""The base class of role handlers.

A handler does only the work that is specific to its kind of role. The step pipeline wraps that work in visit
limits, validation, approval, fan-out and keyed state.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from neuron_core import BaseTool
from synapse_workers.payloads import Payload
from synapse_workers.roles.context import HistoryEvent, ResourceRegistry, StepContext
from synapse_workers.step_control import WorkResult
from synapse_workers.workflow.definition import Workflow


class RoleHandler(ABC):
    """Executes one role of one workflow version. A worker shares an instance between concurrent steps.

    Attributes:
        timeout_grace_seconds: How long after the role's `timeout` the runtime cancels work that is not
            inline. It is positive for a handler that enforces the timeout itself.
        answer_outcomes: The outcomes that the metric `synapse_answers_total` counts.
    """

    timeout_grace_seconds: ClassVar[float] = 0
    answer_outcomes: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, registry: ResourceRegistry, workflow: Workflow, role_name: str) -> None:
        self.registry, self.workflow = registry, workflow
        self.role_name, self.role = role_name, workflow.roles[role_name]

    @property
    def name(self) -> str:
        """The name of the role's kind, such as `llm`."""
        return self.role.kind

    @property
    def is_inline(self) -> bool:
        """Whether `run_work` awaits only blocking functions, and so can run without an event loop."""
        return True

    @property
    def function(self) -> BaseTool | None:
        """The tool that gets the step's payload, if the role has a `call`."""
        return None

    @abstractmethod
    async def run_work(self, context: StepContext) -> WorkResult:
        """Do the role's work on `context.payload`, and return the outcome and the output.

        After a suspension it is called again from the start, and finds its progress in `context.history`.

        Raises:
            SuspendStep: To release the worker while the step waits.
            StepFailedError: If the attempt fails.
        """

    def get_output_schema(self) -> Payload | None:
        """Return the schema against which the pipeline must still validate the output, if any."""
        return None if self.role.spec.validates_output else self.role.output

    def get_tool_reference(self, tool_name: str) -> str | None:
        """Return the reference of `tool_name` if a rule may call that tool, and otherwise None."""
        return None

    def must_persist_immediately(self, event_type: str) -> bool:
        """Return whether an event of `event_type` must be in the ledger before the work continues."""
        return True

    def select_events_to_persist[E: HistoryEvent](self, events: list[E]) -> list[E]:
        """Return the subset of the unsaved `events` to persist when the step completes."""
        return events
