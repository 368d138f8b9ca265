"""The handler of a child-workflow role (`workflow = "FILE.toml"`)."""

from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.context import StepContext
from synapse_workers.step_control import WorkResult


class ChildHandler(RoleHandler):
    """Starts a run of another workflow with the payload as its input, and returns that run's output."""

    async def run_work(self, context: StepContext) -> WorkResult:
        assert self.role.workflow
        return WorkResult("done", context.run_child(self.role.workflow, context.payload))
