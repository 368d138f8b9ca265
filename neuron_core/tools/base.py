"""The tool interface, `BaseTool`, a validated call, `PreparedCall`, and its result, `ToolResult`."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from neuron_core.errors import SynapseError
from neuron_core.serialization.json_values import copy_as_json
from neuron_core.tools.arguments import NormalizedArguments, apply_schema_defaults
from neuron_core.tracebacks import extract_traceback

# Starts the error of a call that was rejected before its function ran.
ARGUMENT_ERROR_PREFIX = "Bad arguments for "


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The result of a tool call.

    Attributes:
        output: The value that the tool returned.
        error: The error message, or None if the call succeeded.
        metadata: Stored with the event, and never shown to a model. With an error, `interrupted` means that
            the call may have had its side effect, and `unusable` that it ran to completion. After an
            exception, `place` is its file and line, and `traceback` its traceback.
    """

    output: Any = None
    error: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def took_effect(self) -> bool:
        """Whether the tool ran to completion, even if its output could not be used."""
        return self.error is None or bool(self.metadata.get("unusable"))

    @classmethod
    def from_unusable_output(cls, tool_name: str, problem: object) -> ToolResult:
        """Create the error result of a call of `tool_name` that completed, but whose output has `problem`.

        The call has had its side effect, so it must not be repeated.
        """
        message = f'The tool "{tool_name}" ran, but its result cannot be used: {problem}.'
        return cls(error=message, metadata={"interrupted": True, "unusable": True})

    @classmethod
    def from_invalid_arguments(cls, tool_name: str, problem: object) -> ToolResult:
        """Create the error result of a call of `tool_name` that did not start because of `problem`."""
        return cls(error=f"{ARGUMENT_ERROR_PREFIX}{tool_name}: {problem}")

    @classmethod
    def from_exception(cls, error: BaseException) -> ToolResult:
        """Create the error result of a call that raised `error`, with its traceback in `metadata`."""
        name, text = type(error).__name__, str(error)
        if isinstance(error, SystemExit):
            text = f"{name}: the tool called sys.exit({error.code!r}) instead of returning"
        elif not (isinstance(error, SynapseError) and text):
            text = f"{name}: {text}" if text else name
        return cls(error=text, metadata=extract_traceback(error))


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """A call whose arguments are valid. `run()` calls the tool with exactly `arguments`."""

    arguments: NormalizedArguments
    run: Callable[[], Awaitable[ToolResult]]


class BaseTool(ABC):
    """The base class of tools. Subclass it where a decorated function is not enough.

    Attributes:
        name: The name by which planners and rules refer to it.
        description: The description that a model reads.
        parameters: The JSON Schema of the arguments.
        polls: Whether the same call may give a new result, and so is never redundant.
        repeatable: Whether it is safe to run an interrupted call again.
        pool: The worker pool that it must run in, if any.
    """

    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}  # noqa: RUF012
    polls: bool = False
    """The same call may give a new result, so it is never redundant."""
    repeatable: bool = True
    """False if running an interrupted call again could do harm."""
    pool: str | None = None
    """The kind of worker that it needs, if any."""

    @property
    def declared_repeatable(self) -> bool | None:
        """`repeatable` if the instance or a subclass sets it, or None if it has the default value."""
        namespaces = (vars(owner) for owner in (self, *type(self).__mro__) if owner is not BaseTool)
        return self.repeatable if any("repeatable" in namespace for namespace in namespaces) else None

    @property
    def argument_adapter(self) -> TypeAdapter[Any] | None:
        """The pydantic type that validates the arguments, if there is one."""
        return None

    def get_disambiguated_name(self, ordinal: int) -> str | None:
        """Return its name as the `ordinal`th of several tools with the same name, or None if that is an
        error.
        """
        return None

    def prepare_call(
        self, arguments: dict[str, Any], stored: NormalizedArguments | None = None
    ) -> PreparedCall:
        """Validate and normalize the proposed `arguments`. This one adds the defaults in `parameters`.

        Args:
            arguments: The JSON arguments as they were proposed, which must not be mutated.
            stored: The result of normalizing `arguments` earlier, which the call must then use.

        Raises:
            InvalidArgumentsError: `arguments` are invalid.
        """
        normalized = stored or apply_schema_defaults(self.parameters, arguments)
        # The tool gets a copy, because it may mutate its arguments, which the run's events share.
        return PreparedCall(normalized, lambda: self.run(**copy_as_json(normalized.values)))

    @abstractmethod
    async def run(self, /, **arguments: Any) -> ToolResult:
        """Call the tool with the JSON `arguments`. The engine converts an exception to an error result."""
