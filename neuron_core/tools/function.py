"""Wraps Python functions as tools: the `tool` decorator, `FunctionTool`, and whole-payload tools."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import threading
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, overload

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from neuron_core.errors import UsageError
from neuron_core.schema import idempotence
from neuron_core.schema.references import resolve_reference
from neuron_core.schema.stored_fields import map_alternative_paths
from neuron_core.serialization.json_values import MAX_ITEMS, copy_as_json, format_json_path
from neuron_core.tools.arguments import InvalidArgumentsError, NormalizedArguments
from neuron_core.tools.base import BaseTool, PreparedCall, ToolResult
from neuron_core.tools.copied_fields import add_copied_fields, reports_copied_fields
from neuron_core.tools.signature import (
    Function,
    ToolSignature,
    get_description,
    get_function_name,
    get_parameter_type,
    get_unbound_parameters,
    iter_wrapper_chain,
)
from neuron_core.tools.threads import CallOutcome, run_in_thread
from neuron_core.tools.typed_arguments import ArgumentConverter


class FunctionTool(BaseTool):
    """A tool that calls a sync or async function. The tool itself remains callable as that function.

    A sync function runs on a thread, and an async one in its own task. `tool` describes the arguments. Each
    that is None is inherited from a wrapped `FunctionTool`, if there is one.

    Raises:
        UsageError: `function` is not callable.
    """

    _arguments_may_be_validated = False

    def __init__(
        self,
        function: Function,
        name: str | None = None,
        description: str | None = None,
        polls: bool | None = None,
        repeatable: bool | None = None,
    ) -> None:
        if not callable(function):
            raise UsageError(f"A tool must be a function or a BaseTool, not {type(function).__name__}.")
        # A partial or a decorator around a tool inherits its options, most importantly `repeatable=False`.
        wrapped_tool = next(
            (layer for layer in iter_wrapper_chain(function) if isinstance(layer, FunctionTool)), None
        )
        self.function: Function = (
            wrapped_tool.function if wrapped_tool and wrapped_tool is function else function
        )
        self.__wrapped__ = self.function
        self.name = name or (wrapped_tool.name if wrapped_tool else get_function_name(function))
        if description is None:
            description = wrapped_tool.description if wrapped_tool else get_description(function)
        self.description = description
        self.polls = bool(wrapped_tool and wrapped_tool.polls) if polls is None else polls
        if repeatable is None and wrapped_tool:
            repeatable = wrapped_tool.declared_repeatable
        if repeatable is not None:
            self.repeatable = repeatable
        self.is_async = inspect.iscoroutinefunction(self.function)

    # Computed on first use, because annotations may name classes that the user's module defines later.
    @functools.cached_property
    def _signature(self) -> ToolSignature:
        return ToolSignature(self.function, self.name)

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:  # type: ignore[override]
        """The JSON Schema of the arguments. Raises UsageError if an annotation has none."""
        schema: dict[str, Any] = self._signature.schema
        return schema

    @property
    def argument_adapter(self) -> TypeAdapter[Any] | None:
        return self._signature.adapter

    def get_disambiguated_name(self, ordinal: int) -> str | None:
        # Partials, methods and closures of one function share its name. For plain functions it is an error.
        is_bound = not inspect.isfunction(self.function) or self.function.__closure__
        return f"{self.name}_{ordinal}" if is_bound else None

    def __get__(self, instance: object, owner: type) -> FunctionTool:
        """Bind a method that is decorated with `@tool`, so that each instance has its own tool."""
        class_name = getattr(self.function, "__qualname__", "").rpartition(".")[0]
        is_method = inspect.isfunction(self.function) and any(
            base_class.__qualname__ == class_name for base_class in owner.__mro__
        )
        if instance is None or not is_method:
            return self
        bound_method = types.MethodType(self.function, instance)
        return FunctionTool(bound_method, self.name, self.description, self.polls, self.declared_repeatable)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def prepare_call(
        self, arguments: dict[str, Any], stored: NormalizedArguments | None = None
    ) -> PreparedCall:
        converter = self._signature.converter
        with _translate_validation_errors():
            values = self._validate_arguments(arguments)
            if stored:
                values = converter.restore(values, arguments, stored.values)
            normalized = stored or converter.to_json(values, arguments)
        return self._build_prepared_call(normalized, values, arguments)

    def _build_prepared_call(
        self, normalized: NormalizedArguments, values: Any, arguments: dict[str, Any]
    ) -> PreparedCall:
        if getattr(self.run, "__func__", None) is FunctionTool.run:
            return PreparedCall(normalized, lambda: self._call_function(values, arguments))
        # A subclass or a stub has replaced `run`, which expects arguments that are not yet validated.
        return PreparedCall(normalized, lambda: self.run(**copy_as_json(arguments)))

    async def run(self, /, **arguments: Any) -> ToolResult:
        try:
            with _translate_validation_errors():
                values = self._validate_arguments(arguments)
        except InvalidArgumentsError as error:
            return ToolResult.from_invalid_arguments(self.name, error)
        return await self._call_function(values, arguments)

    def _validate_arguments(self, arguments: dict[str, Any]) -> Any:
        return self._signature.validate_arguments(
            arguments, may_be_validated=self._arguments_may_be_validated
        )

    def _call_function(self, values: Any, arguments: dict[str, Any]) -> Awaitable[ToolResult]:
        args, kwargs = self._signature.bind_arguments(values, arguments)
        return self._invoke_function(functools.partial(self.function, *args, **kwargs))

    def _invoke_function(self, bound_function: Callable[[], Any]) -> Awaitable[ToolResult]:
        call = self._run_function(bound_function)
        if reports_copied_fields.get() and isinstance(bound_function, functools.partial):
            return add_copied_fields((bound_function.args, bound_function.keywords), call)
        return call

    async def _run_function(self, bound_function: Callable[[], Any]) -> ToolResult:
        pending_outcome = (
            _run_in_task(bound_function)
            if self.is_async
            else run_in_thread(lambda: _drain_generator(bound_function(), self.name))
        )
        value, error = await pending_outcome
        if inspect.isasyncgen(value):
            value = _drain_async_generator(value)
        if inspect.isawaitable(value):  # This includes an async function behind a sync decorator.
            value, error = await _run_in_task(lambda: value)
        if error is None:
            return value if isinstance(value, ToolResult) else ToolResult(value)
        if isinstance(error, Exception | SystemExit | KeyboardInterrupt | asyncio.CancelledError):
            return ToolResult.from_exception(error)
        raise error  # A host's control-flow exception, such as one that suspends the run.


@contextlib.contextmanager
def _translate_validation_errors() -> Iterator[None]:
    """Raise each failure of validation as an `InvalidArgumentsError`."""
    try:
        yield
    except ValidationError as error:
        problems = (
            f'"{format_json_path(list(detail["loc"]))}": {detail["msg"]}' for detail in error.errors()
        )
        raise InvalidArgumentsError("; ".join(problems)) from None
    except idempotence.NonIdempotentValidatorError as error:
        raise InvalidArgumentsError(str(error)) from None


def _drain_generator(value: Any, tool_name: str) -> Any:
    """Read a generator into a list. Its body runs as it is read, which must be on the tool's thread, under
    its timeout.
    """
    try:
        return list(itertools.islice(value, MAX_ITEMS)) if inspect.isgenerator(value) else value
    except Exception as error:
        if value.__name__ != "<genexpr>":  # A function that returned a generator expression has completed.
            raise
        return ToolResult.from_unusable_output(tool_name, repr(error))


async def _drain_async_generator(generator: AsyncIterator[Any]) -> list[Any]:
    items = []
    async for item in generator:
        items.append(item)
        if len(items) == MAX_ITEMS:
            break
    return items


async def _run_in_task(start: Callable[[], Awaitable[Any]]) -> CallOutcome:
    """Await `start()` in a separate task, so that a function that suppresses cancellation cannot block the
    run.
    """

    async def capture_outcome() -> CallOutcome:
        try:
            return await start(), None
        except GeneratorExit:
            raise
        except BaseException as error:
            # Ctrl-C reaches only the main thread. On any other, the function raised the exception.
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            return None, error

    task = asyncio.create_task(capture_outcome())
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.cancel()
        raise


class _PayloadTool(FunctionTool):
    """Passes all arguments as one value to the parameter `payload_parameter`, or calls a function that has
    none.
    """

    def __init__(self, source: FunctionTool, payload_parameter: inspect.Parameter | None) -> None:
        super().__init__(source)
        self.parameters = {"type": "object"}
        self._payload_parameter = payload_parameter
        self._model_adapter = (
            _build_model_adapter(payload_parameter, source.function) if payload_parameter else None
        )

    @property
    def argument_adapter(self) -> TypeAdapter[Any] | None:
        return self._model_adapter

    @functools.cached_property
    def _converter(self) -> ArgumentConverter:
        assert self._model_adapter
        try:
            schema = self._model_adapter.json_schema()
        except PydanticUserError:  # A payload's model needs no JSON Schema.
            schema = {}
        return ArgumentConverter(self._model_adapter, schema)

    def prepare_call(
        self, arguments: dict[str, Any], stored: NormalizedArguments | None = None
    ) -> PreparedCall:
        if not self._model_adapter:
            return PreparedCall(NormalizedArguments(arguments), lambda: self.run(**copy_as_json(arguments)))
        with _translate_validation_errors():
            payload = self._validate_arguments(arguments)
            normalized = self._converter.to_json(payload, arguments)
            if stored:
                stored_fields = {key: stored.values[key] for key in normalized.values if key in stored.values}
                payload = self._converter.restore(payload, arguments, stored_fields)
        # Rules can also read the payload's fields that the model ignores, and a field under its other names.
        synonyms = {
            str(path[0]): normalized.values[key]
            for key, paths in map_alternative_paths(self._model_adapter).items()
            for path in paths
            if key in normalized.values and len(path) == 1 and path[0] in arguments
        }
        values = arguments | synonyms | normalized.values
        normalized = stored or NormalizedArguments(values, normalized.defaulted_paths)
        return self._build_prepared_call(normalized, payload, arguments)

    def _validate_arguments(self, arguments: dict[str, Any]) -> Any:
        if not self._model_adapter:
            return arguments
        return idempotence.validate_idempotently(self._model_adapter, arguments, may_be_validated=True)

    def _call_function(self, values: Any, arguments: dict[str, Any]) -> Awaitable[ToolResult]:
        return self._invoke_function(
            functools.partial(self.function, values) if self._payload_parameter else self.function
        )


def with_idempotent_validation(source: BaseTool) -> BaseTool:
    """Return a variant of `source` for arguments that its pydantic models may have validated before.

    The variant returns an error instead of applying a validator that is not idempotent.
    """
    if isinstance(source, FunctionTool):
        source = copy.copy(source)
        source._arguments_may_be_validated = True
    return source


def _build_model_adapter(parameter: inspect.Parameter, function: Function) -> TypeAdapter[Any] | None:
    try:
        parameter_type = get_parameter_type(parameter, function)
    except Exception:  # An annotation that cannot be resolved is ignored, and the function gets a dict.
        return None
    is_model = inspect.isclass(parameter_type) and (
        issubclass(parameter_type, BaseModel) or dataclasses.is_dataclass(parameter_type)
    )
    return TypeAdapter(parameter_type) if is_model else None


def _accepts_object(parameter: inspect.Parameter, function: Function) -> bool:
    try:
        schema = TypeAdapter(get_parameter_type(parameter, function)).json_schema()
    except Exception:  # An annotation that has no JSON Schema is ignored.
        return True

    def allows_object(subschema: dict[str, Any]) -> bool:
        if "$ref" in subschema:
            return allows_object(resolve_reference(subschema["$ref"], schema))
        if branches := subschema.get("anyOf", subschema.get("oneOf")):
            return any(map(allows_object, branches))
        return "object" in subschema.get("type", "object") and not subschema.keys() & {"enum", "const"}

    return allows_object(schema)


def build_payload_tool(source: Function | BaseTool) -> BaseTool:
    """Return a tool that passes the whole payload to the first parameter of `source`, if it has one.

    The payload is passed as a dict, or as the pydantic model or dataclass that the annotation names. If the
    function has several required parameters, or its first cannot be an object, the result is an ordinary
    tool, whose parameters the payload's fields fill by name.

    Raises:
        UsageError: `source` is not callable, or has no readable signature.
    """
    function_tool = tool(source)
    if not isinstance(function_tool, FunctionTool) or isinstance(function_tool, _PayloadTool):
        return function_tool
    if parameters := get_unbound_parameters(function_tool.function, function_tool.name):
        first_parameter, *other_parameters = parameters
        is_field = not _accepts_object(first_parameter, function_tool.function)
        has_other_required = any(
            parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
            for parameter in other_parameters
        )
        if (
            is_field
            or has_other_required
            or first_parameter.kind in (first_parameter.KEYWORD_ONLY, first_parameter.VAR_KEYWORD)
        ):
            return function_tool
    return _PayloadTool(function_tool, parameters[0] if parameters else None)


@overload
def tool(function: BaseTool, /) -> BaseTool: ...
@overload
def tool(
    function: Function,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    polls: bool = False,
    repeatable: bool | None = None,
) -> FunctionTool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    polls: bool = False,
    repeatable: bool | None = None,
) -> Callable[[Function], FunctionTool]: ...
def tool(function: Function | BaseTool | None = None, /, **options: Any) -> Any:
    """Wrap `function` as a tool. Use it as `@tool`, `@tool(...)` or `tool(function, ...)`.

    The tool's schema comes from the function's annotations.

    Args:
        function: A sync or async callable. A `BaseTool` is returned unchanged if no option is given.
        name: The tool's name. The default is the function's.
        description: The description that a model reads. The default is from the function's docstring.
        polls: Whether the same call may give a new result, and so may be repeated after it succeeded.
        repeatable: Whether it is safe to run an interrupted call again. By default it is, unless a
            workflow's `at_most` guarantee counts the call.

    Returns:
        The tool, or a decorator if `function` is omitted.

    Raises:
        UsageError: `function` is not callable.
    """
    if function is None:
        return functools.partial(tool, **options)
    if isinstance(function, BaseTool) and not options:
        return function
    return FunctionTool(function, **options)  # type: ignore[arg-type]
