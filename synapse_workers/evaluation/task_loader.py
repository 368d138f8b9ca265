"""Reads and validates a whole file of evaluation tasks, before any model is called.

Each record's keys determine its kind of task.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from neuron_core.error_text import escape_unprintable
from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import format_json_path
from solvers.tabular import read_records
from solvers.tabular.source import is_workbook, split_sheet_name
from synapse_workers.evaluation.problems import ProblemTask
from synapse_workers.evaluation.rulebooks import RulebookCase, build_column_schema, load_rules_cached
from synapse_workers.evaluation.tool_calls import ToolTask
from synapse_workers.evaluation.whole_tasks import WholeTask

type EvaluationTask = ProblemTask | ToolTask | WholeTask | RulebookCase

_TASK_TYPE_BY_KEY: dict[str, type[EvaluationTask]] = {
    "rulebook": RulebookCase,
    "workflow": WholeTask,
    "tools": ToolTask,
}
_TASK_FORMATS_HINT = (
    'A task is {"problem", "answer"}, {"question", "tools", "accepted"}, '
    '{"workflow", "role", "input", "calls", "output"} or {"rulebook", "text", "facts", "answer"}.'
)


def read_tasks(path: str, rulebook: str | None = None, *, locale: str | None = None) -> list[EvaluationTask]:
    """Read the tasks in a JSON Lines, JSON, CSV, TSV or .xlsx file.

    Args:
        path: The file. A `workflow` or `rulebook` path in a task is relative to its directory.
        rulebook: If given, every record is a case for this rulebook.
        locale: The locale of numbers and dates in cells.

    Raises:
        UsageError: The file has no tasks, an invalid task, or tasks of different kinds.
    """
    tasks: list[EvaluationTask] = []
    is_table = Path(path).suffix.lower() in (".csv", ".tsv") or is_workbook(split_sheet_name(path)[0])
    for record in read_records(
        path,
        build_column_schema(load_rules_cached(Path(rulebook))) if rulebook and is_table else None,
        locale,
    ):
        if record.payload is None:
            raise UsageError(f"{path}:{record.line}: {record.error}")
        # Column names from a spreadsheet can be in any letter case.
        fields = {name.strip().lower(): value for name, value in record.payload.items() if value is not None}
        for key in ("workflow", "rulebook"):
            if isinstance(fields.get(key), str):
                fields[key] = Path(path).expanduser().parent / fields[key]
        fields |= {"rulebook": rulebook} if rulebook else {}
        task_type = next(
            (task_type for key, task_type in _TASK_TYPE_BY_KEY.items() if key in fields), ProblemTask
        )
        task_type = (
            WholeTask
            if task_type is ProblemTask and "calls" in fields and "problem" not in fields
            else task_type
        )
        if is_table and task_type in (WholeTask, ToolTask):
            fields = {name: _parse_json_cell(cell) for name, cell in fields.items()}
        try:
            tasks.append(task_type.model_validate({"id": f"line {record.line}"} | fields))
        except ValidationError as error:
            first_error = error.errors()[0]
            field_prefix = f'"{format_json_path(list(first_error["loc"]))}": ' if first_error["loc"] else ""
            message = escape_unprintable(field_prefix + first_error["msg"].removeprefix("Value error, "))
            raise UsageError(
                f"{path}:{record.line}: {message}{'.' * (message[-1] != '?')} {_TASK_FORMATS_HINT}"
            ) from None
        if not isinstance(tasks[-1], type(tasks[0])):
            raise UsageError(f"{path}:{record.line}: kinds of task are mixed. Put each kind in its own file.")
    if not tasks:
        raise UsageError(f"{path} contains no tasks. {_TASK_FORMATS_HINT}")
    return tasks


def _parse_json_cell(cell: Any) -> Any:
    """Parse `cell` if it contains a JSON array or object. Otherwise return it unchanged."""
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value := json.loads(cell), dict | list):
            return value
    return cell
