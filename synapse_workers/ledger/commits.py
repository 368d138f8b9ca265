"""Commits a batch of finished steps and prefetches the worker's next steps, in one round trip to Redis."""

import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import redis

from neuron_core.serialization.json_values import MAX_BYTES
from synapse_workers.ledger.lease import Lease
from synapse_workers.ledger.records import StepCommit
from synapse_workers.ledger.store import LedgerStore, drop_nulls
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.redaction import redact_secrets

logger = logging.getLogger("synapse")


class PrefetchRequest(NamedTuple):
    """The steps that a commit should claim. `lua/commit_steps.lua` reads these fields by name.

    Attributes:
        queues: One message is taken for each entry, in order. A queue may be listed several times.
        max_steps: The maximum number of steps to claim.
    """

    queues: Sequence[str] = ()
    max_steps: int = 0


class PrefetchedStep(NamedTuple):
    """A step that a commit has claimed, with the id of the Celery message that it consumed."""

    message_id: str
    lease: Lease


def commit_steps(
    store: LedgerStore, commits: Sequence[tuple[Lease, StepCommit]], prefetch: PrefetchRequest | None = None
) -> tuple[list[bool], list[PrefetchedStep]]:
    """Store the results of finished steps, end their leases, and start the steps that follow them.

    If the script fails for a batch, each step is committed separately and nothing is prefetched.

    Args:
        store: The ledger.
        commits: At least one step, each as its lease and its result. All belong to one worker.
        prefetch: The steps to claim for that worker in the same script.

    Returns:
        Whether each step was committed, which it is not if its lease was lost; and the prefetched steps.

    Raises:
        redis.ResponseError: The script failed for a single step without a prefetch.
    """
    holder, token_prefix = commits[0][0].holder, os.urandom(8).hex()
    commit_args: list[Payload] = []
    texts: list[str] = []
    for lease, commit in commits:
        args, step_texts = _build_commit_arguments(lease, commit)
        # These index Lua's ARGV, which is 1-based and begins with the JSON arguments.
        commit_args.append(
            {**args, "first_index": len(texts) + 2, "last_index": len(texts) + len(step_texts) + 1}
        )
        texts += step_texts
    prefetch_args = (
        {**holder._asdict(), **prefetch._asdict(), "token_prefix": token_prefix}
        if prefetch and all(prefetch)
        else None
    )
    try:
        committed, *claims = store.run_script(
            "commit_steps", {"commits": commit_args, "prefetch": prefetch_args}, *texts
        )
    except redis.ResponseError:
        if len(commits) == 1 and not prefetch_args:
            raise
        # The script has written nothing. One corrupt run must not prevent the commits of other runs.
        return _commit_individually(store, commits), []
    prefetched = [
        PrefetchedStep(claim[0], Lease(store, holder._replace(token=f"{token_prefix}{number}"), claim[1]))
        for number, claim in enumerate(claims, start=1)
        if claim
    ]
    return list(map(bool, committed)), prefetched


def _commit_individually(store: LedgerStore, commits: Sequence[tuple[Lease, StepCommit]]) -> list[bool]:
    committed = []
    for lease, commit in commits:
        try:
            committed += commit_steps(store, [(lease, commit)])[0]
        except redis.ResponseError:
            logger.exception("A step could not be stored.", extra={"fields": {"run_id": lease.claim.run_id}})
            committed.append(False)
    return committed


def _build_commit_arguments(lease: Lease, commit: StepCommit) -> tuple[Payload, list[str]]:
    """Return one entry of `args.commits` for `lua/commit_steps.lua`, and that entry's range of ARGV."""
    update = commit.conversation_update
    state_or_exchange = update.exchange if update else commit.state_json
    args, texts = lease.serialize_pending_writes(commit.output_json)
    args |= {
        "identity": lease.step.identity,
        "outcome": commit.outcome,
        "route_state": encode_json(commit.route_state) if commit.route_state else None,
        "targets": commit.targets,
        "completes_run": commit.completes_run or None,
        "output_rank": commit.output_rank if commit.completes_run else None,
        "is_dead_letter": commit.is_dead_letter or None,
        "roles_to_cancel": list(commit.roles_to_cancel) or None,
        "state_name": lease.locked_state_name,
    }
    if lease.step.parent_step_number:
        args |= {
            "gathered_bytes": len(commit.output_json.encode()) if commit.is_gathered else None,
            "max_bytes": MAX_BYTES,
        }
    if update:
        args["max_exchanges"] = update.keep_count
    # The error and the state go between the output and the events.
    texts[1:1] = encode_json(redact_secrets(commit.error)) if commit.error else "", state_or_exchange
    return drop_nulls(args), texts
