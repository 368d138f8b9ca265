"""Derives a tool's JSON Schema from a function's annotations and docstring, and converts JSON arguments to
its types.

It looks through partials, decorators and callable objects, so that bound arguments stay hidden from the
model.
"""

import functools
import inspect
import math
import types
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NotRequired, Optional, Required, TypedDict, Unpack, get_args, get_origin

import docstring_parser
from pydantic import TypeAdapter, with_config
from pydantic.fields import FieldInfo

from neuron_core.errors import UsageError
from neuron_core.schema import idempotence
from neuron_core.schema.generator import SchemaGenerator
from neuron_core.schema.references import has_references, inline_definitions
from neuron_core.schema.stored_fields import validate_stored_form
from neuron_core.tools.annotations import read_signature, resolve_annotation, resolve_field_types
from neuron_core.tools.arguments import InvalidArgumentsError
from neuron_core.tools.base import BaseTool
from neuron_core.tools.typed_arguments import ArgumentConverter

type Function = Callable[..., Any]


def iter_wrapper_chain(function: Any) -> Iterator[Any]:
    """Yield `function`, then each callable that it wraps as a partial, a decorator or a callable object."""
    while function is not None:
        yield function
        function = function.func if isinstance(function, functools.partial) else _get_wrapped(function)


def _get_wrapped(function: Any) -> Any:
    if (wrapped := getattr(function, "__wrapped__", None)) is not None or inspect.isclass(function):
        return wrapped
    # An object's `__call__` may itself be decorated, or be a `partialmethod`.
    call = function.__call__ if callable(function) else None
    return call if inspect.ismethod(call) or isinstance(call, functools.partial) else None


def get_function_name(function: Function) -> str:
    """Return the `__name__` that was assigned to a partial, else the name of the function that it wraps."""
    partial_names = (
        vars(layer).get("__name__")
        for layer in iter_wrapper_chain(function)
        if isinstance(layer, functools.partial)
    )
    source = _find_user_callable(function)
    return next(filter(None, partial_names), getattr(source, "__name__", type(source).__name__))


def _find_user_callable(function: Function) -> Any:
    """Return the outermost layer that the user wrote. A decorator around a partial copies `partial`'s
    docstring.
    """
    non_tool_layers = (layer for layer in iter_wrapper_chain(function) if not isinstance(layer, BaseTool))
    return next(layer for layer in non_tool_layers if layer.__doc__ != functools.partial.__doc__)


def get_description(function: Function) -> str:
    """Return the docstring of `function` without its sections on arguments, results and errors."""
    parsed = docstring_parser.parse(text := _get_docstring(function))
    has_sections = parsed.params or parsed.returns or parsed.raises
    return ((parsed.description or "") if has_sections else text).strip()


def get_unbound_parameters(function: Function, tool_name: str) -> list[inspect.Parameter]:
    """Return the parameters of `function` that no partial has bound. Python itself lets a caller override
    those.

    Their annotations are not resolved: use `get_parameter_type`.

    Raises:
        UsageError: The signature cannot be read, or a partial's arguments do not match it. The message names
            `tool_name`.
    """
    try:
        parameters = read_signature(_build_signature_proxy(function)).parameters
    except ValueError as error:
        # Report only the cause, because `error` quotes the bound values, which may be secrets.
        if isinstance(error.__cause__, TypeError):
            raise UsageError(
                f'The partial of "{tool_name}" does not match its signature: {error.__cause__}.'
            ) from None
        raise UsageError(f'"{tool_name}" has no signature to read. Wrap it in a Python function.') from None
    return [parameter for name, parameter in parameters.items() if name not in _get_bound_keywords(function)]


def _build_signature_proxy(function: Function) -> Function:
    """Return a callable with the effective signature of `function`, for inspection only.

    `functools.wraps` hides the arguments that a partial has bound or that a decorator supplies.
    """
    if isinstance(function, functools.partial):
        return functools.partial(_build_signature_proxy(function.func), *function.args, **function.keywords)
    if inspect.ismethod(function):
        return types.MethodType(_build_signature_proxy(function.__func__), function.__self__)
    wrapped = _get_wrapped(function)
    if wrapped is None or hasattr(function, "__signature__"):
        return function
    wrapped_proxy = _build_signature_proxy(wrapped)
    if not inspect.isfunction(function):
        return wrapped_proxy
    wrapper_signature = read_signature(function, follow_wrapped=False)
    forwards_arguments = any(
        parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in wrapper_signature.parameters.values()
    )
    if (
        forwards_arguments
        or not wrapper_signature.parameters.keys() < read_signature(wrapped_proxy).parameters.keys()
    ):
        return wrapped_proxy

    def signature_holder() -> None: ...

    signature_holder.__signature__ = wrapper_signature  # type: ignore[attr-defined]
    return signature_holder


class ToolSignature:
    """The parameters of `function` as a model sees them. `tool_name` is for error messages.

    Attributes:
        schema: The JSON Schema of the arguments, with descriptions and defaults.
        adapter: Validates the arguments.
        converter: Converts the result of `validate_arguments` to JSON and back.

    Raises:
        UsageError: A required parameter cannot be described in JSON, or `function` is an unbound method.
    """

    def __init__(self, function: Function, tool_name: str) -> None:
        parameters = get_unbound_parameters(function, tool_name)
        if parameters and str(parameters[0]) == "self":
            raise UsageError(
                f'The tool "{tool_name}" is a method of a class. Pass the bound method of an instance.'
            )
        named_parameters = [
            parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        fields = {
            parameter.name: field_type
            for parameter in named_parameters
            if (field_type := _build_field_type(parameter, function, tool_name)) is not None
        }
        var_keyword = next(
            (parameter for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD), None
        )
        unpacked_fields = _get_unpacked_fields(var_keyword, function) if var_keyword else {}
        fields |= {
            key: field_type
            for key, field_type in unpacked_fields.items()
            if key not in _get_bound_keywords(function)
        }
        self.adapter = _build_adapter(fields, allows_extra=bool(var_keyword and not unpacked_fields))
        self._positional_parameters = [
            parameter for parameter in named_parameters if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        self._hidden_names = _get_bound_keywords(function) | {
            parameter.name for parameter in named_parameters if parameter.name not in fields
        }
        self._defaults = {
            parameter.name: parameter.default
            for parameter in named_parameters
            if parameter.name in fields
            and parameter.default is not parameter.empty
            and not isinstance(parameter.default, FieldInfo)
        }
        schema = self.adapter.json_schema(schema_generator=SchemaGenerator)
        self.converter = ArgumentConverter(self.adapter, schema)
        self.schema = inline_definitions(schema)
        if "$defs" in schema and has_references(self.schema):
            self.schema = {"$defs": schema["$defs"], **self.schema}
        descriptions = {
            parameter.arg_name: parameter.description
            for parameter in docstring_parser.parse(_get_docstring(function)).params
        }
        for parameter in named_parameters:
            field = self.schema["properties"].get(parameter.name, {})
            annotated_descriptions = (
                metadata
                for metadata in _get_annotated_metadata(fields.get(parameter.name))
                if isinstance(metadata, str)
            )
            if description := next(annotated_descriptions, descriptions.get(parameter.name)):
                field.setdefault("description", " ".join(description.split()))
            if type(default := parameter.default) in (str, int, bool) or (
                type(default) is float and math.isfinite(default)
            ):
                field.setdefault("default", default)

    def validate_arguments(self, arguments: dict[str, Any], *, may_be_validated: bool) -> dict[str, Any]:
        """Convert the JSON `arguments` to the annotated types, such as dates and models, with defaults.

        Args:
            arguments: The call's arguments, by name.
            may_be_validated: Whether the annotations' validators may have been applied to them before.

        Raises:
            InvalidArgumentsError: An argument names a parameter that is bound or hidden.
            pydantic.ValidationError: An argument is invalid.
            NonIdempotentValidatorError: `may_be_validated` is true, and a validator is not idempotent.
        """
        if forbidden_names := sorted(self._hidden_names & arguments.keys()):  # `**kwargs` would accept them.
            raise InvalidArgumentsError(f'"{forbidden_names[0]}" cannot be set. Leave it out.')
        values: dict[str, Any]
        if may_be_validated:
            values = idempotence.validate_idempotently(self.adapter, arguments, may_be_validated=True)
        else:
            values = validate_stored_form(self.adapter, arguments)
        defaults = {name: default for name, default in self._defaults.items() if name not in values}
        return {**values, **defaults}

    def bind_arguments(
        self, values: dict[str, Any], proposed: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Split `values`, which were validated from `proposed`, into positional and keyword arguments."""
        # An unchanged default is not passed, because a decorator may supply that parameter itself.
        keywords = {
            name: value
            for name, value in values.items()
            if name in proposed or name not in self._defaults or value is not self._defaults[name]
        }
        return [
            keywords.pop(parameter.name, parameter.default) for parameter in self._positional_parameters
        ], keywords


def get_parameter_type(parameter: inspect.Parameter, function: Function) -> Any:
    """Return the resolved annotation of `parameter` of `function`, or `Any`. Raises NameError for an
    undefined name.
    """
    innermost = list(iter_wrapper_chain(function))[-1]
    return (
        Any
        if parameter.annotation is parameter.empty
        else resolve_annotation(parameter.annotation, innermost)
    )


def _build_field_type(parameter: inspect.Parameter, function: Function, tool_name: str) -> Any:
    """Return the parameter's `TypedDict` field type, or None to hide an optional non-JSON one, such as a
    client.
    """
    default = parameter.default
    is_required = default is parameter.empty or (isinstance(default, FieldInfo) and default.is_required())
    try:
        field_type = get_parameter_type(parameter, function)
        # Pydantic gives `type` a schema that allows any value, but then rejects every JSON value.
        if type in (field_type, get_origin(field_type)):
            raise TypeError("it is a class")
        # Treat the common `limit: int = None` as `int | None`.
        if default is None and field_type is not Any and not _get_annotated_metadata(field_type):
            field_type = Optional[field_type]  # noqa: UP045
        field_type = Annotated[field_type, default] if isinstance(default, FieldInfo) else field_type
        _build_adapter({parameter.name: field_type}, allows_extra=False).json_schema()
    except Exception as error:  # An annotation is the user's code, and may raise anything.
        if not is_required and not isinstance(default, FieldInfo | str | int | float):
            return None
        raise UsageError(
            f'The tool "{tool_name}" has a parameter, "{parameter.name}", whose type cannot be described '
            f"in JSON ({str(error).splitlines()[0].split('. ')[0]}). Annotate it with str, int, float, bool, "
            "list, dict or a pydantic model, or fix its value with functools.partial."
        ) from None
    return field_type if is_required else NotRequired[field_type]


def _get_unpacked_fields(var_keyword: inspect.Parameter, function: Function) -> dict[str, Any]:
    """Return the fields of `Options` for `**options: Unpack[Options]`, or none for any other annotation."""
    try:
        parameter_type = get_parameter_type(var_keyword, function)
        if get_origin(parameter_type) is not Unpack:
            return {}
        (typed_dict,) = get_args(parameter_type)
        hints = resolve_field_types(typed_dict)
        fields = {
            key: NotRequired[hint]
            if key in typed_dict.__optional_keys__ and get_origin(hint) is not Required
            else hint
            for key, hint in hints.items()
        }
        _build_adapter(fields, allows_extra=False).json_schema()
    except Exception:  # The tool then accepts any argument, as with an unannotated `**kwargs`.
        return {}
    return fields


def _build_adapter(fields: dict[str, Any], allows_extra: bool) -> TypeAdapter[Any]:
    arguments_type = TypedDict("Arguments", fields)  # type: ignore[misc]
    return TypeAdapter(with_config(extra="allow" if allows_extra else "forbid")(arguments_type))


def _get_bound_keywords(function: Function) -> set[str]:
    return {
        name
        for layer in iter_wrapper_chain(function)
        if isinstance(layer, functools.partial)
        for name in layer.keywords
    }


def _get_docstring(function: Function) -> str:
    source = _find_user_callable(function)
    is_instance = not inspect.isroutine(source) and not inspect.isclass(source)
    return inspect.getdoc(source) or (is_instance and inspect.cleandoc(source.__call__.__doc__ or "")) or ""


def _get_annotated_metadata(field_type: Any) -> tuple[Any, ...]:
    field_type = (
        field_type.__args__[0] if getattr(field_type, "__origin__", None) is NotRequired else field_type
    )
    return getattr(field_type, "__metadata__", ())
