"""Finds the open runs that workers could not finish after an upgrade to a new version of their workflow.

A run stays pinned to its own version, but a worker serves only the roles, and calls only the code, that its
own workflow file names.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from synapse_workers.client.sync_client import Client
from synapse_workers.errors import UnknownRun
from synapse_workers.runtime.version_resolver import get_required_capabilities
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.structure import build_successor_graph, find_reachable


class IncompatibleRun(NamedTuple):
    """An open run, its pinned version, and a noun phrase for each thing it needs that the new one lacks."""

    run_id: str
    version: str
    missing_requirements: list[str]


def find_incompatible_runs(
    client: Client, new_workflow: Workflow, workflow_name: str
) -> Iterator[IncompatibleRun]:
    """Yield each open run that can still reach a role or code that `new_workflow` lacks.

    Args:
        client: A client of the fleet.
        new_workflow: The version that the workers will have.
        workflow_name: The name under which the runs were started.
    """
    available_capabilities = {
        capability
        for role in new_workflow.roles.values()
        for capability in get_required_capabilities(new_workflow, role)
    }
    # "running" is listed twice, so that a run whose status changes between the reads is not missed.
    summaries = [
        *client.browse("running", [workflow_name]),
        *client.browse("waiting", [workflow_name]),
        *client.browse("running", [workflow_name]),
    ]
    for run_id in dict.fromkeys(summary.run_id for summary in summaries):
        with suppress(UnknownRun):
            run, pinned_workflow, links = client.get_trace(run_id)
            active_roles = [link.role for link in links if link.status in ("queued", "running", "waiting")]
            reachable_roles = sorted(find_reachable(build_successor_graph(pinned_workflow), active_roles))
            required_capabilities = {
                capability
                for role in reachable_roles
                for capability in get_required_capabilities(pinned_workflow, pinned_workflow.roles[role])
            }
            missing = [f'the role "{role}"' for role in reachable_roles if role not in new_workflow.roles]
            missing += sorted(required_capabilities - available_capabilities)
            if reachable_roles and workflow_name != new_workflow.name:
                missing = [f'a workflow named "{workflow_name}"']
            if missing:
                yield IncompatibleRun(run_id, run.version, missing)
