"""Enables tracing from the standard `OTEL_*` environment variables."""

import functools
import logging
import os

lazy from synapse_workers.tracing.otel_tracer import Tracer


@functools.cache
def load_tracer() -> Tracer | None:
    """Create this process's tracer on the first call, and return the same one afterwards.

    Returns:
        None if no OTLP endpoint is set, if tracing is disabled, or if OpenTelemetry is not installed.
    """
    has_endpoint = any(
        _read_otel_variable(name) for name in ("EXPORTER_OTLP_ENDPOINT", "EXPORTER_OTLP_TRACES_ENDPOINT")
    )
    if (
        not has_endpoint
        or _read_otel_variable("SDK_DISABLED") == "true"
        or _read_otel_variable("TRACES_EXPORTER") == "none"
    ):
        return None
    protocol = _read_otel_variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _read_otel_variable(
        "EXPORTER_OTLP_PROTOCOL"
    )
    try:
        # The first use of `Tracer` imports OpenTelemetry, which is an optional dependency.
        return Tracer(use_grpc=protocol == "grpc")
    except ImportError:
        # Only warn: a hosting platform may set these variables for every process that it runs.
        grpc_package = " opentelemetry-exporter-otlp-proto-grpc" if protocol == "grpc" else ""
        logging.getLogger("synapse").warning(
            "An OTLP endpoint is set, but no traces are sent. Run: pip install 'neuron-synapse[otel]'%s",
            grpc_package,
        )
        return None


def _read_otel_variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
