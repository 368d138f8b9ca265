"""The keys of a `[decision_tables.NAME]` table."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from solvers.rulebooks.decision_tables.model import HitPolicy


class DecisionTableConfig(BaseModel):
    """A decision table in a spreadsheet.

    Attributes:
        file: The path of its .xlsx or .csv file, relative to the rulebook.
        hit_policy: How the matching rows give the table's value.
        sheet: The name of its sheet, if the workbook has several.
        locale: The locale of its numbers and dates, such as "de".
        priorities: The output's values from the highest priority to the lowest, or such a list by output.
        default: The value if no row matches, or a table with a value for each output.
        ignore_columns: The names of the columns that are neither inputs nor outputs, such as "Notes".
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    file: str
    hit_policy: HitPolicy = "unique"
    sheet: str | None = None
    locale: str | None = None
    priorities: list[Any] | dict[str, list[Any]] | None = None
    default: Any = None
    ignore_columns: list[str] = []

    shorthand_schema: ClassVar = {"type": "string", "description": "The value of `file`."}
