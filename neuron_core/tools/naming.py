"""Derives tool names from references in workflow files, and disambiguates tools that have the same name."""

import copy
import re
from collections import Counter
from collections.abc import Iterable

from neuron_core.errors import UsageError
from neuron_core.tools.base import BaseTool

# A child workflow that is used as a tool. Without ".toml", it is a function in a module named "workflow".
CHILD_WORKFLOW_REFERENCE = re.compile(r"workflow:(?P<file>(?:.*/)?(?P<stem>[^/]+)\.toml)")


def index_tools_by_name(tools: Iterable[BaseTool]) -> dict[str, BaseTool]:
    """Return `tools` by name, renaming those that have the same name.

    No tool keeps a shared name, so a policy that uses it fails instead of guarding only one of them.

    Raises:
        UsageError: Two tools have the same name and cannot be renamed.
    """
    unique_tools = list({id(tool): tool for tool in tools}.values())
    name_counts, ordinals = Counter(tool.name for tool in unique_tools), Counter[str]()
    ambiguous_names = {
        tool.name for tool in unique_tools if name_counts[tool.name] > 1 and tool.get_disambiguated_name(1)
    }
    tools_by_name: dict[str, BaseTool] = {}
    for tool in unique_tools:
        ordinals[tool.name] += 1
        if tool.name in ambiguous_names:
            tool = copy_with_name(
                tool, tool.get_disambiguated_name(ordinals[tool.name]) or f"{tool.name}_{ordinals[tool.name]}"
            )
        if tools_by_name.setdefault(tool.name, tool) is not tool:
            raise UsageError(f'Two tools are named "{tool.name}". Rename one with @tool(name=...).')
    return tools_by_name


def copy_with_name(tool: BaseTool, name: str) -> BaseTool:
    """Return a shallow copy of `tool` that is named `name`."""
    renamed_tool = copy.copy(tool)
    renamed_tool.name = name
    return renamed_tool


def get_short_name(reference: str) -> str:
    """Return the name by which models and policies call the tool `reference`, unless it collides with
    another.
    """
    if child := CHILD_WORKFLOW_REFERENCE.fullmatch(reference):
        return re.sub(r"[^\w-]", "_", child["stem"], flags=re.ASCII)
    source, _, name = reference.rpartition(":")
    return name if not source or source.startswith("mcp:") else name.rpartition(".")[2]


def assign_reference_names(references: Iterable[str]) -> dict[str, str]:
    """Map each of `references`, such as `module:function` or `mcp:SERVER:TOOL`, to a tool name.

    That is its short name or, where short names collide, its last two parts joined by an underscore.
    """
    parts_by_reference = {reference: reference.removeprefix("mcp:").split(":", 1) for reference in references}
    name_counts = Counter(map(get_short_name, parts_by_reference))
    return {
        reference: short_name
        if name_counts[short_name := get_short_name(reference)] == 1
        else re.sub(r"[./]", "_", "_".join(reference_parts))
        for reference, reference_parts in parts_by_reference.items()
    }
