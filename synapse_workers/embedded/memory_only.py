"""Decides what may start on a machine without a Redis server, where the ledger is only in memory.

That ledger ends with the last command that uses it, so a client may start only work that it sees to its end.
"""

import contextlib
import time
from collections.abc import Iterator

from neuron_core.errors import UsageError
from synapse_workers.errors import UnknownRun
from synapse_workers.ledger.queries import read_summary
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.workflow.definition import Workflow

INSTALL_HINT = "Run: apt-get install redis-server, or brew install redis. valkey-server also works."


def build_no_server_error(subject: str) -> UsageError:
    """Return the error that refuses to store `subject`, a noun phrase, only in memory."""
    return UsageError(
        f"Without redis-server, {subject} would be lost when this process exits. {INSTALL_HINT}"
    )


class MemoryOnlyGuard:
    """Refuses the requests of one client whose effect would be lost, and tracks the runs that it starts.

    Args:
        store: The ledger.
        is_enabled: Whether the ledger is only in memory. If not, every request is allowed.
    """

    def __init__(self, store: LedgerStore, *, is_enabled: bool) -> None:
        self._store, self._is_enabled = store, is_enabled
        self._served_workflows: set[tuple[str, str]] = set()
        self._run_ids: set[str] = set()

    def require_server(self, subject: str) -> None:
        """Raise `UsageError` if `subject`, a noun phrase, would be stored only in memory."""
        if self._is_enabled:
            raise build_no_server_error(subject)

    def add_served_workflow(self, workflow: Workflow) -> None:
        """Record that a worker of this client serves `workflow` and its descendants."""
        self._served_workflows |= {
            (name, member.directory) for name, member in workflow.workflow_tree.items()
        }

    def validate_start(self, workflow: Workflow | str, *, has_key: bool, is_signal: bool = False) -> None:
        """Raise `UsageError` unless this client can see a run of `workflow` to its end.

        Args:
            workflow: The workflow, or the name of one that has no file.
            has_key: Whether the request has an idempotency key.
            is_signal: Whether the request is a signal, whose sender also serves the waits with `starts`.
        """
        if not self._is_enabled:
            return
        if isinstance(workflow, str) or (workflow.name, workflow.directory) not in self._served_workflows:
            request = "a signal" if is_signal else "a run"
            raise build_no_server_error(f"{request} for which this client has not started a worker")
        if has_key:
            raise build_no_server_error("an idempotency key")
        for subject in _describe_durable_data(workflow, is_signal=is_signal):
            raise build_no_server_error(subject)

    def track_run(self, run_id: str | None) -> None:
        """Make `wait_for_runs` wait for `run_id`, unless that is None."""
        if self._is_enabled and run_id:
            self._run_ids.add(run_id)

    def wait_for_runs(self) -> None:
        """Block until the tracked runs have ended.

        Raises:
            UsageError: A run waits for a person, as it does after an interrupted side effect.
        """
        waiting_ids = []
        while self._run_ids:
            run_id = self._run_ids.pop()
            with contextlib.suppress(UnknownRun):
                while (status := read_summary(self._store, run_id).status) == "running":
                    time.sleep(0.05)
                if status == "waiting":
                    waiting_ids.append(run_id)
        if waiting_ids:
            raise build_no_server_error(f"the runs that wait for a person ({', '.join(waiting_ids)})")


def _describe_durable_data(workflow: Workflow, *, is_signal: bool) -> Iterator[str]:
    """Yield a noun phrase for each part of `workflow` or its descendants that must outlive a process."""
    for member in workflow.workflow_tree.values():
        for name, role in member.roles.items():
            role_name = f"{member.name}.{name}"
            if role.approval:
                yield f"a run that waits for the approval of {role_name}"
            if role.wait and role.wait.signals and not (is_signal and role.wait.starts):
                yield f"a run that waits for the signals of {role_name}"
            if role.state:
                yield f"the keyed state of {role_name}"
            if role.memory:
                yield f"the conversations of {role_name}"
