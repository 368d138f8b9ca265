"""Validates and normalizes a call's arguments before any rule reads them.

Validators always get the arguments as they were proposed, and never their own result. If a call is resumed,
its stored arguments take precedence over whatever differs in the new result.
"""

from neuron_core.engine.host import Host
from neuron_core.engine.tool_invocation import provide_idempotency_key
from neuron_core.state import RunState
from neuron_core.steps import ToolStep
from neuron_core.tools.arguments import NormalizedArguments
from neuron_core.tools.base import BaseTool, PreparedCall


def prepare_call(tool: BaseTool, call: ToolStep, state: RunState, host: Host) -> PreparedCall:
    """Return the proposed `call` of `tool` with its normalized arguments, and note them in `state`.

    A value that a `default_factory` generates, such as a request id, is kept by a correction and by a retry.

    Raises:
        InvalidArgumentsError: The tool rejects the arguments.
    """
    stored = state.stored_arguments.get(call.id)
    state.set_normalized_arguments(call, stored or NormalizedArguments(call.arguments))
    with provide_idempotency_key(call, state, host):  # It may be a `default_factory`.
        prepared = tool.prepare_call(call.arguments, stored)
        state.set_normalized_arguments(call, prepared.arguments)
        if stored is None and prepared.arguments.defaulted_paths:
            previous = state.superseded_arguments.get(call.id) or state.find_retried_arguments(call)
            if previous and prepared.arguments.find_changed_defaults(previous):
                # A default that is computed from other arguments is the same twice, and must not be kept.
                generated_paths = prepared.arguments.find_changed_defaults(
                    tool.prepare_call(call.arguments).arguments
                )
                arguments = prepared.arguments.copy_defaults(previous, generated_paths)
                prepared = tool.prepare_call(call.arguments, arguments)
                state.set_normalized_arguments(call, prepared.arguments)
    return prepared
