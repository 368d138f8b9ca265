"""The workflows that a worker has loaded, and the functions, tools and models that they refer to."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from neuron_core import BaseTool, Engine, Evaluator, SymbolicPlanner, UsageError, load_model, tool
from neuron_core.models import Model
from neuron_core.models.registry import get_traits
from neuron_core.rules.facts import describe_unknown_name
from neuron_core.tools.function import build_payload_tool
from neuron_core.tools.naming import assign_reference_names, copy_with_name, get_short_name
from synapse_workers.runtime.child_runs import ChildWorkflowTool
from synapse_workers.settings import Settings, reveal_secret
from synapse_workers.workflow.definition import McpServerConfig, ModelSettings, Role, Workflow
from synapse_workers.workflow.key_validation import iter_guarded_tools
from synapse_workers.workflow.references import locate_reference, resolve_reference

# Lazy, so that only a worker whose roles use these tools loads them and their libraries.
lazy from neuron_core.tools import mcp
lazy from neuron_core.tools.files import file_tools
lazy from solvers.tools.calculate import calculate


class WorkflowRegistry:
    """Resolves the references in workflows, and caches model clients and MCP sessions.

    Attributes:
        root_workflows: The workflows that it was given.
        workflows: Those and all their descendants, by name.

    Raises:
        UsageError: If two different workflows have the same name.
    """

    def __init__(self, workflows: Iterable[Workflow], settings: Settings) -> None:
        self.settings = settings
        self.root_workflows = list(workflows)
        self.workflows: dict[str, Workflow] = {}
        for workflow in (member for root in self.root_workflows for member in root.workflow_tree.values()):
            other = self.workflows.setdefault(workflow.name, workflow)
            if (other.version, other.directory) != (workflow.version, workflow.directory):
                raise UsageError(
                    f'{other.path} and {workflow.path} are both named "{other.name}". Rename one.'
                )
        self._load_cached_model = functools.cache(load_model)
        self._mcp_servers: dict[tuple[str, str], mcp.McpServer] = {}

    def resolve_reference(self, workflow: Workflow, reference: str) -> Any:
        """Import and return the object that `reference`, a `module:name` in `workflow`, refers to.

        Raises:
            UsageError: If the module cannot be imported or has no such name.
        """
        return resolve_reference(reference, self._get_workflow_path(workflow))

    def validate_role_code(self, workflow: Workflow, role: Role) -> None:
        """Import the functions of `role` in `workflow`, and validate their signatures and tool names.

        Raises:
            UsageError: For the first error, with its line in the workflow file.
        """
        for reference in role.function_references:
            function = self.resolve_reference(workflow, reference)
            try:
                if reference in role.evaluator:
                    Evaluator([function])
                else:
                    Engine(
                        SymbolicPlanner(),
                        [function if reference in role.all_tools else build_payload_tool(function)],
                    )
            except UsageError as error:
                raise UsageError(
                    f"{locate_reference(reference, self._get_workflow_path(workflow))}: {error}"
                ) from None
        # The names of other tools, such as an MCP server's, are not known until the role runs.
        if role.tools and set(role.all_tools) <= set(role.function_references):
            guarded_names = _get_guarded_tool_names(workflow, role)
            tools = {
                name: tool(self.resolve_reference(workflow, name))
                for name in (*role.all_tools, role.call)
                if name
            }
            names = [named_tool.name for named_tool in _assign_unique_names(tools, guarded_names).values()]
            if description := describe_unknown_name(
                sorted(guarded_names), names, f"one of its tools: {', '.join(names)}"
            ):
                location = locate_reference(role.tools[0], self._get_workflow_path(workflow))
                raise UsageError(f"{location}: the role names {description}.")

    async def load_tools(self, workflow: Workflow, role: Role) -> dict[str, BaseTool]:
        """Return the tools of `role` in `workflow`, keyed by full reference, each with a unique name.

        Raises:
            UsageError: If a tool does not exist, or an MCP server needs an unset environment variable.
        """
        tools: dict[str, BaseTool] = {}
        for reference in role.all_tools:
            if file := role.child_tools.get(reference):
                tools[reference] = ChildWorkflowTool(
                    get_short_name(reference), file, workflow.get_child(file)
                )
            elif reference.startswith("mcp:"):
                server_name, _, tool_name = reference.removeprefix("mcp:").partition(":")
                server_tools = await self._get_mcp_server(workflow, server_name).tools()
                selected_tools = (
                    [_find_tool(tool_name, server_tools, f'MCP server "{server_name}"')]
                    if tool_name
                    else server_tools
                )
                tools |= {
                    f"mcp:{server_name}:{server_tool.name}": server_tool for server_tool in selected_tools
                }
            elif ":" in reference:
                tools[reference] = tool(self.resolve_reference(workflow, reference))
            elif reference == "calculate":
                tools[reference] = calculate
            else:
                read_only_tools = file_tools(
                    self._get_workflow_path(workflow).parent / role.root, dotfiles=role.dotfiles
                )
                tools[reference] = _find_tool(reference, read_only_tools, "Synapse")
        return _assign_unique_names(tools, _get_guarded_tool_names(workflow, role))

    def get_model(self, workflow: Workflow, name: str) -> Model:
        """Return the cached client for the model `name`, with its endpoint and API key in `workflow`.

        Raises:
            UsageError: If the variable that `api_key_env` names is not set.
        """
        model_settings = workflow.models.get(name, ModelSettings())
        provider, default_model = name.partition(":")[0], self.settings.model
        # The fleet's base URL and API key belong to the default model's provider, and must not reach another.
        is_default_provider = (
            default_model.partition(":")[0] == provider if default_model else get_traits(name).self_hosted
        )
        uses_fleet_endpoint = is_default_provider and not model_settings.base_url
        api_key = (
            _require_variable(model_settings.api_key_env)
            if model_settings.api_key_env
            else reveal_secret(self.settings.api_key)
            if uses_fleet_endpoint
            else None
        )
        return self._load_cached_model(
            name, self.settings.base_url if uses_fleet_endpoint else model_settings.base_url, api_key
        )

    async def aclose(self) -> None:
        """Close the sessions of all MCP servers."""
        for server in self._mcp_servers.values():
            await server.aclose()

    def _get_workflow_path(self, workflow: Workflow) -> Path:
        return self.workflows[workflow.name].path or Path("workflow.toml")

    def _get_mcp_server(self, workflow: Workflow, name: str) -> mcp.McpServer:
        server: McpServerConfig = workflow.mcp[name]
        key = (workflow.name, server.model_dump_json())
        if key not in self._mcp_servers:
            self._mcp_servers[key] = mcp.McpServer(
                name,
                command=list(server.command) if server.command else None,
                url=server.url,
                env=_expand_variables(server.env),
                headers=_expand_variables(server.headers),
                timeout_seconds=server.timeout,
                cwd=self._get_workflow_path(workflow).resolve().parent,
            )
        return self._mcp_servers[key]


def _get_guarded_tool_names(workflow: Workflow, role: Role) -> set[str]:
    """Return the tool names that the role's rules, policies, approval, `finish` and guarantees refer to."""
    monitored_names = (
        workflow.guarantee_index.monitored_tools[name]
        for name, other in workflow.roles.items()
        if other is role
    )
    rule_tool_names = (rule.tool for rule in role.rules if rule.tool and ":" not in rule.tool)
    return {name for _, name in iter_guarded_tools(role)}.union(rule_tool_names, *monitored_names)


def _assign_unique_names(tools: dict[str, BaseTool], guarded_names: set[str]) -> dict[str, BaseTool]:
    """Name a tool after its reference if its own name is ambiguous, or if `guarded_names` expect that."""
    name_counts, reference_names = (
        Counter(named_tool.name for named_tool in tools.values()),
        assign_reference_names(tools),
    )
    unmatched_names = guarded_names - name_counts.keys()
    return {
        reference: copy_with_name(named_tool, reference_names[reference])
        if name_counts[named_tool.name] > 1 or reference_names[reference] in unmatched_names
        else named_tool
        for reference, named_tool in tools.items()
    }


def _find_tool(name: str, tools: list[BaseTool], owner: str) -> BaseTool:
    for candidate in tools:
        if candidate.name == name:
            return candidate
    raise UsageError(
        f'{owner} has no tool "{name}". It has: {", ".join(candidate.name for candidate in tools)}.'
    )


def _expand_variables(values: dict[str, str]) -> dict[str, str]:
    return {
        key: re.sub(r"\$\{(\w+)\}", lambda match: _require_variable(match[1]), text)
        for key, text in values.items()
    }


def _require_variable(name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"The workflow needs the environment variable {name}. Set it where the worker runs.")
    return os.environ[name]
