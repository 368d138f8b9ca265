"""W3C Trace Context propagation: the `traceparent` value that links a new run to its caller's trace."""

import re
import sys

# VERSION-TRACE_ID-SPAN_ID-FLAGS. The specification forbids version ff and ids that are all zeros.
_TRACEPARENT_PATTERN = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)


def resolve_traceparent(traceparent: str | None) -> str | None:
    """Return the `traceparent` header value to store with a new run.

    Args:
        traceparent: The caller's value, or None to use this process's current span. That span is read
            only if the application has imported OpenTelemetry already.

    Returns:
        A well-formed value, or None. The specification requires a malformed value to be ignored.
    """
    if traceparent is None and (trace := sys.modules.get("opentelemetry.trace")):
        span = trace.get_current_span().get_span_context()
        traceparent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    match = _TRACEPARENT_PATTERN.match((traceparent or "").strip())
    return match[0] if match else None
