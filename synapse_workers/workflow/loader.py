"""Reads a workflow file and its child workflows, and reports each error with its file and line.

It runs no solver, and the only user code that it imports are the pydantic models that schemas name.
`synapse_workers.loading.load_workflow` adds the checks of routes and fields.
"""

import os
import re
import tomllib
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import ValidationError

from neuron_core.error_text import escape_unprintable, format_suggestion
from neuron_core.errors import UsageError
from neuron_core.serialization.toml.line_index import LineIndex
from neuron_core.serialization.toml.parser import parse_toml
from neuron_core.text_files import read_text
from solvers.rulebooks.dmn.document import is_dmn_file
from synapse_workers.workflow import key_validation
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
from synapse_workers.workflow.references import build_validation_context
from synapse_workers.workflow.rulebooks import pin_rulebooks
from synapse_workers.workflow.workflow_tree import attach_descendants, rebuild_workflow


def raise_diagnostics(workflow: Workflow, diagnostics: Iterable[Diagnostic]) -> None:
    """Raise a `UsageError` that lists any `diagnostics` with their lines in the file of `workflow`."""
    if reported := list(diagnostics):
        assert workflow.path
        raise _build_usage_error(workflow.path, reported)


def read_workflow(source: str | os.PathLike[str]) -> Workflow:
    """Read the workflow `source`, a path or the name of an installed workflow, with its descendants.

    The result has valid keys, but may still have any of the errors that `synapse check` reports.

    Raises:
        UsageError: If a file is missing, is not valid TOML or has an invalid key.
    """
    workflows: dict[Path, Workflow] = {}
    root = _read_tree(_locate_file(source), workflows)
    return attach_descendants({workflow.name: workflow for workflow in workflows.values()}, root.name)


def _read_tree(path: Path, workflows: dict[Path, Workflow]) -> Workflow:
    """Read the workflow at `path` and its descendants into `workflows`, reading each file only once."""
    if (resolved_path := path.resolve()) in workflows:
        return workflows[resolved_path]
    workflow = _read_file(path)
    if other_path := next((other.path for other in workflows.values() if other.name == workflow.name), None):
        raise UsageError(
            f'{format_path(other_path)} and {format_path(path)} are both named "{workflow.name}". Rename one.'
        )
    workflows[resolved_path], child_names = workflow, {}
    for name, role in workflow.roles.items():
        for file in role.child_files:
            if not os.path.isfile(child_path := Path(os.path.normpath(resolved_path.parent / file))):
                hint = format_suggestion(file, (other.name for other in resolved_path.parent.glob("*.toml")))
                location = ("roles", name, "workflow" if role.workflow else "tools")
                raise _build_usage_error(
                    path, [Diagnostic(location, f'there is no workflow file "{file}".{hint}')]
                )
            child_names[file] = _read_tree(child_path, workflows).name
    if child_names:
        workflows[resolved_path] = rebuild_workflow(workflow, child_names=child_names)
    return workflows[resolved_path]


def _read_file(path: Path) -> Workflow:
    data = {} if is_dmn_file(path) else parse_toml(read_text(path), format_path(path))
    if is_dmn_file(path) or ("decides" in data and "roles" not in data):
        hint = 'Use "synapse decide", or name it in a role: rulebook = { file = ... }.'
        raise UsageError(escape_unprintable(f"{format_path(path)} is a rulebook, not a workflow. {hint}"))
    diagnostics = [
        *key_validation.find_non_json_values(data),
        *(
            key_validation.diagnose_unknown_key((key,))
            for key in key_validation.LOADER_ONLY_FIELDS & data.keys()
        ),
    ]
    if diagnostics:
        raise _build_usage_error(path, diagnostics)
    default_name = re.sub(r"[^A-Za-z0-9_-]+", "-", path.stem).lstrip("_-").rstrip("-")[:80] or "workflow"
    try:
        workflow = Workflow.model_validate(
            {"name": default_name, **data, "path": path}, context=build_validation_context(path)
        )
    except ValidationError as error:
        raise _build_usage_error(path, key_validation.translate_validation_error(error)) from None
    if diagnostics := list(key_validation.find_semantic_errors(workflow)):
        raise _build_usage_error(path, diagnostics)
    workflow, diagnostics = pin_rulebooks(workflow, path.parent)
    if diagnostics:
        raise _build_usage_error(path, diagnostics)
    return workflow


def read_line_index(path: Path) -> LineIndex:
    """Return the index from keys to line numbers for the TOML file at `path`.

    Raises:
        tomllib.TOMLDecodeError: If the file is no longer valid TOML.
    """
    text = read_text(path)
    tomllib.loads(text)
    return LineIndex(text)


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, and otherwise unchanged."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _locate_file(source: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    installed = entry_points(group="synapse.workflows")
    if (name := os.fspath(source)) in installed.names:
        return Path(installed[name].load())
    if os.path.isdir(path):
        contained_files = sorted(file for file in path.glob("*.toml") if file.name != "pyproject.toml")
        hint = (
            f"such as {format_path(contained_files[0])}"
            if contained_files
            else 'or make one with "synapse init"'
        )
        raise UsageError(escape_unprintable(f"{name} is a directory. Name a workflow file, {hint}."))
    sibling_files = [format_path(file) for file in path.parent.glob("*.toml")]
    hint = (
        format_suggestion(name, [*sibling_files, *installed.names])
        or ' Check the path, or make one with "synapse init".'
    )
    raise UsageError(escape_unprintable(f'there is no workflow file or installed workflow "{name}".{hint}'))


def _build_usage_error(path: Path, diagnostics: Iterable[Diagnostic]) -> UsageError:
    line_index = read_line_index(path)
    rows = sorted(
        {
            (line_index.get_line(diagnostic.location), diagnostic.code, diagnostic.message)
            for diagnostic in diagnostics
        }
    )
    return UsageError(
        "\n".join(
            escape_unprintable(
                f"{format_path(path)}:{line}: {message}" + ("" if code == "invalid" else f" [{code}]")
            )
            for line, code, message in rows
        )
    )
