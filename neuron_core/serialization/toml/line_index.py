"""Maps each key and array item of a TOML document to its line number, which `tomllib` does not report.

It is a small recursive-descent parser that tracks only locations, and assumes that the document is valid.
"""

import re
import tomllib
from collections import Counter

type Location = tuple[str | int, ...]

_TOKEN = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}'
    r"|'''.*?'{3,5}"
    r'|"(?:\\.|[^"\\])*"'
    r"|'[^']*'"
    r"|#[^\n]*|[\[\]{}=,\n]|[^\s\[\]{}=,#\"']+",
    re.DOTALL,
)


class LineIndex:
    """The line numbers of the keys and array items in `text`, which must be valid TOML."""

    def __init__(self, text: str) -> None:
        self._lines: dict[Location, int] = {}
        self._tokens: list[tuple[str, int]] = []
        line = 1
        for token in _TOKEN.findall(text + "\n"):
            if not token.startswith("#"):
                self._tokens.append((token, line))
            line += token.count("\n")
        self._tokens.reverse()
        self._parse_document()

    def get_line(self, location: Location) -> int:
        """Return the 1-based line of `location`, else that of its nearest ancestor, else 1."""
        prefixes = (location[:length] for length in range(len(location), 0, -1))
        return next((self._lines[prefix] for prefix in prefixes if prefix in self._lines), 1)

    def _parse_document(self) -> None:
        table: Location = ()
        array_lengths: Counter[Location] = Counter()
        while self._skip_tokens("\n"):
            if self._tokens[-1][0] != "[":
                self._parse_key_value(table)
                continue
            line = self._tokens.pop()[1]
            is_array_of_tables = self._tokens[-1][0] == "["
            self._skip_tokens("[")
            table = ()
            keys = self._parse_dotted_key("]")
            for depth, key in enumerate(keys, 1):
                table += (key,)
                array_lengths[table] += is_array_of_tables and depth == len(keys)
                table += (array_lengths[table] - 1,) if array_lengths[table] else ()
            self._record_line(table, line)
            self._skip_tokens("]")

    def _parse_key_value(self, table: Location) -> None:
        line = self._tokens[-1][1]
        location = (*table, *self._parse_dotted_key("="))
        self._record_line(location, line)
        self._parse_value(location)

    def _parse_value(self, location: Location) -> None:
        token, line = self._tokens.pop()
        self._record_line(location, line)
        if token in ("[", "{"):
            index = 0
            while self._skip_tokens("\n", ",") and self._tokens[-1][0] not in ("]", "}"):
                if token == "[":
                    self._parse_value((*location, index))
                else:
                    self._parse_key_value(location)
                index += 1
            self._tokens.pop()
        elif token.startswith(('"""', "'''")):
            # A workflow's routes may be one multi-line string, so index each line that is not blank.
            rows = enumerate(token[3:-3].split("\n"), line)
            for index, row in enumerate(row for row, text in rows if text.partition("#")[0].strip()):
                self._record_line((*location, index), row)
        elif self._tokens[-1][0][0].isdigit():
            self._tokens.pop()  # The time in "2025-01-31 09:00:00" is a separate token.

    def _parse_dotted_key(self, terminator: str) -> list[str]:
        text = ""
        while (token := self._tokens.pop()[0]) != terminator:
            text += token
        if '"' not in text and "'" not in text:
            return text.split(".")
        keys, table = list[str](), tomllib.loads(f"{text} = 0")
        while table:
            [(key, table)] = table.items()
            keys.append(key)
        return keys

    def _skip_tokens(self, *tokens: str) -> bool:
        """Discard any leading `tokens`, and return whether more tokens remain."""
        while self._tokens and self._tokens[-1][0] in tokens:
            self._tokens.pop()
        return bool(self._tokens)

    def _record_line(self, location: Location, line: int) -> None:
        for size in range(1, len(location) + 1):
            self._lines.setdefault(location[:size], line)
