"""The registry of a `TestClient`, which substitutes scripted models, stubs and monkeypatched functions."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from neuron_core import BaseTool, UsageError, tool
from neuron_core.models import Model
from neuron_core.tools.function import FunctionTool
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.settings import Settings
from synapse_workers.testing.script import RoleId, Script, ScriptedModel
from synapse_workers.workflow.definition import Role, Workflow


class ScriptedRegistry(WorkflowRegistry):
    """Resolves each reference to what the test supplies for it, and otherwise to the real object.

    Attributes:
        current_role: The role of the running step. Steps run one at a time, and the fleet sets it for each.
    """

    current_role: RoleId

    def __init__(self, settings: Settings, script: Script) -> None:
        super().__init__((), settings)
        self._script = script

    def add_workflows(self, workflows: Iterable[Workflow]) -> None:
        """Register `workflows`. A later version replaces an earlier one, as in a deployment."""
        self.workflows |= WorkflowRegistry(workflows, self.settings).workflows

    def get_model(self, workflow: Workflow, name: str) -> Model:
        return ScriptedModel(name, self._script, self.current_role)

    def resolve_reference(self, workflow: Workflow, reference: str) -> Any:
        role, name = workflow.roles[self.current_role.role], reference.partition(":")[2]
        if reference == role.call and (stub := self._script.find_stub(self.current_role)):
            # Importing the original may fail, since it can need libraries or secrets that a test lacks.
            with contextlib.suppress(UsageError):
                return _build_stub_tool(tool(self._resolve_original(workflow, reference)), stub)
            return tool(stub, name=name)
        if reference in role.all_tools and (stub := self._script.find_stub(self.current_role, name)):
            with contextlib.suppress(UsageError):
                return _build_stub_tool(
                    tool(self._resolve_original(workflow, reference)),
                    stub,
                    keep_parameters=bool(role.prompt),
                )
            return tool(stub, name=name)
        return self._resolve_original(workflow, reference)

    async def load_tools(self, workflow: Workflow, role: Role) -> dict[str, BaseTool]:
        function_names = {reference.partition(":")[2] for reference in role.function_references}
        return {
            reference: _build_stub_tool(original, stub, keep_parameters=True)
            if original.name not in function_names
            and (stub := self._script.find_stub(self.current_role, original.name))
            else original
            for reference, original in (await super().load_tools(workflow, role)).items()
        }

    def _resolve_original(self, workflow: Workflow, reference: str) -> Any:
        module_name, _, name = reference.partition(":")
        module = self._find_imported_module(workflow, module_name)
        target = getattr(module, name, None) or super().resolve_reference(workflow, reference)
        is_rule = reference in workflow.roles[self.current_role.role].evaluator
        is_defined_in_module = getattr(target, "__module__", None) == getattr(module, "__name__", module_name)
        if is_rule or is_defined_in_module or isinstance(target, BaseTool | functools.partial):
            return target
        # A monkeypatched replacement keeps the original's name, to which policies and replies refer.
        return tool(target, name=name)

    def _find_imported_module(self, workflow: Workflow, name: str) -> ModuleType | None:
        """Return the module `name` beside the workflow file, under whichever name it was imported."""
        file = (
            self._get_workflow_path(workflow).resolve().parent.joinpath(*name.split(".")).with_suffix(".py")
        )
        for module in [sys.modules.get(key) for key in list(sys.modules) if key.endswith(name)]:
            if module_file := getattr(module, "__file__", None):
                with contextlib.suppress(OSError):
                    if file.samefile(module_file):
                        return module
        return None


def _build_stub_tool(
    original: BaseTool, stub: Callable[..., Any], *, keep_parameters: bool = False
) -> BaseTool:
    """Wrap `stub` as a tool with the metadata of `original`, and with `keep_parameters` its schema."""
    stub_tool = FunctionTool(stub, original.name, original.description, original.polls, original.repeatable)
    if keep_parameters:
        stub_tool.parameters = original.parameters
    return stub_tool
