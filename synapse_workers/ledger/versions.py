"""Tracks the latest version of each workflow, and plans the migration of failed runs to it.

A run is pinned to the version on which it started. A retry with `latest` first moves it to the latest one.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from neuron_core.error_text import format_suggestion_or_choices
from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.errors import InvalidInput, UnknownRun, WrongState
from synapse_workers.ledger.commands import RunMigration
from synapse_workers.ledger.projects import read_projects
from synapse_workers.ledger.queries import StoredRun, read_definition
from synapse_workers.ledger.records import StepRecord
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.ledger.targets import build_flow_controls, build_target
from synapse_workers.payloads import Payload, serialize_payload
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.migration import StepProgress, find_migration_conflict

# A hash of workflow name -> definition. `lua/lib/admission.lua` also sets it, when a run has a new version.
_LATEST_KEY = "synapse:latest"
# The stored step fields that a migration rewrites.
_PLACEMENT_FIELDS = ("queue", "pool", "expires", "timeout", "limit", "memory")


def publish_latest_versions(store: LedgerStore, workflows: Iterable[Workflow]) -> None:
    """Record a starting worker's `workflows` as the latest versions, even after a rollback to older ones.

    Raises:
        RedisUnavailable: Redis is unreachable. The write is not retried.
    """
    definitions = {workflow.name: workflow.stored_json for workflow in workflows}
    store.call_with_retry(
        lambda: store.redis.hset(_LATEST_KEY, mapping=definitions), outage_timeout_seconds=0
    )


def read_workflow_names(store: LedgerStore) -> list[str]:
    """Return the sorted names of the workflows that have a latest version in `store`."""
    return sorted(store.call_with_retry(lambda: store.redis.hkeys(_LATEST_KEY)))


def build_unknown_workflow_error(store: LedgerStore, name: str) -> UsageError:
    """Return the error for the unknown workflow `name`, which suggests the known names."""
    hint = format_suggestion_or_choices(name, read_workflow_names(store))
    return UsageError(f"The fleet knows no workflow {format_excerpt(name, 100)}. {hint} Or name its file.")


def resolve_workflow(store: LedgerStore, workflow: Workflow | str) -> Workflow:
    """Return `workflow` itself, or its latest version if it is a name.

    Raises:
        UsageError: No workflow has that name.
    """
    if definition := read_latest_version(store, workflow) if isinstance(workflow, str) else workflow:
        return definition
    raise build_unknown_workflow_error(store, str(workflow))


def read_latest_version(store: LedgerStore, name: str) -> Workflow | None:
    """Return the latest version of the workflow `name`, or None if `store` has none."""
    definition_json = store.call_with_retry(lambda: store.redis.hget(_LATEST_KEY, name))
    return Workflow.model_validate_json(definition_json) if definition_json else None


def resolve_embedded_name(
    store: LedgerStore, name: str, load_workflow: Callable[[Path], Workflow]
) -> Workflow | str:
    """Return the workflow `name` of the project in the working directory, or else of the only project.

    Returns:
        `name` itself if at most one project has used it, and its file cannot be loaded.

    Raises:
        UsageError: Several projects have used `name`, and the working directory does not select one.
    """
    working_directory = Path.cwd().resolve()
    directories = [Path(project.directory) for project in read_projects(store, name).values()]
    candidates = (
        [directory for directory in directories if working_directory.is_relative_to(directory)]
        or [directory for directory in directories if directory.is_relative_to(working_directory)]
        or [directory for directory in directories if directory.is_dir()]
    )
    for directory in (working_directory, *(candidates if len(candidates) == 1 else ())):
        try:
            if workflow := _find_in_directory(directory, name, load_workflow):
                return workflow
        except UsageError:
            if directories != [directory]:
                raise
    if len(directories) > 1:
        raise UsageError(
            f'Several projects have a workflow "{name}": {", ".join(sorted(map(str, directories)))}. '
            "Specify its file."
        )
    return name


def _find_in_directory(
    directory: Path, name: str, load_workflow: Callable[[Path], Workflow]
) -> Workflow | None:
    """Return the most recently modified workflow called `name`. Only NAME.toml's errors are raised."""
    for path in sorted(directory.glob("*.toml"), key=os.path.getmtime, reverse=True):
        try:
            if (workflow := load_workflow(path)).name == name:
                return workflow
        except UsageError:
            if path.stem == name:
                raise
    return None


class MigrationPlanner:
    """Plans the migrations of any number of runs, and reads each workflow version only once.

    Args:
        store: The ledger.
        load_workflow: Loads and checks a workflow file. In embedded mode the latest version comes from the
            run's own directory, because workers are short-lived and other projects may use the same name.
    """

    def __init__(self, store: LedgerStore, load_workflow: Callable[[Path], Workflow]) -> None:
        self._store, self._load_workflow = store, load_workflow
        self._latest_versions: dict[tuple[str, str], Workflow | None] = {}
        self._pinned_versions: dict[str, Workflow] = {}

    def plan_migrations(self, run_id: str) -> list[RunMigration]:
        """Return the migrations that move a failed run to the latest version of its workflow.

        A child's definition is part of its parent's version, so runs that failed together move together.

        Args:
            run_id: Any of those runs.

        Returns:
            An empty list if the run has not failed, or is on the latest version.

        Raises:
            UnknownRun: The run does not exist.
            WrongState: The latest version is unknown, or is incompatible with one of the runs.
        """
        run = StoredRun(self._store, run_id)
        if run.header.status != "failed":
            return []
        while parent := self._read_if_failed(run.header.parent.run_id if run.header.parent else None):
            run = parent
        name, directory = run.header.workflow, run.header.workflow_directory
        if (name, directory) not in self._latest_versions:
            self._latest_versions[name, directory] = (
                _find_in_directory(Path(directory), name, self._load_workflow)
                if directory
                else read_latest_version(self._store, name)
            )
        if (new_workflow := self._latest_versions[name, directory]) is None:
            hint = f"Put its file back in {directory}" if directory else "Start a worker on its file"
            raise WrongState(f"No newest version of {name} is known. {hint}.")
        return list(self._plan_run_tree(run, new_workflow))

    def _read_if_failed(self, run_id: str | None) -> StoredRun | None:
        with contextlib.suppress(UnknownRun):
            if run_id and (run := StoredRun(self._store, run_id)).header.status == "failed":
                return run
        return None

    def _plan_run_tree(self, run: StoredRun, new_workflow: Workflow) -> Iterator[RunMigration]:
        header = run.header
        if new_workflow.version == header.version:
            return
        if header.version not in self._pinned_versions:
            self._pinned_versions[header.version] = read_definition(self._store, header.version)
        old_workflow = self._pinned_versions[header.version]
        resumed_steps = [step for step in run.steps if step.is_resumed_by_retry]
        if reason := _find_incompatibility(run, old_workflow, new_workflow):
            raise WrongState(
                f"The run cannot move to version {new_workflow.version} of {new_workflow.name}: {reason}. "
                "Retry it on its own version, or start a new run."
            )
        placements = {
            step.number: placement
            for step in resumed_steps
            if (placement := _compute_placement(run, step, new_workflow))
            != _compute_placement(run, step, old_workflow)
        }
        yield RunMigration(run.run_id, new_workflow, header.event_count, placements)
        for child in filter(None, (self._read_if_failed(step.child_run_id) for step in resumed_steps)):
            yield from self._plan_run_tree(child, new_workflow.workflow_tree[child.header.workflow])


def _find_incompatibility(run: StoredRun, old_workflow: Workflow, new_workflow: Workflow) -> str | None:
    """Return a clause that says why `run` cannot continue on `new_workflow`, or None if it can."""
    if running_roles := [step.role for step in run.steps if step.status == "running"]:
        return f'its step "{running_roles[0]}" is still running on the old one, and must end first'
    try:
        serialize_payload(run.get_input(None), new_workflow.input, "its input")
    except InvalidInput as error:
        return str(error).rstrip(".")
    progress = (
        StepProgress(
            step.role,
            None if step.is_resumed_by_retry else step.outcome,
            has_started=step.start_order is not None,
        )
        for step in run.steps
        if step.parent_step_number is None and step.status != "cancelled"
    )
    return find_migration_conflict(old_workflow, new_workflow, progress)


def _compute_placement(run: StoredRun, step: StepRecord, workflow: Workflow) -> Payload:
    """Return the `_PLACEMENT_FIELDS` of `step` under `workflow`. An item takes its fan-out step's queue."""
    routed_step = step if step.parent_step_number is None else run.steps[step.parent_step_number - 1]
    target = build_target(workflow, step.role, run.get_input(routed_step), {})
    if step.parent_step_number is not None:
        target |= build_flow_controls(workflow, step.role, run.get_input(step))
    return {name: target[name] for name in _PLACEMENT_FIELDS if target.get(name)}
