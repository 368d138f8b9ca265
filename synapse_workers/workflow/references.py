"""Resolves the `module:name` references by which a workflow file names functions and pydantic models."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from neuron_core.error_text import format_suggestion
from neuron_core.errors import UsageError
from neuron_core.text_files import read_text
from synapse_workers.workflow.shadowed_modules import import_shadowed_module


def resolve_reference(reference: str, workflow_file: Path) -> Any:
    """Import and return the object that `reference` names. A module beside `workflow_file` takes precedence.

    Raises:
        UsageError: If the import fails or the name is missing, with the reference's line in the file.
    """
    module_name, _, name = reference.partition(":")
    try:
        module = _import_module(module_name, workflow_file.resolve().parent)
    except (Exception, SystemExit) as error:
        hint = (
            f"Put {error.name}.py beside the workflow file, or install it."
            if isinstance(error, ModuleNotFoundError) and module_name.split(".")[0] == error.name
            else _describe_error_location(error)
        )
        message = f'"{reference}" cannot be imported: {type(error).__name__}: {error}. {hint}'
        raise UsageError(f"{locate_reference(reference, workflow_file)}: {message}".strip()) from None
    target, owner = module, module_name
    for attribute in name.split("."):
        prefix = f"{owner}:" if target is module else f"{owner}."
        if not hasattr(target, attribute):
            hint = format_suggestion(
                prefix + attribute, (prefix + other for other in dir(target)), cutoff=0.8
            )
            raise UsageError(
                f'{locate_reference(reference, workflow_file)}: {owner} has no "{attribute}".{hint}'
            )
        target, owner = getattr(target, attribute), prefix + attribute
    return target


def _import_module(name: str, directory: Path) -> ModuleType:
    top_level_name = name.partition(".")[0]
    local_path = next(
        (
            path
            for path in (directory / f"{top_level_name}.py", directory / top_level_name / "__init__.py")
            if path.exists()
        ),
        None,
    )
    if (local_path or (directory / top_level_name).is_dir()) and str(directory) not in sys.path:
        # Appended last, so that the user's modules can import each other but cannot shadow a library.
        sys.path.append(str(directory))
    spec_on_path = importlib.util.find_spec(top_level_name) if local_path else None
    if not local_path or (
        spec_on_path and spec_on_path.origin and Path(spec_on_path.origin).resolve() == local_path
    ):
        return importlib.import_module(name)
    return import_shadowed_module(name, directory)


def _describe_error_location(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return "" if frame.filename.startswith("<") else f"See {frame.filename}:{frame.lineno}."


def locate_reference(reference: str, file: Path) -> str:
    """Return `FILE:LINE` for the first line of `file` that contains `reference`, or else just the path."""
    lines = read_text(file).split("\n")
    line_number = next((number for number, line in enumerate(lines, start=1) if reference in line), None)
    return f"{file}:{line_number}" if line_number else str(file)


def build_validation_context(
    workflow_file: Path, allowed_names: Collection[str] | None = None
) -> dict[str, Any]:
    """Return the pydantic validation context that binds a workflow's schemas to their pydantic models.

    Args:
        workflow_file: The file beside which modules are looked up.
        allowed_names: The only references that may be imported. By default, any may.
    """
    return {
        "find_model": lambda name: (
            resolve_reference(name, workflow_file) if allowed_names is None or name in allowed_names else None
        )
    }
