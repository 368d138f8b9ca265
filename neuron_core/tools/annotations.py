"""Reads the annotations of a user's function, even if they use names that are imported under `TYPE_CHECKING`.

Annotations are evaluated lazily (PEP 649), and `inspect.signature` evaluates all of them by default. Here a
signature is read with forward references instead, and each annotation is resolved only when it is needed.
"""

import ast
import contextlib
import inspect
import types
import typing
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def read_signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return `inspect.signature(function)`, with a `ForwardRef` for each annotation that cannot be evaluated.

    Raises:
        ValueError: `function` has no signature, or is a partial whose arguments do not match it.
    """
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)


def resolve_annotation(annotation: Any, owner: Any) -> Any:
    """Evaluate the strings and forward references in `annotation`, and return the type.

    Args:
        annotation: An annotation from `read_signature`.
        owner: The function or class that has the annotation. Names are looked up in its module.

    Raises:
        NameError: A name is neither defined in the module nor imported under `TYPE_CHECKING`.
    """
    module = inspect.getmodule(owner)
    namespace = getattr(owner, "__globals__", vars(module) if module else {})
    # `get_type_hints` evaluates every annotation of its argument, so it gets an object with only this one.
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        hints = typing.get_type_hints(holder, namespace, include_extras=True)
    except NameError:
        namespace = _load_type_checking_names(module, namespace)
        hints = typing.get_type_hints(holder, namespace, include_extras=True)
    return hints["value"]


def resolve_field_types(typed_dict: type) -> dict[str, Any]:
    """Return the type of each field of `typed_dict`. Raises NameError as `resolve_annotation` does."""
    try:
        return typing.get_type_hints(typed_dict, include_extras=True)
    except NameError:
        hints = typing.get_type_hints(typed_dict, include_extras=True, format=Format.FORWARDREF)
        return {name: resolve_annotation(hint, typed_dict) for name, hint in hints.items()}


def _load_type_checking_names(module: types.ModuleType | None, namespace: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `namespace` in which the imports under the module's `if TYPE_CHECKING` have run."""
    namespace = dict(namespace)
    with contextlib.suppress(OSError, TypeError):  # The module has no source code.
        for block in ast.parse(inspect.getsource(module)).body:  # type: ignore[arg-type]
            if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
                for statement in block.body:
                    # A stub-only package cannot be imported, and this annotation may not need it.
                    with contextlib.suppress(ImportError):
                        if isinstance(statement, ast.Import | ast.ImportFrom):
                            exec(ast.unparse(statement), namespace)
    return namespace
