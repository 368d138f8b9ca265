"""Separates the projects whose workflows have the same name on the embedded Redis.

A project is a workflow file's directory. Its *scope* is a prefix of the workflow's name in the keys of state,
conversations, idempotency keys, signals, limits, pauses, hosts and schedules. The first project to use a name
has the empty scope, as does every workflow in a fleet.
"""

import functools
import json
import logging
import os
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from synapse_workers.ledger.store import LedgerStore, compute_digest
from synapse_workers.workflow.definition import Workflow

# The file name of the embedded Redis's socket. A child process gets only the URL, and recognizes it by this.
EMBEDDED_SOCKET_NAME = "embedded.sock"
_scope_caches: WeakKeyDictionary[LedgerStore, dict[tuple[str, str, str], str]] = WeakKeyDictionary()


class Project(NamedTuple):
    """A project's directory, and the workflow version that it used last."""

    directory: str
    version: str


def is_embedded_url(url: str) -> bool:
    """Return whether `url` is that of the embedded Redis."""
    return url.startswith("unix://") and url.endswith(f"/{EMBEDDED_SOCKET_NAME}")


def get_project_scope(store: LedgerStore, workflow: Workflow | str, directory: str | None = None) -> str:
    """Return the scope of `workflow`, and register its project at the first use.

    Args:
        store: The ledger.
        workflow: The workflow. A name, or a workflow without a file, has the empty scope.
        directory: The project's directory, if `workflow` was read from Redis.
    """
    if (
        not is_embedded_url(store.url)
        or isinstance(workflow, str)
        or not (directory := directory or workflow.directory)
    ):
        return ""
    cache, key = _scope_caches.setdefault(store, {}), (workflow.name, directory, workflow.version)
    if key not in cache:
        cache[key] = _register_project(store, workflow.name, Project(directory, workflow.version))
    return cache[key]


def get_scoped_name(store: LedgerStore, workflow: Workflow | str) -> str:
    """Return the name of `workflow`, prefixed with its project's scope."""
    return workflow if isinstance(workflow, str) else get_project_scope(store, workflow) + workflow.name


def read_projects(store: LedgerStore, workflow_name: str) -> dict[str, Project]:
    """Return the projects that have used `workflow_name`, by scope."""
    entries = store.call_with_retry(lambda: store.redis.hgetall(f"synapse:projects:{workflow_name}"))
    return {scope: Project(*json.loads(text)) for scope, text in entries.items()}


def _register_project(store: LedgerStore, name: str, project: Project) -> str:
    """Return the scope of `project`. It retries if another process has taken the same scope."""
    key, project_json = f"synapse:projects:{name}", json.dumps(project)
    while True:
        projects = read_projects(store, name)
        if not projects and store.call_with_retry(lambda: _register_legacy_projects(store.redis, name)):
            continue
        scopes = [scope for scope, other in projects.items() if other.directory == project.directory] or [
            # The same workflow in a directory that no longer exists has been moved.
            scope
            for scope, other in projects.items()
            if other.version == project.version and not os.path.isdir(other.directory)
        ]
        if scopes:
            store.call_with_retry(functools.partial(store.redis.hset, key, scopes[0], project_json))
            if (old_directory := projects[scopes[0]].directory) != project.directory:
                logging.getLogger("synapse").warning(
                    f'The workflow "{name}" in {project.directory} takes over the keyed state, conversations '
                    f"and idempotency keys of an identical workflow in {old_directory}, which no longer "
                    "exists. If this is a new project and not a moved one, give the workflow another `name`."
                )
            return scopes[0]
        new_scope = ""
        while new_scope in projects:
            new_scope = _derive_scope(new_scope + project.directory)
        if store.call_with_retry(functools.partial(store.redis.hsetnx, key, new_scope, project_json)):
            return new_scope


def _derive_scope(text: str) -> str:
    return f"{compute_digest(text)[:8]}/"


def _register_legacy_projects(redis: Any, name: str) -> bool:
    """Register the projects whose runs of `name` are in format 1 or 2, and return whether there are any.

    Those formats do not record which project wrote keyed state or a conversation, so each gets a copy. The
    function is idempotent, and registers the projects last, so an interrupted call is repeated.
    """
    run_ids, pipeline = redis.zrange("synapse:runs", 0, -1), redis.pipeline(transaction=False)
    for run_id in run_ids:
        pipeline.hget(f"synapse:run:{run_id}", "head")
    headers = {
        run_id: header
        for run_id, text in zip(run_ids, pipeline.execute(), strict=True)
        if text and (header := json.loads(text))["workflow"] == name and header.get("folder")
    }
    versions = {header["folder"]: header["version"] for header in headers.values()}
    scopes = {
        directory: _derive_scope(directory) if index else "" for index, directory in enumerate(versions)
    }
    for scope in filter(None, scopes.values()):
        _copy_legacy_data(redis, name, scope)
    for run_id, header in headers.items():
        if scope := scopes[header["folder"]]:
            redis.transaction(functools.partial(_move_run, run_id, scope), f"synapse:run:{run_id}")
    transaction = redis.pipeline()
    for directory, scope in scopes.items():
        transaction.hsetnx(f"synapse:projects:{name}", scope, json.dumps([directory, versions[directory]]))
    return bool(transaction.execute())


def _copy_legacy_data(redis: Any, name: str, scope: str) -> None:
    """Copy the keyed state, conversations, schedule, hosts and pauses of the workflow `name` into `scope`."""
    for kind, pattern in (("state", ":*"), ("memory", ".*"), ("tick", ":*"), ("hosts", "")):
        for key in redis.scan_iter(f"synapse:{kind}:{name}{pattern}", count=1000):
            redis.copy(key, key.replace(f"{kind}:", f"{kind}:{scope}", 1))

    def copy_pauses(pipeline: Any) -> None:
        pauses = json.loads(pipeline.get("synapse:paused") or "{}")
        if copies := {scope + key: since for key, since in pauses.items() if key.partition(".")[0] == name}:
            pipeline.multi()
            pipeline.set("synapse:paused", json.dumps(pauses | copies))

    redis.transaction(copy_pauses, "synapse:paused")


def _move_run(run_id: str, scope: str, pipeline: Any) -> None:
    """Move a run, its idempotency key and its signal subscriptions into `scope`, in a WATCH transaction."""
    run_key = f"synapse:run:{run_id}"
    fields = pipeline.hgetall(run_key)
    if "head" not in fields or "scope" in (header := json.loads(fields["head"])):
        return
    records = {field: json.loads(text) for field, text in fields.items() if field.isdigit()}
    commands: list[tuple[object, ...]] = []
    for number, step in records.items():
        for index, subject in enumerate(step.get("subjects", ())):
            if subject.startswith(("signal:", "window:")):
                new_subject = step["subjects"][index] = subject.replace(":", f":{scope}", 1)
                waiters_key, step_id = f"synapse:waiters:{subject}", f"{run_id}:{number}"
                score = pipeline.zscore(waiters_key, step_id) or 0
                commands.append(("ZREM", waiters_key, step_id))
                commands.append(("ZADD", f"synapse:waiters:{new_subject}", score, step_id))
    if (once_key := header.get("once")) and pipeline.exists(once_key):
        header["once"] = once_key.replace("once:", f"once:{scope}", 1)
        commands.append(("RENAME", once_key, header["once"]))
    records["head"] = header | {"scope": scope}
    pipeline.multi()
    for command in commands:
        pipeline.execute_command(*command)
    for field, record in records.items():
        pipeline.hset(run_key, field, json.dumps(record, separators=(",", ":")))
