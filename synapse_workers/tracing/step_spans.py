"""The tracing hooks that the step pipeline calls, as a null object that needs no OpenTelemetry import.

If tracing is enabled, `Tracer.trace_step` puts an `OtelStepSpans` in `current_step_spans` during each step.
"""

import contextlib
from contextvars import ContextVar

lazy from neuron_core import RunEvent
lazy from synapse_workers.roles import RoleHandler


class StepSpans:
    """Creates the spans inside one step. This base class records nothing."""

    def begin_step(self, handler: RoleHandler) -> None:
        """Make the step's span current. Call this in the context in which `handler` will run."""

    def trace_model_call(self, model: str) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that traces one request to `model`, given as PROVIDER:NAME."""
        return contextlib.nullcontext()

    def trace_solver_job(self, backend: str) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that traces one job on the solver `backend`."""
        return contextlib.nullcontext()

    def record_event(self, event: RunEvent) -> None:
        """Update the spans from `event`: start or end a tool's span, or record a rejection or token usage."""


# The hooks of the step that is executing in this context.
current_step_spans = ContextVar("synapse_step_spans", default=StepSpans())  # noqa: B039 (it has no state)
