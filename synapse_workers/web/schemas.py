"""The HTTP API's response models, other than those of `synapse_workers.runs` and the checker's report.

Class names, field names and descriptions are published in the OpenAPI schema.
"""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field

from synapse_workers.runs import Link, Run, RunSummary, Step
from synapse_workers.workflow.definition import START, Pool, Workflow


class _ResponseModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Problem(_ResponseModel):
    """The body of an error response."""

    detail: str = Field(description="The error, and how to correct it.")


class Health(_ResponseModel):
    """The response of a successful health check."""

    status: str = "ok"


class Setback(_ResponseModel):
    """A step that ended with an unsuccessful outcome, such as `unverified`, `denied`, `needs_facts` or
    `failed`.
    """

    role: str
    step: int
    item: int | None = Field(description="The item's index in the list of a `for_each`, from 0.")
    outcome: str
    child: str | None = Field(
        None, description="The id of the step's child run, if the outcome occurred there."
    )


class RunRow(RunSummary):
    """A run's summary, with the details that a run list displays."""

    preview: str = Field("", description="The input, truncated to one line.")
    setbacks: list[Setback] = Field(
        [], description="One for each role and outcome. Empty until the run ends."
    )


class RunPage(_ResponseModel):
    """One page of a run list, newest first."""

    runs: list[Run] | list[RunRow]
    next: str | None = Field(description="The `before` value for the next page. Null on the last page.")


class Asked(_ResponseModel):
    """A step that waits for an approval, with the run that it belongs to."""

    run_id: str
    workflow: str
    labels: dict[str, str]
    step: Step


class InboxPage(_ResponseModel):
    """The pending approvals that the caller can answer, earliest deadline first."""

    waiting: list[Asked]
    count: int = Field(description="The total number of approvals, regardless of the limit.")


class GraphRole(_ResponseModel):
    """A role, as a node of a workflow's graph."""

    name: str
    description: str
    kind: str
    pool: Pool
    notes: list[str]
    outcomes: list[str] = Field(description="The outcomes that are known to be possible.")
    signals: dict[str, Any] = Field(
        description="The signals that the role waits for, each with a schema or null."
    )
    setbacks: list[str] = Field(description="The outcomes that count as unsuccessful.")

    @classmethod
    def from_role(cls, name: str, workflow: Workflow) -> Self:
        """Describe the role `name` of `workflow`."""
        role = workflow.roles[name]
        routed_outcomes = (route.when for route in workflow.routes if route.source == name and route.when)
        notes = [
            role.for_each and "for each",
            role.approval and "approval",
            role.max_visits and f"max {role.max_visits}",
        ]
        present_notes = [note for note in notes if note]
        return cls(
            name=name,
            description=role.description,
            kind=role.kind,
            pool=role.pool,
            notes=present_notes,
            outcomes=sorted({*(role.spec.get_outcomes(role) or ()), *routed_outcomes}),
            signals=dict(role.wait.signals) if role.wait else {},
            setbacks=sorted(
                {*role.exceptional_outcomes, *(("needs_facts", "conflict") if role.rulebook else ())}
            ),
        )


class GraphRoute(_ResponseModel):
    """An edge of a workflow's graph. It is `exceptional` if its `when` is an exceptional outcome."""

    source: str
    target: str
    when: str | None = Field(None, description="The route's outcome, or `*` for every ordinary outcome.")
    exceptional: bool = False


class Graph(_ResponseModel):
    """A workflow's input schema, roles and routes. Its prompts and settings are omitted."""

    name: str
    description: str
    version: str
    input: dict[str, Any] | None
    startable: bool = Field(description="False for a child workflow, which only its parent can start.")
    labels: list[str]
    roles: list[GraphRole]
    routes: list[GraphRoute]

    @classmethod
    def from_workflow(cls, workflow: Workflow, *, is_startable: bool) -> Self:
        """Describe `workflow`, with a route from the start to each entry role. `is_startable` sets
        `startable`.
        """
        routes = [GraphRoute(source=START, target=name) for name in workflow.entry_roles]
        routes += [
            GraphRoute(
                source=route.source,
                target=route.target,
                when=route.label,
                exceptional=route.when in role.exceptional_outcomes,
            )
            for route in dict.fromkeys(workflow.routes)
            if (role := workflow.roles.get(route.source))
        ]
        return cls(
            name=workflow.name,
            description=workflow.description,
            version=workflow.version,
            input=workflow.input,
            startable=is_startable,
            labels=list(workflow.labels),
            roles=[GraphRole.from_role(name, workflow) for name in workflow.roles],
            routes=routes,
        )


class Trace(_ResponseModel):
    """A run with its workflow's graph and the data flow between its steps."""

    run: Run
    graph: Graph = Field(description="The version of the workflow that the run is pinned to.")
    links: list[Link]
    # The first unsuccessful outcome in each completed child run that had one, by the child's run id.
    inherited: dict[str, str] = Field({}, exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def setbacks(self) -> list[Setback]:
        """The unsuccessful steps, except those that a later successful visit to the role supersedes."""
        unsuccessful_by_role = {role.name: role.setbacks for role in self.graph.roles}
        setbacks: list[Setback] = []
        end_times: dict[int, float | None] = {}
        for step in self.run.steps:
            # If items of a fan-out were unsuccessful, report them instead of their parent step.
            step_setbacks = [
                Setback(role=step.role, step=part.number, item=index, outcome=outcome, child=child)
                for index, part in [*enumerate(step.items), (None, step)]
                for outcome, child in self._iter_unsuccessful_outcomes(part, unsuccessful_by_role[step.role])
            ]
            step_setbacks = [
                setback for setback in step_setbacks if setback.item is not None
            ] or step_setbacks
            if step.status == "completed" and not step_setbacks:
                start_time = step.started or 0
                setbacks = [
                    setback
                    for setback in setbacks
                    if setback.role != step.role or (end_times[setback.step] or start_time) > start_time
                ]
            end_times |= {setback.step: step.ended for setback in step_setbacks}
            setbacks += step_setbacks
        return setbacks

    def _iter_unsuccessful_outcomes(
        self, step: Step, outcomes: list[str]
    ) -> Iterator[tuple[str, str | None]]:
        """Yield the step's outcome if it is in `outcomes`, or else its child run's, together with the child's
        id.
        """
        if step.outcome and step.outcome in outcomes:
            yield step.outcome, None
        elif step.child and step.child in self.inherited:
            yield self.inherited[step.child], step.child
