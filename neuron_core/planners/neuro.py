"""The planner that asks a language model: it builds each chat request from the run's state."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from neuron_core.errors import UsageError
from neuron_core.models.base import (
    AssistantMessage,
    Capabilities,
    ChatRequest,
    Message,
    Model,
    ToolSpec,
    UserMessage,
)
from neuron_core.models.registry import get_traits
from neuron_core.planners import memory_window, prompted_tools, tool_choice
from neuron_core.planners.base import ModelQuery, Planner, PreparedRequest
from neuron_core.planners.conversation import to_message_text, to_redacted_text, turns_to_messages
from neuron_core.planners.parsing.reply_parser import ReplyParser
from neuron_core.schema.pydantic_models import BoundSchema, build_model_schema, to_prompt_schema
from neuron_core.state import RunState

DEFAULT_CONTEXT_TOKENS = 4096


class NeuroPlanner(Planner):
    """Proposes the tool calls or the answer that a language model replies with.

    The output is `{"text": ...}`, or an object that matches `output_schema`.

    Args:
        model: The model, from `load_model`.
        prompt: The system prompt.
        output_schema: A JSON Schema, or a pydantic model, whose validation errors are sent back to the
            language model.
        outcome_field: The field of the output whose value is the run's outcome.
        context_tokens: The context window. The default is what the server reports, else
            `DEFAULT_CONTEXT_TOKENS`.
        fallback_model: Used once `model` has failed and is no longer retried.
        examples: Few-shot examples, as pairs of an input and its reply.
        native_tools: Whether to use native tool calls, or else to describe the tools in the prompt. The
            default is detected from the server.
        temperature: The sampling temperature. The default is 0 if tools are in the prompt, else the server's.
        max_tokens: The maximum length of a reply.
        thinking: Turns the model's reasoning on or off. The default is the server's.
        stream: Whether the reply's text is published as `text_delta` events while it is generated.

    Raises:
        UsageError: A model is not a `Model`, or `outcome_field` is not a field of `output_schema`.
    """

    def __init__(
        self,
        model: Model,
        prompt: str = "",
        *,
        output_schema: dict[str, Any] | type[BaseModel] | None = None,
        outcome_field: str | None = None,
        context_tokens: int | None = None,
        fallback_model: Model | None = None,
        examples: Iterable[tuple[dict[str, Any], str | dict[str, Any]]] = (),
        native_tools: bool | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        thinking: bool | None = None,
        stream: bool = False,
    ) -> None:
        self.models = (model,) if fallback_model is None else (model, fallback_model)
        for candidate in self.models:
            if not hasattr(candidate, "chat"):
                raise UsageError(
                    f"NeuroPlanner needs a model from load_model(), not a {type(candidate).__name__}."
                )
        if isinstance(output_schema, type):
            output_schema = build_model_schema(output_schema)
        self._bound_schema = output_schema if isinstance(output_schema, BoundSchema) else None
        if outcome_field:
            if output_schema is None or outcome_field not in output_schema.get("properties", {}):
                raise UsageError(f'outcome_field "{outcome_field}" must be a field of the output schema.')
            required = dict.fromkeys([*output_schema.get("required", ()), outcome_field])
            output_schema = {**output_schema, "required": list(required)}
        self.prompt = prompt
        self.output_schema = output_schema
        self._prompt_schema = output_schema and to_prompt_schema(output_schema)
        self.outcome_field = outcome_field
        self.context_tokens = context_tokens
        self.examples = tuple(examples)
        self.native_tools = native_tools
        self.temperature = temperature
        self.max_tokens = max_tokens
        self.thinking = thinking
        self.stream = stream

    def propose(self, state: RunState) -> ModelQuery:
        tool_choice.raise_if_no_progress(state)
        return ModelQuery(self.models, functools.partial(self._prepare_request, state))

    def _prepare_request(self, state: RunState, model: Model, capabilities: Capabilities) -> PreparedRequest:
        # Changing the tool list between requests can invalidate a provider's signed reasoning.
        has_fixed_tools = get_traits(model.name).signs_reasoning
        tools_in_prompt = bool(state.tools) and not self._uses_native_calls(state, capabilities)
        choice = tool_choice.choose_tools(state, self._prompt_schema)
        offered_tools = (
            list(state.tools.values()) if has_fixed_tools and not tools_in_prompt else choice.tools
        )
        system_sections = [self.prompt, "\n".join(state.get_rule_instructions())]
        reply_schema: dict[str, Any] | None
        if tools_in_prompt:
            # Tools that are not offered are described too, since a changed prompt misses the server's cache.
            system_sections.append(
                prompted_tools.build_tool_instructions(state.tools, self._prompt_schema is not None)
            )
            reply_schema = prompted_tools.build_reply_schema(choice, state)
            tool_specs = []
        else:
            # While tools are offered there is no reply schema, since its grammar would forbid calls.
            reply_schema = (
                None if offered_tools else self._prompt_schema if has_fixed_tools else choice.answer_schema
            )
            tool_specs = [
                ToolSpec(name=tool.name, description=tool.description, parameters=tool.parameters)
                for tool in offered_tools
            ]
        if self._prompt_schema is not None:
            system_sections.append(
                f"Give your answer as a JSON object with this schema: {to_message_text(self._prompt_schema)}"
            )
        exchange_messages = [
            [*memory_window.exchange_to_messages(exchange, index, state, tools_in_prompt)]
            for index, exchange in enumerate(state.memory)
        ]
        request = ChatRequest(
            system="\n\n".join(filter(None, system_sections)),
            messages=(
                *self._render_examples(state, tools_in_prompt),
                *itertools.chain(*exchange_messages),
                UserMessage(text=to_redacted_text(state.input)),
                *turns_to_messages(state.turns, use_native_calls=not tools_in_prompt),
            ),
            tools=tuple(tool_specs),
            reply_schema=reply_schema,
            # With constrained decoding, random sampling only makes the wrong tool more likely.
            temperature=0 if tools_in_prompt and self.temperature is None else self.temperature,
            max_tokens=self.max_tokens,
            context_tokens=self.context_tokens,
            thinking=self.thinking,
            must_call=tuple(tool.name for tool in choice.tools if choice.must_call and tool_specs),
        )
        tools_may_be_dropped = (
            bool(tool_specs) and not has_fixed_tools and not state.turns and self.native_tools is None
        )
        parser = ReplyParser(
            state,
            self._prompt_schema,
            self.outcome_field,
            tools_in_prompt,
            tools_may_be_dropped,
            self._bound_schema,
        )
        context_tokens = self._get_context_tokens(model, capabilities)
        excess_count = memory_window.count_excess_exchanges(request, exchange_messages, context_tokens, state)
        return PreparedRequest(request, context_tokens, parser, parser if self.stream else None, excess_count)

    def _get_context_tokens(self, model: Model, capabilities: Capabilities) -> int:
        reported_tokens = capabilities.context_tokens
        if get_traits(model.name).sets_window:
            # This server reports no window until the model is loaded, and rejects an overflow itself.
            return self.context_tokens or reported_tokens or sys.maxsize
        return min(filter(None, (self.context_tokens, reported_tokens)), default=DEFAULT_CONTEXT_TOKENS)

    def _uses_native_calls(self, state: RunState, capabilities: Capabilities) -> bool:
        if self.native_tools is not None:
            return self.native_tools
        were_tools_ignored = any(
            turn.data.get("fault", {}).get("code") == "tools_ignored" for turn in state.turns
        )
        return capabilities.native_tools and (
            not were_tools_ignored or any("call_ids" in turn.data for turn in state.turns)
        )

    def _render_examples(self, state: RunState, tools_in_prompt: bool) -> Iterator[Message]:
        for payload, reply in self.examples:
            yield UserMessage(text=to_message_text(payload))
            example_reply = prompted_tools.build_finish_call(reply, state.tools) if tools_in_prompt else reply
            yield AssistantMessage(text=to_message_text(example_reply))
