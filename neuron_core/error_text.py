"""Text helpers for error messages: spelling suggestions, and escaping for terminal output."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_CHOICES = 40


def find_closest_match(name: str, candidates: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    """Return the candidate that `name` is most likely a misspelling of, ignoring case, or None.

    Args:
        name: The unknown name. It is never returned itself.
        candidates: The valid names.
        cutoff: The minimum `difflib` similarity, from 0 to 1. An anagram of `name` matches regardless.
    """
    candidates_by_casefold = {
        candidate.casefold(): candidate for candidate in sorted(candidates) if candidate != name
    }
    matches = difflib.get_close_matches(name.casefold(), candidates_by_casefold, 1, cutoff)
    # In a short name, transposed letters give a low similarity, so anagrams match too.
    matches = matches or [
        candidate for candidate in candidates_by_casefold if sorted(candidate) == sorted(name.casefold())
    ]
    return candidates_by_casefold[matches[0]] if matches else None


def format_suggestion(
    name: str, candidates: Iterable[str], *, cutoff: float = 0.6, inline: bool = False
) -> str:
    """Return ` Did you mean "x"?` for the closest of `candidates` to `name`, or "" if none reaches `cutoff`.

    With `inline`, the suggestion is in parentheses, for the middle of a sentence.
    """
    if not (closest := find_closest_match(name, candidates, cutoff=cutoff)):
        return ""
    return f' (did you mean "{closest}"?)' if inline else f' Did you mean "{closest}"?'


def format_suggestion_or_choices(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `candidates` to `name`, or else lists them."""
    if not (choices := sorted(candidates)):
        return "There is none to choose from."
    listing = ", ".join(choices[:_MAX_LISTED_CHOICES]) + ", ..." * (len(choices) > _MAX_LISTED_CHOICES)
    return format_suggestion(name, choices).strip() or f"The choices are: {listing}."


def escape_unprintable(text: str, allowed_characters: str = "") -> str:
    """Escape each unprintable character in `text`, such as a terminal control code, except
    `allowed_characters`.
    """
    return "".join(
        char if char.isprintable() or char in allowed_characters else ascii(char)[1:-1] for char in text
    )


def to_single_line(text: str, max_length: int = 500) -> str:
    """Return `text` as one printable line of at most `max_length` characters, truncated with "..."."""
    line = escape_unprintable(" ".join(text.split()))
    return line if len(line) <= max_length else f"{line[: max_length - 3]}..."
