"""Normalizes typography before a search, so that line wraps, narrow spaces and bold hide no unit or bound."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace

from solvers.extraction.mentions import Mention
from solvers.extraction.passages import LINE_WRAP

_SPACE = "[\u00a0\u2007-\u200a\u202f]"
_LAYOUT = re.compile(
    rf"(?P<thousands>(?<=\d){_SPACE}(?=\d{{3}}))"
    # A line that starts a form field, such as "days: 5", does not continue the previous line.
    rf"|(?P<space>{_SPACE}|(?:{LINE_WRAP.pattern})(?![\w ]{{1,30}}:))"
    r"|(?P<hyphen>[\u2010-\u2012])|(?P<slash>\u2044)|(?P<fraction>[¼-¾⅐-⅞])"
    r"|(?P<unseen>(?<!\d)\*\*|\*\*(?!\d)|[\u00ad\u200b\u2060\ufeff])"
)
_REPLACEMENTS = {"thousands": "\u00a0", "space": " ", "hyphen": "-", "slash": "/", "unseen": ""}


def find_in_normalized_text(text: str, find_mentions: Callable[[str], list[Mention]]) -> list[Mention]:
    """Apply `find_mentions` to a normalized copy of `text`, and map the offsets back to `text`."""
    replacements = list(text)
    for match in _LAYOUT.finditer(text):
        start, end = match.span()
        if match.lastgroup == "fraction":
            digits = unicodedata.normalize("NFKC", match[0]).replace("\u2044", "/")
            replacement = " " * text[start - 1 : start].isdigit() + digits
        else:
            replacement = _REPLACEMENTS[str(match.lastgroup)]
        replacements[start:end] = [replacement, *[""] * (end - start - 1)]
    original_offsets = [offset for offset, characters in enumerate(replacements) for _ in characters]
    return [
        replace(mention, start=original_offsets[mention.start], end=original_offsets[mention.end - 1] + 1)
        for mention in find_mentions("".join(replacements))
    ]
