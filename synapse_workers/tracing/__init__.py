"""OpenTelemetry tracing of runs and steps.

`step_spans` has the hooks that the step pipeline calls, and `loader` creates the tracer if the environment
enables it. Only then are `otel_tracer` and `otel_spans` imported, and with them OpenTelemetry.
"""
