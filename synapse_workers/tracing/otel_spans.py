"""The OpenTelemetry spans inside one step: model calls, tool calls and solver jobs.

Names and attributes follow the GenAI semantic conventions. No span contains a prompt, an argument or a
payload.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from neuron_core import RunEvent
from synapse_workers.redaction import redact_secrets
from synapse_workers.roles import RoleHandler
from synapse_workers.tracing.step_spans import StepSpans

_PROVIDER_NAMES = {"gemini": "gcp.gemini"}


class OtelStepSpans(StepSpans):
    """Records the activity of one step as children of the step's span."""

    def __init__(self, tracer: trace.Tracer, step_span: Span) -> None:
        self._tracer, self._step_span = tracer, step_span
        self._step_context = trace.set_span_in_context(step_span)
        self._tool_spans: dict[str, Span] = {}
        # The span and the end time of each asyncio task's last model call. The span stays open until that
        # task's next event supplies the token usage.
        self._pending_model_spans: dict[object, tuple[Span, int]] = {}

    def begin_step(self, handler: RoleHandler) -> None:
        context.attach(self._step_context)
        if handler.name == "llm":
            self._step_span.update_name(f"invoke_agent {handler.role_name}")
            self._step_span.set_attribute("gen_ai.operation.name", "invoke_agent")
            self._step_span.set_attribute("gen_ai.agent.name", handler.role_name)

    @contextlib.contextmanager
    def trace_model_call(self, model: str) -> Iterator[None]:
        provider, _, name = model.partition(":")
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
            "gen_ai.request.model": name,
        }
        with self._start_span(f"chat {name}", SpanKind.CLIENT, attributes) as span:
            yield
        self._pending_model_spans[asyncio.current_task()] = span, time.time_ns()

    @contextlib.contextmanager
    def trace_solver_job(self, backend: str) -> Iterator[None]:
        with self._start_span(f"solve {backend}", SpanKind.INTERNAL, {"synapse.solver": backend}) as span:
            yield
        span.end()

    def record_event(self, event: RunEvent) -> None:
        data = event.data
        if event.type == "tool_started":
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": data["tool"],
                "gen_ai.tool.call.id": data["id"],
            }
            span = self._tracer.start_span(
                f"execute_tool {data['tool']}", self._step_context, attributes=attributes
            )
            self._tool_spans[data["id"]] = span
            context.attach(trace.set_span_in_context(span))
        elif event.type == "tool_result" and (tool_span := self._tool_spans.pop(data["id"], None)):
            if data["error"] is not None:
                _set_error_status(tool_span, "tool_error", data["error"])
            tool_span.end()
            context.attach(self._step_context)
        elif event.type == "rejected":
            self._step_span.add_event(
                "rejected", {"synapse.rule": data["rule"], "synapse.code": data["code"]}
            )
        elif "usage" in data and (pending := self._pending_model_spans.pop(asyncio.current_task(), None)):
            usage_attributes = {f"gen_ai.usage.{name}": count for name, count in data["usage"].items()}
            usage_attributes |= {
                "gen_ai.response.finish_reasons": [data["ending"]],
                "synapse.cost": data.get("cost"),
            }
            pending[0].set_attributes(
                {name: value for name, value in usage_attributes.items() if value is not None}
            )
            pending[0].end(pending[1])

    def record_result(self, result: str, error: str | None) -> None:
        """Record `result` on the step's span, and set the span's status to error if there is an `error`
        message.
        """
        self._step_span.set_attribute("synapse.result", result)
        if error:
            _set_error_status(self._step_span, result, error)

    def close(self) -> None:
        """End all child spans that are still open. Unfinished tool calls are marked as interrupted."""
        while self._tool_spans:
            _, span = self._tool_spans.popitem()
            _set_error_status(span, "interrupted", "The step ended before the tool did.")
            span.end()
        while self._pending_model_spans:
            _, (span, end_time_ns) = self._pending_model_spans.popitem()
            span.end(end_time_ns)

    @contextlib.contextmanager
    def _start_span(self, name: str, kind: SpanKind, attributes: dict[str, Any]) -> Iterator[Span]:
        """Start a child span and make it current. It ends here only on an exception; otherwise the caller
        ends it.
        """
        span = self._tracer.start_span(name, self._step_context, kind, attributes)
        try:
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                yield span
        except BaseException as error:
            _set_error_status(span, getattr(error, "kind", type(error).__name__), str(error))
            span.end()
            raise


def _set_error_status(span: Span, error_type: str, message: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR, redact_secrets(message))
