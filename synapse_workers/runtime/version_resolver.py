"""Resolves the workflow version that a run is pinned to, and authorizes this worker to run its steps.

A run may be pinned to a version that only Redis still has. Such a stored definition is untrusted: it may use
only the capabilities (functions, tools, servers and API keys) that the worker's own workflow file grants.
"""

import functools
import hashlib
import os

from neuron_core.errors import SynapseError
from synapse_workers.ledger.fleet_status import read_workers
from synapse_workers.ledger.queries import read_definition
from synapse_workers.ledger.records import StepClaim
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.roles import RoleHandler
from synapse_workers.roles.factory import create_handler
from synapse_workers.runtime.registry import WorkflowRegistry
from synapse_workers.step_control import StepFailedError, SuspendStep, WaitRequest
from synapse_workers.workflow.definition import Role, Workflow
from synapse_workers.workflow.references import build_validation_context

# If no live worker has a step's version, the step is requeued this many times, for about ten seconds, in case
# one starts.
_MAX_DECLINED_CLAIMS = 20


class VersionResolver:
    """Creates and caches one role handler for each workflow version and role."""

    def __init__(self, store: LedgerStore, registry: WorkflowRegistry) -> None:
        self._store, self._registry = store, registry
        self._get_stored_workflow = functools.lru_cache(maxsize=64)(self._read_stored_workflow)
        self._handlers: dict[tuple[str, str], RoleHandler] = {}
        self._capabilities = {
            name: {
                capability
                for role in workflow.roles.values()
                for capability in get_required_capabilities(workflow, role)
            }
            for name, workflow in registry.workflows.items()
        }

    def get_handler(self, claim: StepClaim) -> RoleHandler:
        """Return the handler for the role and the workflow version of `claim`.

        Raises:
            SuspendStep: If this worker cannot read the version, but another may.
            StepFailedError: If no worker can read it.
        """
        if (key := (claim.version, claim.step.role)) not in self._handlers:
            try:
                local_workflow = self._registry.workflows[claim.workflow]
                workflow = (
                    local_workflow
                    if local_workflow.version == claim.version
                    else self._get_stored_workflow(local_workflow.name, claim.version)
                )
                self._handlers[key] = create_handler(self._registry, workflow, claim.step.role)
            except (SynapseError, ValueError, KeyError) as error:
                self._defer_to_other_workers(claim)
                raise StepFailedError(
                    f"No worker can read the version of the workflow that this run started with: {error}"
                ) from None
        return self._handlers[key]

    def authorize_step(self, claim: StepClaim, handler: RoleHandler) -> None:
        """Verify that this worker may run `handler` for the step in `claim`.

        Raises:
            SuspendStep: If the step belongs to another project directory, or another worker may have its
                version.
            StepFailedError: If its version needs a capability that no worker's workflow file grants.
        """
        local_workflow = self._registry.workflows[claim.workflow]
        # In another project's directory, the same references would name different code. If that directory no
        # longer exists, the project was moved, and this worker takes the step.
        if claim.workflow_directory not in ("", local_workflow.directory) and os.path.isdir(
            claim.workflow_directory
        ):
            delay_seconds = 0.02 * 2 ** min(claim.step.version_mismatch_count, 7)
            raise SuspendStep(
                WaitRequest(
                    delay_seconds,
                    f"a worker for the workflow in {claim.workflow_directory}",
                    cause="stranger",
                )
            )
        if handler.workflow is not local_workflow and (
            missing_capabilities := get_required_capabilities(handler.workflow, handler.role)
            - self._capabilities[local_workflow.name]
        ):
            self._defer_to_other_workers(claim)
            raise StepFailedError(
                f"the run's version of the workflow needs {', '.join(sorted(missing_capabilities))}, "
                "which no worker's file names. Start a worker on that version, then retry the run."
            )

    def _read_stored_workflow(self, name: str, version: str) -> Workflow:
        """Read a definition from Redis, binding only the pydantic models that the local file names."""
        local_workflow = self._registry.workflows[name]
        context = (
            build_validation_context(local_workflow.path, local_workflow.pydantic_model_names)
            if local_workflow.path
            else None
        )
        return read_definition(self._store, version, context)

    def _defer_to_other_workers(self, claim: StepClaim) -> None:
        """Raise `SuspendStep` if a live worker has the version of `claim`, or one may yet start."""
        wait = WaitRequest(0.5, "a worker that has its version of the workflow")
        if any(claim.version in worker.versions for worker in read_workers(self._store)):
            raise SuspendStep(wait)
        if claim.step.version_mismatch_count < _MAX_DECLINED_CLAIMS:
            raise SuspendStep(wait._replace(cause="stranger"))


def get_required_capabilities(workflow: Workflow, role: Role) -> set[str]:
    """Describe everything that `role` of `workflow` can run, read or send an API key to."""
    capabilities = set(role.function_references)
    for tool in role.all_tools:
        if tool.startswith("mcp:"):
            server = tool.split(":")[1]
            digest = hashlib.sha256(workflow.mcp[server].model_dump_json(exclude={"timeout"}).encode())
            capabilities.add(f"{tool} ({digest.hexdigest()[:8]})")
        elif ":" not in tool:
            capabilities.add(f"{tool} in {role.root}{' with dotfiles' * role.dotfiles}")
    for name, model in workflow.models.items():
        if "model" in role.spec.allowed_keys and (model.base_url or model.api_key_env):
            capabilities.add(f"{name} at {model.base_url} with {model.api_key_env}")
    return capabilities
