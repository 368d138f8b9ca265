"""Checks workflows before they are served or run, and caches the result.

The checker runs in a short-lived subprocess (`check_main.py`), so that a rules worker never loads Z3.
"""

import contextlib
import functools
import hashlib
import inspect
import json
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.resources import files
from itertools import batched
from pathlib import Path

from pydantic import BaseModel

from neuron_core.errors import UsageError
from synapse_workers.settings import Settings
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.loader import format_path
from synapse_workers.workflow.references import resolve_reference
from synapse_workers.workflow.workflow_tree import rebuild_workflow

# The code on which a result depends.
_CHECKER_PACKAGES = ("neuron_core", "solvers", "synapse_workers")
_CHECKER_LIBRARIES = ("z3-solver", "pydantic", "jsonschema-rs")
# For each workflow. It is CPU time, so that a loaded machine skips no more of a check than an idle one.
_CPU_LIMIT_SECONDS = 30

# The cache keys of the workflows that have passed in this process, and whose warnings it has printed.
_passed_keys: set[str] = set()


class CheckResult(BaseModel):
    """The checker's result for one workflow and its descendants.

    Attributes:
        version: The version that was checked.
        ok: Whether no finding is an error.
        findings: The text of each error and warning.
    """

    version: str
    ok: bool
    findings: list[str]


def check_before_start(workflows: Iterable[Workflow]) -> None:
    """Check `workflows` and their descendants, and print the warnings to standard error.

    Args:
        workflows: Workflows that were loaded from files. One that has passed in this process is skipped.

    Raises:
        UsageError: A finding is an error, or the checker did not finish.
    """
    workflows_by_key = {_compute_cache_key(workflow): workflow for workflow in workflows}
    new_keys = [key for key in workflows_by_key if key not in _passed_keys]
    cache_directory = Settings.load().cache_dir / "checks"
    results = {key: result for key in new_keys if (result := _read_cached_result(cache_directory / key))}
    if uncached_keys := [key for key in new_keys if key not in results]:
        new_results = _run_checker([workflows_by_key[key] for key in uncached_keys])
        for key, result in zip(uncached_keys, new_results, strict=True):
            results[key] = result
            # An error is not cached, because its fix may be in a module that the key does not cover.
            if result.ok:
                _write_cached_result(cache_directory / key, result)
    # A child workflow's findings are repeated for each of its parents.
    findings = "\n".join(dict.fromkeys(text for key in new_keys for text in results[key].findings))
    if failed_names := [workflows_by_key[key].name for key in new_keys if not results[key].ok]:
        raise UsageError(
            f"The check of {', '.join(failed_names)} failed, so nothing was started.\n{findings}\n"
            "Fix the errors. To finish runs in flight on this file, pass --no-check (check=False in Python)."
        )
    if findings:
        print(findings, file=sys.stderr, flush=True)
    _passed_keys.update(workflows_by_key)


def get_passed_keys() -> tuple[str, ...]:
    """Return the cache keys of the workflows that have passed in this process."""
    return tuple(_passed_keys)


def record_passed_keys(keys: Iterable[str]) -> None:
    """Record `keys`, the result of `get_passed_keys` in another process, so that no check is repeated."""
    _passed_keys.update(keys)


def _run_checker(workflows: list[Workflow]) -> list[CheckResult]:
    """Check the files of `workflows` in a subprocess, and return their results in order."""
    request = {
        "paths": [str(workflow.path) for workflow in workflows],
        "import_paths": [*map(str, sys.path)],
        "cpu_limit_seconds": _CPU_LIMIT_SECONDS,
    }
    process = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.check_main"],
        input=json.dumps(request).encode(),
        capture_output=True,
        check=False,
    )
    if process.returncode not in (0, -signal.SIGPROF) or not process.stdout:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"The checker exited with status {process.returncode}. {last_line}".strip())
    # Each workflow has a provisional result, and then a final one unless it reached the CPU limit.
    results = [
        CheckResult.model_validate_json(lines[-1])
        for lines in batched(process.stdout.splitlines(), 2, strict=False)
    ]
    for workflow, result in zip(workflows, results, strict=False):
        if result.version != workflow.version:
            raise UsageError(f"{workflow.path} changed between loading and checking it. Start again.")
    remaining_workflows = workflows[len(results) :]
    return results + (_run_checker(remaining_workflows) if remaining_workflows else [])


def _compute_cache_key(workflow: Workflow) -> str:
    """Hash the version of `workflow`, the checker's code, and the other inputs of its findings."""
    digest = hashlib.sha256(_hash_checker_code() + workflow.version.encode())
    for path in _iter_source_files(workflow):
        digest.update(format_path(path).encode(errors="replace"))
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _iter_source_files(workflow: Workflow) -> Iterator[Path]:
    """Yield the workflow files, whose lines the findings cite, and the modules of their pydantic models.

    The checker runs those models' validators, which the version does not cover.
    """
    for member in workflow.workflow_tree.values():
        assert member.path
        yield member.path
        # Without its children, whose models are resolved beside their own files.
        for name in sorted(rebuild_workflow(member).pydantic_model_names):
            with contextlib.suppress(UsageError, TypeError):
                yield Path(inspect.getfile(resolve_reference(name, member.path)))


@functools.cache
def _hash_checker_code() -> bytes:
    digest = hashlib.sha256(repr([sys.version, *map(metadata.version, _CHECKER_LIBRARIES)]).encode())
    for package in _CHECKER_PACKAGES:
        for path in sorted(Path(str(files(package))).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def _read_cached_result(path: Path) -> CheckResult | None:
    """Return the result in `path`, or None if the file is missing, unreadable or only partly written."""
    try:
        return CheckResult.model_validate_json(path.read_bytes())
    except OSError, ValueError:
        return None


def _write_cached_result(path: Path, result: CheckResult) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(result.model_dump_json(), encoding="utf-8")
