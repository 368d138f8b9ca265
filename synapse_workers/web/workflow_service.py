"""The service layer of the HTTP API, which restricts access to the served workflows and their children."""

import contextlib
import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any

from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.client.sync_client import Client
from synapse_workers.errors import UnknownRun
from synapse_workers.runs import Run, RunSummary
from synapse_workers.web.schemas import Graph, RunPage, RunRow, Trace
from synapse_workers.workflow.definition import Workflow

_CHILD_CACHE_SIZE = 20_000


class UnknownWorkflowError(UsageError):
    """The server does not serve a workflow of this name, or does not allow it to be started directly."""


class WorkflowService:
    """Reads workflows and runs for the routes. Runs of other workflows in the same Redis appear not to exist.

    Attributes:
        client: The unrestricted client. Call `get_summary` before passing it a run id from a request.
        startable_workflows: The workflows that the server was started with, by name.
        visible_workflows: Those workflows and all their descendants, by name.
    """

    def __init__(self, client: Client, workflows: Sequence[Workflow]) -> None:
        self.client = client
        self._get_child_outcome = functools.lru_cache(_CHILD_CACHE_SIZE)(self._read_child_outcome)
        self.startable_workflows = {workflow.name: workflow for workflow in workflows}
        descendants = {
            name: descendant for workflow in workflows for name, descendant in workflow.workflow_tree.items()
        }
        self.visible_workflows = self.startable_workflows | {
            name: descendants[name] for name in sorted(descendants.keys() - self.startable_workflows)
        }

    def get_workflow(self, name: str) -> Workflow:
        """Return the visible workflow `name`, or raise `UnknownWorkflowError`."""
        if name not in self.visible_workflows:
            choices = ", ".join(self.visible_workflows)
            raise UnknownWorkflowError(
                f"No workflow {format_excerpt(name, 100)} is served here. Choose from: {choices}."
            )
        return self.visible_workflows[name]

    def get_startable_workflow(self, name: str) -> Workflow:
        """Return the workflow `name` if a caller can start it, or raise `UnknownWorkflowError`.

        A child workflow is not startable, because that would bypass its parent's rules and approvals.
        """
        if self.get_workflow(name).name not in self.startable_workflows:
            raise UnknownWorkflowError(
                f"Only its parent can start the workflow {name}. "
                "To allow direct starts, pass its file to `synapse serve`."
            )
        return self.startable_workflows[name]

    def build_graph(self, workflow: Workflow) -> Graph:
        """Return the API's description of `workflow`."""
        return Graph.from_workflow(workflow, is_startable=workflow.name in self.startable_workflows)

    def get_summary(self, run_id: str) -> RunSummary:
        """Return the summary of the run `run_id`. Routes also call this to check that a run is visible.

        Raises:
            UnknownRun: The run does not exist, or its workflow is not visible.
        """
        for summary in self.client.get_summaries([run_id]):
            if summary.workflow in self.visible_workflows:
                return summary
        raise UnknownRun.from_run_id(run_id)

    def get_run(self, run_id: str) -> Run:
        """Return the run `run_id`, or raise `UnknownRun` if it is not visible."""
        self.get_summary(run_id)
        return self.client.get(run_id)

    def scope_filters(self, filters: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of `filters` whose "workflow" lists the requested workflow, or else all visible ones.

        Raises:
            UnknownWorkflowError: The requested workflow is not visible.
        """
        name = filters["workflow"]
        return {
            **filters,
            "workflow": [self.get_workflow(name).name] if name else list(self.visible_workflows),
        }

    def get_run_page(
        self, filters: dict[str, Any], limit: int, before: str | None, is_brief: bool
    ) -> RunPage:
        """Return one page of visible runs, newest first.

        Args:
            filters: The filter keywords of `Client`, with "status" and "workflow".
            limit: The page size.
            before: The previous page's `next` cursor.
            is_brief: Whether to return summaries instead of complete runs.
        """
        scoped_filters = self.scope_filters(filters)
        matches = self.client.browse(
            workflows=scoped_filters.pop("workflow"), cursor=before, **scoped_filters
        )
        summaries = list(islice(matches, limit + 1))
        cursor = summaries[limit - 1].cursor if len(summaries) > limit else None
        if is_brief:
            return RunPage(runs=[RunRow(**dict(run)) for run in summaries[:limit]], next=cursor)
        runs = []
        for summary in summaries[:limit]:
            with contextlib.suppress(UnknownRun):
                runs.append(self.client.get(summary.run_id))
        return RunPage(runs=runs, next=cursor)

    def get_trace(self, run_id: str) -> Trace:
        """Return the run `run_id` with its graph and data flow. Raise `UnknownRun` if it is hidden."""
        self.get_summary(run_id)
        run, workflow, links = self.client.get_trace(run_id)
        child_outcomes = {
            part.child: outcome
            for step in run.steps
            if workflow.roles[step.role].workflow
            for part in (step, *step.items)
            if part.child and part.outcome == "done" and (outcome := self._get_child_outcome(part.child))
        }
        return Trace(run=run, graph=self.build_graph(workflow), links=links, inherited=child_outcomes)

    def _read_child_outcome(self, child_run_id: str) -> str | None:
        """Return the first unsuccessful outcome in a child run, so that its parent is not displayed as a
        success.
        """
        with contextlib.suppress(UnknownRun):
            return next((setback.outcome for setback in self.get_trace(child_run_id).setbacks), None)
        return None
