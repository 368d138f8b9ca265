"""Parses TOML, and adds hints about common mistakes to syntax errors."""

import re
import tomllib
from typing import Any

from neuron_core.error_text import escape_unprintable
from neuron_core.errors import UsageError

_SYNTAX_HINTS = (
    (r"[“”‘’]", "Use straight quotes."),
    (r"[\u00a0\u200b\ufeff]", "The line contains an invisible character: retype its spaces."),
    (r"=\s*(True|False)\b", "Write true and false in lower case."),
    (r'"[A-Za-z]:\\', "Put text with backslashes in single quotes."),
    (r'when\s*=\s*"[^"]*(==|!=|in|\(|\[)\s*"', "Inside double quotes, use single ones."),
    (r"=\s*(\d+\s*[a-z]|(?!true|false)[A-Za-z])", "Put text in quotes."),
)


def parse_toml(text: str, name: str) -> dict[str, Any]:
    """Parse the TOML document `text`. `name` is the file name for error messages.

    Raises:
        UsageError: `text` is not valid TOML. The message quotes the line.
    """
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{name}: the file is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        lines = text.split("\n")
        line = lines[error.lineno - 1].strip(" \t")
        hint = next((hint for pattern, hint in _SYNTAX_HINTS if re.search(pattern, line)), "")
        if error.msg == "Unclosed array":
            hint = 'Is a comma or a "]" missing before this?'
        elif error.msg.startswith(("Cannot overwrite", "Cannot declare", "Duplicate")):
            hint = "The same key or table appears earlier."
        problem = f"{name}:{error.lineno}: not valid TOML ({error.msg}). {hint}".rstrip()
        raise UsageError(
            escape_unprintable(problem) + (f"\n    {escape_unprintable(line[:200])}" if line else "")
        ) from None
