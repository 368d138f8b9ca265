"""Pins rulebooks: copies the text of each rulebook's files into the workflow definition.

The text thereby becomes part of the workflow's version, so a run keeps the rules that it started with.
"""

from collections.abc import Iterator
from pathlib import Path

from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import Constant, Operation
from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import UsageError
from synapse_workers.workflow.definition import RulebookConfig, Workflow
from synapse_workers.workflow.diagnostics import Diagnostic
lazy from solvers.rulebooks.loader import load_rules
lazy from solvers.tabular.source import read_source


def pin_rulebooks(workflow: Workflow, directory: Path) -> tuple[Workflow, list[Diagnostic]]:
    """Load the rulebook of each rulebook role, and store its files in the role's `rulebook.pinned`.

    Args:
        workflow: The workflow as it was parsed.
        directory: The directory of the workflow file, to which rulebook paths are relative.

    Returns:
        The workflow with its rulebooks pinned, and a diagnostic for each error in a rulebook or in `facts`.
    """
    roles, diagnostics = dict(workflow.roles), []
    for name, role in workflow.roles.items():
        if config := role.rulebook:
            location = ("roles", name, "rulebook")
            try:
                files = load_rules(config.file, lambda file: read_source(directory / file)).files
            except UsageError as error:
                diagnostics += [Diagnostic(location, line) for line in str(error).splitlines()]
                continue
            config = config.model_copy(update={"pinned": dict(files)})
            roles[name] = role.model_copy(update={"rulebook": config})
            diagnostics += [Diagnostic((*location, "facts"), text) for text in _find_unknown_facts(config)]
    return workflow if roles == workflow.roles else workflow.model_copy(update={"roles": roles}), diagnostics


def _find_unknown_facts(config: RulebookConfig) -> Iterator[str]:
    """If `config.facts` is an object literal, yield a message for each key that is not a declared fact."""
    match parse_expression(config.facts or "null").tree:
        case Operation("table", entries):
            for key in entries[::2]:
                if isinstance(key, Constant) and (name := str(key.value)) not in config.rules.facts:
                    hint = format_suggestion_or_choices(name, config.rules.facts)
                    yield f'{config.file} has no fact "{name}". {hint}'
