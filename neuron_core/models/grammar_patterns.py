"""Decides which regular expressions a local server can compile into a decoding grammar.

Most other patterns crash the server's model runner, so the accepted subset is conservative.
"""

import re

# A repetition bound of n is compiled into n copies of a grammar rule.
MAX_REPETITION = 200

# No escapes, and nothing that matches a quote or a backslash, which would make the reply invalid JSON.
_LITERAL_CHARACTERS = r"A-Za-z0-9 _,:;/@#%&=<>!~'"
_CHARACTER_CLASS = re.compile(
    rf"\[(?!\^|\])-?(?:[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9]-[0-9]|[{_LITERAL_CHARACTERS}.+*^()?$|])*-?\]"
)
_QUANTIFIER = r"[?*+]|\{[0-9]{1,3}(?:,[0-9]{1,3})?\}"
_GROUP = re.compile(rf"\(([^()]*)\)({_QUANTIFIER})?")
_BRANCH = rf"(?:[{_LITERAL_CHARACTERS}-](?:{_QUANTIFIER})?)+"


def is_compilable(pattern: str) -> bool:
    """Return whether `pattern` is anchored and has only literals, classes, groups and short repetitions."""
    bounds = re.findall(r"\{(?:([0-9]{1,3}),)?([0-9]{1,3})\}", pattern)
    if not re.fullmatch(r"\^.+\$", pattern) or not all(
        int(min_count or 0) <= int(max_count) <= MAX_REPETITION and int(max_count)
        for min_count, max_count in bounds
    ):
        return False
    # Reduce the pattern: replace each class, and then each group from the innermost, with one literal that is
    # equally optional and equally bounded.
    reduced = _CHARACTER_CLASS.sub("a", pattern[1:-1])
    while group := _GROUP.search(reduced):
        group_body, quantifier = group[1], group[2] or ""
        if not re.fullmatch(rf"{_BRANCH}(?:\|{_BRANCH})*", group_body):
            return False
        may_be_empty = bool(re.fullmatch(group_body, ""))
        # Repeating an empty match never terminates, and nested bounds multiply.
        if (may_be_empty and quantifier not in ("", "?")) or ("{" in quantifier and "{" in group_body):
            return False
        min_count = 0 if may_be_empty or re.fullmatch(f"a{quantifier}", "") else 1
        replacement = f"a{{{min_count},1}}" if "{" in group_body + quantifier else "a" if min_count else "a?"
        reduced = reduced[: group.start()] + replacement + reduced[group.end() :]
    return re.fullmatch(_BRANCH, reduced) is not None
