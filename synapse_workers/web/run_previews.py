"""Adds a one-line input preview, and the unsuccessful steps (`setbacks`), to each row of a run list."""

import contextlib
import functools

from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.errors import UnknownRun
from synapse_workers.payloads import Payload
from synapse_workers.web.schemas import RunPage, RunRow, Setback
from synapse_workers.web.workflow_service import WorkflowService

_CACHE_SIZE = 5000
_MAX_PREVIEW_FIELDS = 8
_MAX_VALUE_LENGTH = 48


class RunPreviews:
    """Caches previews by run id and end time. Consoles poll, but a run is read once while open and once
    after.
    """

    def __init__(self, service: WorkflowService) -> None:
        self._service = service
        self._get_details = functools.lru_cache(_CACHE_SIZE)(self._read_details)

    def add_previews(self, page: RunPage) -> RunPage:
        """Return a copy of `page` whose rows have `preview` and `setbacks`. Runs that have expired are
        omitted.
        """
        runs = []
        for run in page.runs:
            with contextlib.suppress(UnknownRun):
                preview, setbacks = self._get_details(run.run_id, run.ended)
                runs.append(RunRow(**run.model_dump() | {"preview": preview, "setbacks": setbacks}))
        return RunPage(runs=runs, next=page.next)

    def _read_details(self, run_id: str, ended: float | None) -> tuple[str, list[Setback]]:
        trace = self._service.get_trace(run_id)
        # Keep the first for each role and outcome, because thousands of fan-out items can end in the same
        # way.
        distinct_setbacks = {(setback.role, setback.outcome): setback for setback in reversed(trace.setbacks)}
        return format_preview(trace.run.input), list(distinct_setbacks.values())[::-1] if ended else []


def format_preview(payload: Payload) -> str:
    """Format `payload` as one line. Short values come first, because ids and amounts identify a run best."""
    values = {name: format_excerpt(value, _MAX_VALUE_LENGTH) for name, value in payload.items()}
    names = sorted(values, key=lambda name: len(values[name]) > _MAX_VALUE_LENGTH / 2)[:_MAX_PREVIEW_FIELDS]
    return ", ".join(f"{name[:_MAX_VALUE_LENGTH]}: {values[name]}" for name in names)
