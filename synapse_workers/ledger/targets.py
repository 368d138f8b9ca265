"""Builds the initial records of the steps that the router has chosen, for the Lua scripts to store.

The keys of these dictionaries are stored step fields, which `lua/prelude.lua` documents.
"""

from synapse_workers.ledger.messages import get_role_queue
from synapse_workers.ledger.store import compute_digest, to_milliseconds
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.run_filters import evaluate_labels
from synapse_workers.workflow.definition import LimitConfig, Workflow
from synapse_workers.workflow.routing import resolve_targets
from synapse_workers.workflow.step_logic import Trail, evaluate_key, get_window_name


def build_target(workflow: Workflow, role_name: str, payload: Payload, route_state: Trail) -> Payload:
    """Return the initial record of a step.

    Args:
        workflow: The run's workflow.
        role_name: The step's role.
        payload: The step's input, against which the role's `host`, `limit` and `memory` keys are evaluated.
        route_state: The route state that travels with `payload`.
    """
    role = workflow.roles[role_name]
    host = evaluate_key(role.host, payload) if role.host else None
    step: Payload = {"role": role_name, "queue": get_role_queue(workflow, role_name, host), "pool": role.pool}
    if route_state:
        step["trail"] = encode_json(route_state)
    if role.expires or host:
        step["expires"] = to_milliseconds(role.expires or role.timeout)
    # In a fan-out, flow control applies to the items instead.
    if not role.for_each:
        step |= build_flow_controls(workflow, role_name, payload)
    if role.aggregate:
        step["window"] = get_window_name(route_state, role_name)
        step["need"] = len(workflow.source_roles[role_name])
        step["timeout"] = to_milliseconds(role.aggregate.timeout)
        # A timeout that has a route is a deadline. One that has none would only fail the run.
        if not resolve_targets(workflow, role_name, "timeout"):
            step["deferrable"] = True
    return step


def build_flow_controls(workflow: Workflow, role_name: str, payload: Payload) -> Payload:
    """Return the `limit` and `memory` fields, where they apply, of a step of `role_name` with `payload`.

    `lua/lib/flow_control.lua` enforces them. A step whose memory key is blank has no conversation.
    """
    role, controls = workflow.roles[role_name], Payload()
    if role.limit:
        controls["limit"] = _build_limit(f"{workflow.name}.{role_name}", role.limit, payload)
    if role.memory and (key := evaluate_key(role.memory, payload) or "").strip():
        controls["memory"] = get_conversation_name(workflow, role_name, key)
    return controls


def get_conversation_name(workflow: Workflow, role_name: str, key: object) -> str:
    """Return the name under which `role_name` of `workflow` stores the conversation for the memory `key`."""
    return f"{workflow.name}.{role_name}:{compute_digest(str(key))}"


def _build_limit(topic: str, limit: LimitConfig, payload: Payload) -> Payload:
    key = evaluate_labels({"key": limit.key} if limit.key else {}, payload)
    return {
        "name": f"{topic}:{compute_digest(encode_json(key))}",
        "gap": 60_000 / limit.per_minute if limit.per_minute else 0,
        **({"concurrency": limit.concurrency} if limit.concurrency else {}),
    }
