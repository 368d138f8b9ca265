"""Exports the spans of runs and steps over OTLP.

A run outlives any one process, so no process can keep its span open. Instead, the span's ids are hashes of
the run's id. Any worker can then use it as the parent of a step's span, and one worker exports the span
itself after the run has ended.
"""

import contextlib
import hashlib
import importlib
import threading
from collections.abc import Iterator
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import NonRecordingSpan, SpanContext, Status, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from synapse_workers.ledger.records import RunHeader, StepClaim
from synapse_workers.tracing.otel_spans import OtelStepSpans
from synapse_workers.tracing.step_spans import current_step_spans

_SCOPE = "synapse"
# The exporter would otherwise retry an unreachable collector for longer than a worker's shutdown may take.
_FLUSH_TIMEOUT_SECONDS = 2


class Tracer:
    """A worker's OpenTelemetry pipeline: a tracer provider, a batch processor and an OTLP exporter."""

    def __init__(self, *, use_grpc: bool) -> None:
        """Configure the pipeline from the `OTEL_*` variables. It exports over gRPC if `use_grpc`, or else
        over HTTP.

        Raises:
            ImportError: The exporter's package is not installed.
        """
        exporter_module = f"opentelemetry.exporter.otlp.proto.{'grpc' if use_grpc else 'http'}.trace_exporter"
        self._processor = BatchSpanProcessor(importlib.import_module(exporter_module).OTLPSpanExporter())
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": _SCOPE}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(self._processor)
        self._tracer = self._provider.get_tracer(_SCOPE)
        # Also export the spans that user code creates, unless it has installed its own global provider.
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(self._provider)

    @contextlib.contextmanager
    def trace_step(self, claim: StepClaim) -> Iterator[OtelStepSpans]:
        """Open a span for the execution of the step in `claim`, and set `current_step_spans` inside it.

        A step that suspends and resumes is claimed again, so it has one span for each claim.
        """
        run_context, _ = self._derive_span_contexts(
            claim.run_id, claim.workflow, claim.traceparent, claim.retried_at_ms
        )
        attributes: dict[str, Any] = {
            "gen_ai.workflow.name": claim.workflow,
            "synapse.run_id": claim.run_id,
            "synapse.role": claim.step.role,
            "synapse.step": claim.step.number,
            "synapse.attempt": claim.step.attempt_count,
            "synapse.pool": claim.step.pool,
        }
        parent = trace.set_span_in_context(NonRecordingSpan(run_context))
        with self._tracer.start_as_current_span(
            f"step {claim.step.role}", parent, trace.SpanKind.CONSUMER, attributes
        ) as span:
            spans = OtelStepSpans(self._tracer, span)
            token = current_step_spans.set(spans)
            try:
                yield spans
            finally:
                current_step_spans.reset(token)
                spans.close()

    def export_run_span(self, run_id: str, header: RunHeader) -> None:
        """Queue the span of the run `run_id` for export, if it is sampled and `header` shows that it has
        ended.
        """
        run_context, caller_context = self._derive_span_contexts(
            run_id, header.workflow, header.traceparent, header.retried_at_ms
        )
        if not run_context.trace_flags.sampled or header.ended_at_ms is None:
            return
        has_failed = header.status == "failed"
        span = ReadableSpan(
            _format_run_span_name(header.workflow),
            run_context,
            caller_context,
            self._provider.resource,
            {
                "gen_ai.operation.name": "invoke_workflow",
                "gen_ai.workflow.name": header.workflow,
                "synapse.run_id": run_id,
                "synapse.version": header.version,
                "synapse.status": header.status,
                **{f"synapse.label.{name}": value for name, value in header.labels.items()},
                **({"error.type": "failed"} if has_failed else {}),
            },
            status=Status(StatusCode.ERROR if has_failed else StatusCode.UNSET),
            start_time=(header.retried_at_ms or header.created_at_ms) * 1_000_000,
            end_time=header.ended_at_ms * 1_000_000,
            instrumentation_scope=InstrumentationScope(_SCOPE),
        )
        self._processor.on_end(span)

    def flush(self) -> None:
        """Export the queued spans, and wait at most `_FLUSH_TIMEOUT_SECONDS` for that."""
        flush_thread = threading.Thread(target=self._provider.force_flush, daemon=True)
        flush_thread.start()
        flush_thread.join(_FLUSH_TIMEOUT_SECONDS)

    def _derive_span_contexts(
        self, run_id: str, workflow: str, traceparent: str | None, retried_at_ms: int | None
    ) -> tuple[SpanContext, SpanContext | None]:
        """Return the contexts of the run's span and of its parent. Each retry is a new span in the same
        trace.
        """
        context = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}, Context())
        caller_context = trace.get_current_span(context).get_span_context()
        trace_id = caller_context.trace_id or _derive_id(run_id, 16)
        # A sampler's decision depends on the parent context and the trace id, so all workers agree on it.
        sampling_result = self._provider.sampler.should_sample(
            context, trace_id, _format_run_span_name(workflow)
        )
        flags = TraceFlags(
            TraceFlags.SAMPLED
            if sampling_result.decision is Decision.RECORD_AND_SAMPLE
            else TraceFlags.DEFAULT
        )
        run_context = SpanContext(
            trace_id, _derive_id(f"{run_id}:{retried_at_ms}", 8), is_remote=True, trace_flags=flags
        )
        return run_context, caller_context if caller_context.is_valid else None


def _format_run_span_name(workflow: str) -> str:
    return f"invoke_workflow {workflow}"


def _derive_id(text: str, byte_count: int) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:byte_count])
