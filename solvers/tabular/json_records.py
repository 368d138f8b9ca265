"""Parses records from JSON Lines, or from a JSON document that has a list or sequence of objects."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from neuron_core.serialization.json_values import MAX_BYTES, copy_as_json, format_excerpt
from solvers.tabular.record import (
    MAX_RECORD_CHARACTERS,
    OVERSIZED_MESSAGE,
    OVERSIZED_PLACEHOLDER,
    InputRecord,
)

_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+(?P<end>["\\]?)')
# A long run of list items without brackets or escapes is one token, so that a large list is split quickly.
_SCALAR_RUN = r'(?: *+(?:"[^"\\\n]*+"|[^\s"\[\]{}:,]++),){8,}+'
_TOKEN = re.compile(_SCALAR_RUN + r'|"(?:[^"\\\n]++|\\.)*+["\\]?|[\[\]{}:,\n]|[^"\[\]{}:,\n]+')


def parse_json_lines(lines: Iterator[tuple[int, str]]) -> Iterator[InputRecord]:
    """Yield one record for each of the numbered `lines` that is not blank. A trailing comma is ignored."""
    return (
        _parse_record(line_number, text.strip().removesuffix(","))
        for line_number, text in lines
        if text.strip()
    )


class _RecordBuffer:
    """Accumulates the text of one record, up to `MAX_RECORD_CHARACTERS`."""

    def __init__(self, line: int, first_token: str) -> None:
        self.line, self.first_token = line, first_token
        self._text, self._size = io.StringIO(), 0

    def append(self, text: str) -> None:
        if self._size <= MAX_RECORD_CHARACTERS:
            self._size += self._text.write(text)

    def to_record(self) -> InputRecord:
        return _parse_record(
            self.line, OVERSIZED_PLACEHOLDER if self._size > MAX_RECORD_CHARACTERS else self._text.getvalue()
        )


def parse_json_document(chunks: Iterator[str]) -> Iterator[InputRecord]:
    """Yield one record for each top-level object or list item in the text that `chunks` form.

    The text is split by bracket matching and each record is parsed separately, so a malformed record does not
    affect the others.
    """
    line_number = 1
    buffer: _RecordBuffer | None = None
    open_brackets: list[str] = []
    previous_token, is_in_list = "", False
    for token, text in _tokenize(chunks):
        line_number += token == "\n"
        if token.isspace():
            if buffer:
                # Keep one whitespace character, so that indentation does not count towards the size limit.
                buffer.append(text[0])
            continue
        # A "{" in the position of a key means that the previous record lacks its closing brace.
        starts_record = token == "{" and (
            not open_brackets or (open_brackets[-1] == "{" and previous_token != ":")
        )
        is_separator = not open_brackets and (token in (",", "]") or (token == "[" and not is_in_list))
        if buffer and (starts_record or is_separator):
            yield buffer.to_record()
            buffer, open_brackets = None, []
        previous_token = token
        if is_separator:
            is_in_list = is_in_list if token == "," else token == "["
            continue
        buffer = buffer or _RecordBuffer(line_number, token)
        buffer.append(text)
        if token in ("{", "["):
            open_brackets.append(token)
        elif token in ("}", "]") and open_brackets:
            opening_bracket = "{" if token == "}" else "["
            while open_brackets and open_brackets.pop() != opening_bracket:
                pass
            if not open_brackets:
                yield buffer.to_record()
                is_in_list, buffer = is_in_list and (token == "}" or buffer.first_token == "["), None
    if buffer:
        yield buffer.to_record()
    elif is_in_list:
        yield InputRecord(line_number, error='the list has no closing "]". The file may be truncated')


def _tokenize(chunks: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Yield each token with its source text.

    If a string continues in the next chunk, its second token gets an opening quote that the source text
    lacks.
    """
    string_prefix = ""
    for chunk in chunks:
        first_token, *other_tokens = tokens = _TOKEN.findall(string_prefix + chunk)
        yield first_token, first_token[len(string_prefix) :]
        yield from zip(other_tokens, other_tokens, strict=True)
        last_string = _STRING.match(tokens[-1])
        string_prefix = f'"{last_string["end"]}' if last_string and last_string["end"] != '"' else ""


def parse_json(text: str) -> Any:
    """Parse `text` as strict JSON.

    Raises:
        ValueError: If `text` is not JSON, has NaN, an infinity or a duplicate key, or is nested too deeply.
    """
    try:
        return copy_as_json(json.loads(text, object_pairs_hook=_reject_duplicate_keys))
    except json.JSONDecodeError as error:
        context = text[max(0, error.pos - 20) : error.pos + 20].strip()
        raise ValueError(f"not valid JSON: {error.msg.removesuffix(' at')}, near {context!r}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f'the key "{Counter(key for key, _ in pairs).most_common(1)[0][0]}" appears twice')
    return fields


def _parse_record(line_number: int, text: str) -> InputRecord:
    # Punctuation keeps its size in any serialization, so this refuses a large record without parsing it.
    if text == OVERSIZED_PLACEHOLDER or sum(map(text.count, ',:[]{}"')) > MAX_BYTES:
        return InputRecord(line_number, error=OVERSIZED_MESSAGE)
    try:
        payload = parse_json(text)
    except ValueError as error:
        return InputRecord(line_number, error=str(error))
    if not isinstance(payload, dict):
        return InputRecord(
            line_number, error=f"a record must be a JSON object, in {{ }}, not {format_excerpt(payload, 60)}"
        )
    return InputRecord(line_number, payload)
