"""Formats the engine's events as human-readable lines, for the command line and logs."""

from typing import Any

from neuron_core.contract import RunEvent
from neuron_core.error_text import escape_unprintable
from neuron_core.serialization.json_values import format_excerpt
from neuron_core.tracebacks import append_error_location


def format_event(event: RunEvent) -> list[str]:
    """Return the lines that describe `event`, with control characters escaped. Some event types have none."""
    return [escape_unprintable(line) for line in _format_lines(event.type, event.data)]


def _format_lines(event_type: str, data: dict[str, Any]) -> list[str]:
    match event_type:
        case "proposed":
            step_descriptions = [_format_step(step) for step in data["steps"]] or [
                f"no step: {format_excerpt(data.get('text', ''))}"
            ]
            lines = [f"{_format_proposer(data)} proposed {step}" for step in step_descriptions]
            return [lines[0] + _format_usage(data.get("usage") or {}), *lines[1:]]
        case "arguments_normalized":
            return [f"normalized the arguments of {data['tool']} to {format_excerpt(data['arguments'])}"]
        case "rejected":
            return [f"{data['rule']} rejected it ({data['code']}): {data['reason']}"]
        case "tool_result" if data["error"] is not None:
            return [
                append_error_location(f"{data['tool']} failed: {data['error']}", data.get("metadata", {}))
            ]
        case "tool_result":
            return [f"{data['tool']} returned {format_excerpt(data['output'])}"]
        case "model_error":
            next_action = (
                "Gave up on this model." if data["gave_up"] else f"Retrying in {data['retry_in']:.2g} s."
            )
            return [f"model error ({data['kind']}): {data['error']} {next_action}"]
        case "memory_trimmed":
            return [f"dropped the oldest {data['dropped']} of its remembered turns, and kept {data['kept']}"]
        case "text_rejected":
            return [f"withdrew the text that it had streamed ({data['code']})"]
        case "finished" if data["status"] == "failed":
            return [f"stopped ({data['stop_reason']}): {data['error']}"]
    return []


def _format_proposer(data: dict[str, Any]) -> str:
    if "rule" in data:
        return f"rule {data['rule']}" + (f" ({data['when']})" if data.get("when") else "")
    return str(data.get("model", "the planner"))


def _format_step(step: dict[str, Any]) -> str:
    content = format_excerpt(step.get("malformed", step.get("arguments", step.get("output"))))
    return f"{step['tool']} {content}" if "tool" in step else f"to finish as {step['outcome']}: {content}"


def _format_usage(usage: dict[str, Any]) -> str:
    counts = usage.get("input_tokens"), usage.get("output_tokens")
    return "" if None in counts else " [{} tokens in, {} out]".format(*counts)
