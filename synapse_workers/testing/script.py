"""A test's script: the canned replies of models, and the stubs that replace functions and tools."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import SynapseError, UsageError
from neuron_core.models import Capabilities, ChatRequest, Model, ModelError, ModelReply, ToolCall
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.workflow.definition import Workflow

type ScriptedReply = str | Mapping[str, Any] | BaseModel | Sequence[Any] | ModelError


class ScriptMismatch(SynapseError, AssertionError):
    """A test's `replies` or `calls` do not match what its workflows did."""


class RoleId(NamedTuple):
    """Identifies a role by the name of its workflow and its own name."""

    workflow: str
    role: str

    def find_key(self, keys: Collection[str], suffix: str = "") -> str | None:
        """Return the first of `WORKFLOW.ROLE` and `ROLE`, plus `suffix`, that is in `keys`, or None."""
        candidates = (f"{self.workflow}.{self.role}{suffix}", f"{self.role}{suffix}")
        return next((key for key in candidates if key in keys), None)


class Script:
    """The `replies` and `calls` of a `TestClient`, with a record of which have been used.

    Attributes:
        requests: The requests that each role's model has received, under the keys of `replies`.
        context_tokens: The context window that each model reports, or None if it reports none.

    Raises:
        UsageError: If a value of `replies`, `calls` or `context_tokens` has the wrong type.
    """

    def __init__(
        self,
        replies: Mapping[str, Sequence[ScriptedReply]],
        calls: Mapping[str, Callable[..., Any]],
        context_tokens: int | None,
    ) -> None:
        if context_tokens is not None and not (type(context_tokens) is int and context_tokens > 0):
            raise UsageError(f"context_tokens must be a positive integer, not {context_tokens!r}.")
        for key, role_replies in replies.items():
            if not isinstance(role_replies, list | tuple):
                raise UsageError(
                    f'replies["{key}"] must be a list, with one reply for each call of the model.'
                )
        for key, function in calls.items():
            if not callable(function):
                raise UsageError(f'calls["{key}"] must be a function, such as lambda payload: {{...}}.')
        self.calls, self.context_tokens = dict(calls), context_tokens
        self.requests: defaultdict[str, list[ChatRequest]] = defaultdict(list)
        self._replies = {
            key: deque(_parse_reply(key, *indexed_reply) for indexed_reply in enumerate(replies[key]))
            for key in replies
        }
        self._missing_reply_errors: list[str] = []
        self._used_stub_keys: set[str] = set()

    def pop_reply(self, role_id: RoleId, request: ChatRequest) -> ModelReply:
        """Record `request`, and return the next scripted reply for the model of `role_id`.

        Raises:
            ModelError: If that reply is a `ModelError`, or none is left.
        """
        key = role_id.find_key(self._replies) or role_id.role
        self.requests[key].append(request)
        if not self._replies.get(key):
            self._missing_reply_errors.append(
                f'The role "{role_id.role}" needs reply {len(self.requests[key])} of its model, which is not '
                f'scripted. Add it to replies["{key}"], or a ModelError to make the call fail. '
                f"The model was last told: {format_excerpt(request.messages[-1].text, 400)}"
            )
            raise ModelError(self._missing_reply_errors[-1], retryable=False)
        if isinstance(reply := self._replies[key].popleft(), ModelError):
            raise reply
        return reply

    def find_stub(self, role_id: RoleId, tool_name: str | None = None) -> Callable[..., Any] | None:
        """Return the stub for the `call` function of `role_id`, or for its tool `tool_name`, if any."""
        if key := role_id.find_key(self.calls, f".{tool_name}" if tool_name else ""):
            self._used_stub_keys.add(key)
            return self.calls[key]
        return None

    def raise_if_reply_missing(self) -> None:
        """Raise `ScriptMismatch` if a model ran out of replies, even if the run handled that error."""
        if messages := self._missing_reply_errors[:]:
            self._missing_reply_errors.clear()
            raise ScriptMismatch(messages[0])

    def describe_unused_entries(self, workflows: Collection[Workflow]) -> Iterator[str]:
        """Yield a message for each key that has unused replies or matches nothing in `workflows`."""
        roles = {
            key: role
            for workflow in workflows
            for name, role in workflow.roles.items()
            for key in (name, f"{workflow.name}.{name}")
        }
        for key, unused_replies in self._replies.items():
            if key not in roles:
                yield f'replies["{key}"] names no role. {format_suggestion_or_choices(key, roles)}'
            elif unused_replies:
                request_count = len(self.requests[key])
                yield (
                    f'replies["{key}"] has {len(unused_replies)} left over: '
                    f"its model was asked for {request_count}."
                )
        valid_keys = {key for key, role in roles.items() if role.call}
        valid_keys |= {
            f"{key}.{reference.rpartition(':')[2]}"
            for key, role in roles.items()
            for reference in role.all_tools
        }
        for key in sorted(self.calls.keys() - valid_keys - self._used_stub_keys):
            hint = format_suggestion_or_choices(key, valid_keys)
            yield f'calls["{key}"] names no role with a `call`, and no ROLE.TOOL. {hint}'


class ScriptedModel(Model):
    """A model that answers with the scripted replies of one role."""

    def __init__(self, name: str, script: Script, role_id: RoleId) -> None:
        self.name, self._script, self._role_id = name, script, role_id

    async def capabilities(self) -> Capabilities:
        return Capabilities(context_tokens=self._script.context_tokens)

    async def chat(self, request: ChatRequest) -> ModelReply:
        return self._script.pop_reply(self._role_id, request)


def _parse_reply(key: str, index: int, reply: ScriptedReply) -> ModelReply | ModelError:
    match reply:
        case ModelReply() | ModelError():
            return reply
        case str():
            return ModelReply(text=reply)
        case Mapping() | BaseModel():
            return ModelReply(text=to_json(reply).decode())
        case [str(name), Mapping() as arguments]:
            call = ToolCall(id=f"call{index:05}", name=name, arguments=to_jsonable_python(arguments))
            return ModelReply(tool_calls=(call,), ending="tool_calls")
    raise UsageError(
        f'replies["{key}"][{index}] is {reply!r}. A reply is text, an object for `output`, '
        '["tool", {arguments}] or a ModelError.'
    )
