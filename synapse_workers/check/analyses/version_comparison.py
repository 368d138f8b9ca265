"""Differential analysis of two versions of a workflow: finds routes that some input takes differently.

Both versions are encoded in one formula with shared inputs and external results. Each difference that Z3
finds is confirmed by replaying both versions.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import Any

from pydantic import BaseModel, ConfigDict

from neuron_core.schema.validation import find_violation
from solvers.smt.concretization import concretize, prefer_printable
from solvers.smt.terms import (
    Assignment,
    Term,
    UnprovableError,
    all_of,
    any_of,
    equal_terms,
    if_then_else,
    negate,
    sum_terms,
)
from synapse_workers.check.analyses.proof_context import UNCONFIRMED_REASON, UNDECIDED_REASON, build_path
from synapse_workers.check.encoding.environment import SymbolicEnvironment
from synapse_workers.check.encoding.roles.rulebook import RulebookEncoder
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.check.replay.run_replay import RunReplay
from synapse_workers.check.replay.step import ReplayStep
from synapse_workers.workflow.definition import COMPLETE, START, ModelSettings, Role, Workflow
from synapse_workers.workflow.diagnostics import PathStep
from synapse_workers.workflow.routing import resolve_targets
from synapse_workers.workflow.structure import find_reachable
lazy from solvers.smt.prover import Prover  # Importing it loads Z3.

# The source and the target of a route.
type RouteEndpoints = tuple[str, str]
# The keys of a role whose effect on routing is encoded, or that have no such effect. The formula has no clock
# and does not count attempts, so deadlines, delays and retry counts are never among them.
_MODELED_ROLE_KEYS = {
    "description",
    "rules",
    "input",
    "approval",
    "max_visits",
    "aggregate",
    "outcome_field",
    "host",
    "rulebook",
}


class Change(BaseModel):
    """A route that the two versions take a different number of times, or with another rulebook decision.

    Attributes:
        route: The route, as "SOURCE -> TARGET".
        rulebook_role: The role whose rulebook decides differently, if that is the change.
        input: The run's input.
        old: How many times the old version takes the route.
        new: How many times the new version takes the route.
        old_path: The steps of the old version's run.
        new_path: The steps of the new version's run.
    """

    model_config = ConfigDict(frozen=True)

    route: str
    rulebook_role: str | None = None
    input: dict[str, Any]
    old: int
    new: int
    old_path: tuple[PathStep, ...]
    new_path: tuple[PathStep, ...]


class Comparison(BaseModel):
    """The result of `compare_workflows`.

    Attributes:
        same: Whether it is proved that every input takes the same routes and gets the same decisions in both
            versions.
        changes: The confirmed differences.
        open: A sentence for each possible difference that is neither confirmed nor ruled out.
    """

    model_config = ConfigDict(frozen=True)

    same: bool
    changes: tuple[Change, ...]
    open: tuple[str, ...]


def compare_workflows(new: Workflow, old: Workflow) -> Comparison:
    """Compare the routes that runs take in the `new` and the `old` version of a workflow.

    Functions, models and people are assumed to respond to both versions in the same way.
    """
    differences: list[Change | str] = list(_describe_unmodeled_changes(new, old))
    try:
        with closing(_VersionComparer(new, old)) as comparer:
            differences += comparer.find_changes()
    except (UnprovableError, RecursionError) as error:
        differences.append(f"the versions cannot be compared: {error}.")
    changes = tuple(change for change in differences if isinstance(change, Change))
    return Comparison(
        same=not differences,
        changes=changes,
        open=tuple(text for text in differences if isinstance(text, str)),
    )


def _describe_unmodeled_changes(new: Workflow, old: Workflow) -> Iterator[str]:
    """Yield a sentence for each change that may alter an external result, which the formula assumes equal."""
    for name in (name for name in new.roles if name in old.roles):
        new_role, old_role = new.roles[name], old.roles[name]
        changed_keys = [
            key
            for key in Role.model_fields
            if key not in _MODELED_ROLE_KEYS and getattr(new_role, key) != getattr(old_role, key)
        ]
        for key in ("aggregate", "approval"):
            new_config, old_config = getattr(new_role, key), getattr(old_role, key)
            changed_keys += [f"{key}.timeout"] * bool(
                new_config and old_config and new_config.timeout != old_config.timeout
            )
        changed_keys += ["rulebook"] * (bool(new_role.rulebook) != bool(old_role.rulebook))
        tools = (
            {(rule.tool, str(rule.arguments)) for rule in role.rules if rule.tool}
            for role in (new_role, old_role)
        )
        changed_keys += ["rules' tools"] * (next(tools) != next(tools))
        forms = (role.approval and role.approval.form for role in (new_role, old_role))
        changed_keys += ["its approval's form"] * (next(forms) != next(forms))
        child_versions = (
            [workflow.get_child(file).version for file in workflow.roles[name].child_files]
            for workflow in (new, old)
        )
        changed_keys += ["its child"] * (next(child_versions) != next(child_versions))
        if changed_keys:
            key_list = ", ".join(changed_keys)
            yield f'"{name}" differs in {key_list}, so its output and the routes after it may differ.'
    for name in (name for name in new.mcp if old.mcp.get(name, new.mcp[name]) != new.mcp[name]):
        yield f'the MCP server "{name}" differs, so the roles that use it may end otherwise.'
    for name in sorted({*new.models, *old.models}):
        settings = (
            workflow.models.get(name, ModelSettings()).model_dump(exclude={"price"})
            for workflow in (new, old)
        )
        if next(settings) != next(settings):
            yield f'the model "{name}" has other settings, so the roles that use it may end otherwise.'


class _VersionComparer:
    def __init__(self, new: Workflow, old: Workflow) -> None:
        self._environment = SymbolicEnvironment(new, old)
        self._encoders = WorkflowEncoder(new, self._environment), WorkflowEncoder(old, self._environment)
        self._environment.formula.axioms.append(self._environment.links_facts)
        self._prover = Prover(self._environment.formula)

    def close(self) -> None:
        self._prover.close()

    def find_changes(self) -> Iterator[Change | str]:
        """Yield each confirmed change, and a sentence for each possible change that is not confirmed."""
        new, old = self._encoders
        yield from self._compare_input_schemas()
        route_conditions = [_collect_route_conditions(encoder) for encoder in self._encoders]
        for endpoints in dict.fromkeys([*route_conditions[0], *route_conditions[1]]):
            if not self._is_identical_up_to(endpoints[0]):
                route_counts = (
                    sum_terms(*(if_then_else(term, "1.0", "0.0") for term in conditions.get(endpoints, ())))
                    for conditions in route_conditions
                )
                yield from self._find_counterexample(
                    endpoints,
                    all_of(new.is_input_valid, old.is_input_valid, negate(equal_terms(*route_counts))),
                )
        for name in new.visits:
            yield from self._compare_decisions(name)

    def _compare_decisions(self, role_name: str) -> Iterator[Change | str]:
        """If the rulebook of `role_name` has changed, look for an input on which it decides differently."""
        new, old = self._encoders
        new_config, old_config = (
            (role := encoder.workflow.roles.get(role_name)) and role.rulebook for encoder in self._encoders
        )
        if not (new_config and old_config) or new_config == old_config:
            return
        differences = []
        for new_visit, old_visit in zip(new.visits[role_name], old.visits.get(role_name, ()), strict=False):
            assert isinstance(new_visit.role_encoder, RulebookEncoder)
            assert isinstance(old_visit.role_encoder, RulebookEncoder)
            differences.append(new_visit.role_encoder.encode_other_decision(old_visit.role_encoder))
        target = next((route.target for route in new.workflow.outgoing_routes[role_name]), COMPLETE)
        yield from self._find_counterexample((role_name, target), any_of(*differences), role_name)

    def _compare_input_schemas(self) -> Iterator[Change | str]:
        """Look for an input that only one version accepts, and that so takes no route in the other."""
        for encoder, other_encoder in (self._encoders, self._encoders[::-1]):
            if encoder.workflow.input != other_encoder.workflow.input and encoder.workflow.entry_roles:
                yield from self._find_counterexample(
                    (START, encoder.workflow.entry_roles[0]),
                    all_of(encoder.is_input_valid, negate(other_encoder.is_input_valid)),
                )

    def _is_identical_up_to(self, role_name: str) -> bool:
        """Return whether `role_name` and every role upstream have the same definition and routes in both."""
        new, old = (encoder.workflow for encoder in self._encoders)
        if role_name == START:
            return new.entry_roles == old.entry_roles
        return all(
            new.roles.get(name) == old.roles.get(name)
            and _get_route_signature(new, name) == _get_route_signature(old, name)
            and (name in new.entry_roles) == (name in old.entry_roles)
            for name in find_reachable(new.source_roles, [role_name])
            | find_reachable(old.source_roles, [role_name])
        )

    def _find_counterexample(
        self, endpoints: RouteEndpoints, differs: Term, rulebook_role: str | None = None
    ) -> Iterator[Change | str]:
        """Confirm that `differs` changes the route's count or, if given, a decision of `rulebook_role`."""
        if (is_satisfiable := self._prover.is_satisfiable(differs)) is False:
            return
        route = " -> ".join(endpoints)
        differs_without_failures = all_of(differs, negate(self._environment.allow_failures))
        for assignment in (
            prefer_printable(chain(*map(self._prover.find_assignments, (differs_without_failures, differs))))
            if is_satisfiable
            else ()
        ):
            with suppress(UnprovableError):
                (new_count, new_steps), (old_count, old_steps) = (
                    self._replay_version(encoder, assignment, endpoints) for encoder in self._encoders
                )
                new_decisions, old_decisions = (
                    [step.decision for step in steps if step.role == rulebook_role]
                    for steps in (new_steps, old_steps)
                )
                if new_decisions != old_decisions if rulebook_role else new_count != old_count:
                    run_input = concretize(self._environment.input, assignment)
                    yield Change(
                        route=route,
                        rulebook_role=rulebook_role,
                        input=run_input,
                        old=old_count,
                        new=new_count,
                        old_path=build_path(old_steps),
                        new_path=build_path(new_steps),
                    )
                    return
        reason = UNCONFIRMED_REASON if is_satisfiable else UNDECIDED_REASON
        claim = f'"{rulebook_role}" decides' if rulebook_role else f'"{route}" is taken'
        yield f"not proved that {claim} as before: {reason}."

    def _replay_version(
        self, encoder: WorkflowEncoder, assignment: Assignment, endpoints: RouteEndpoints
    ) -> tuple[int, list[ReplayStep]]:
        """Return how many times one version takes the route under `assignment`, and the steps of that run."""
        if encoder.workflow.input and find_violation(
            encoder.workflow.input, concretize(encoder.input, assignment)
        ):
            return 0, []
        replay = RunReplay(encoder, assignment).run()
        if replay.is_partial:
            raise UnprovableError("the counterexample does not reach the end of the run")
        return replay.route_counts[endpoints], replay.steps


def _collect_route_conditions(encoder: WorkflowEncoder) -> dict[RouteEndpoints, list[Term]]:
    """Return, for each route, one condition for each time that a run may take it."""
    route_conditions: dict[RouteEndpoints, list[Term]] = {
        (START, name): [encoder.is_input_valid] for name in encoder.workflow.entry_roles
    }
    for name, visits in encoder.visits.items():
        for outcome, message in (exit for visit in visits for exit in visit.exits):
            for target in resolve_targets(encoder.workflow, name, outcome):
                route_conditions.setdefault((name, target), []).append(message.is_sent)
    return route_conditions


def _get_route_signature(workflow: Workflow, role_name: str) -> set[tuple[str, str | None]]:
    """Return the target and outcome of each route of `role_name`. `[when=*]` equals a plain route."""
    return {(route.target, route.when) for route in workflow.outgoing_routes.get(role_name, ())}
