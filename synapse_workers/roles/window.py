"""The handler of a window (`aggregate = {...}`), the role that joins parallel branches of a run.

The ledger waits for the window's sources, and the step pipeline handles a timeout. The handler therefore
runs only when the payload, `{source_role: output}`, is complete.
"""

from synapse_workers.roles.base import RoleHandler
from synapse_workers.roles.context import StepContext
from synapse_workers.step_control import WorkResult


class WindowHandler(RoleHandler):
    """Passes the joined payload through unchanged."""

    async def run_work(self, context: StepContext) -> WorkResult:
        return WorkResult("done", context.payload, written_fields=())
