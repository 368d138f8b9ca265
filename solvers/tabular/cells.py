"""The cells and rows that CSV files and workbooks are both read into."""

import re
from typing import NamedTuple


class Cell(NamedTuple):
    """One cell of a sheet.

    Attributes:
        text: The content, without surrounding whitespace.
        row: The 1-based row number. In CSV, it is the line on which the row starts.
        column: The 1-based column number.
        sheet: The name of the worksheet, or "" in CSV.
        kind: "text", or the type that a workbook stores: "number", "boolean", "date" or "error". `text` is
            then in JSON or ISO 8601 notation, or describes the error.
        currency: The currency that a workbook's number format displays.
    """

    text: str
    row: int
    column: int
    sheet: str = ""
    kind: str = "text"
    currency: str = ""

    @property
    def address(self) -> str:
        """The address in a spreadsheet's notation, such as `B3` or `Fees!B3`."""
        sheet = self.sheet and (self.sheet if self.sheet.isidentifier() else f"'{self.sheet}'") + "!"
        letters, number = "", self.column
        while number:
            number, index = divmod(number - 1, 26)
            letters = chr(ord("A") + index) + letters
        return f"{sheet}{letters}{self.row}"


class Row(NamedTuple):
    """One row that is not blank, with its 1-based `line` or row number. If `error` is set, it is unusable."""

    line: int
    cells: list[Cell]
    error: str | None = None

    @property
    def names(self) -> list[str]:
        """The text of each cell as a column name, in which a line break is a space."""
        return [re.sub(r"\s*\n\s*", " ", cell.text) for cell in self.cells]
