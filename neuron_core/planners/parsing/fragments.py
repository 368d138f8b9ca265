"""Detects a reply that is only a fragment of markup or of a tool call, and so must not become the answer."""

import re

from pydantic_core import from_json

from neuron_core.planners.parsing.call_syntax import starts_with_argument_tag
from neuron_core.planners.parsing.markup import is_in_code_fence

# A lone `<` or `>` does not match, since it may be the answer to a question about comparison.
_MARKUP_FRAGMENT = re.compile(
    r"""</ | /?[a-z_]{2,}> | \[/?[A-Z_]* | ◁/?\w*  # an incomplete tag
    | ```[\w-]*\s*(?:```)?  # an empty code fence""",
    re.X,
)
_UNCLOSED_TAG = re.compile(r"(?:^|[.!?。][ \t]*+)</?[a-z_]{2,}+\Z", re.M)
_HEADER_WITHOUT_NAME = re.compile(r'\[[A-Z_]++\]\{\s*+"')
_OBJECT_START = re.compile(r"(?:```[\w-]*+\s*+)?(?=(?:\[\s*+)?\{)")


def is_fragment(text: str, *, has_tools: bool) -> bool:
    """Return whether `text`, in which no tool call was found, is incomplete markup.

    If `has_tools` is true, a call without a name and a truncated JSON object count too.
    """
    if _MARKUP_FRAGMENT.fullmatch(text):
        return True
    if (tag := _UNCLOSED_TAG.search(text)) and not is_in_code_fence(text, tag.start()):
        return True
    return has_tools and bool(
        starts_with_argument_tag(text) or _HEADER_WITHOUT_NAME.match(text) or _is_truncated_object(text)
    )


def _is_truncated_object(text: str) -> bool:
    if opening := _OBJECT_START.match(text):
        try:
            from_json(text[opening.end() :].encode(errors="replace"))
        except ValueError as error:
            return str(error).startswith("EOF")
    return False
