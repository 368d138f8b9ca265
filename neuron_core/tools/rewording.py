"""Recognizes a call that differs from an earlier one only in the wording of a comment, such as `reason`.

The test is conservative, because a service discards a call that wrongly gets another call's idempotency key.
It therefore goes by the argument's name: "Ann Lee" and "Bob Ray" are prose too, but are different payees.
"""

import re
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_snake

from neuron_core.schema.traversal import KeyPath
from neuron_core.tools.arguments import NormalizedArguments

_COMMENT_NAME = re.compile(
    r"(?:^|_)(?:comment|description|detail|explanation|justification|memo|message|note|rationale|reason"
    r"|reasoning|remark|summary|why)s?(?:_text)?$"
)
# A word with a digit or an "@", such as an order number, an amount or an address.
_IDENTIFIER = re.compile(r"[\w@.-]*[\d@](?:[\w@.-]*\w)?")


def is_rewording(first: NormalizedArguments, second: NormalizedArguments) -> bool:
    """Return whether `first` and `second` differ only in comments that do not name different things.

    They must have another argument, since otherwise the comment is what identifies the call.
    """
    first_leaves, second_leaves = dict(_iter_leaves(first.values, ())), dict(_iter_leaves(second.values, ()))
    comment_paths = {
        path
        for path in first_leaves.keys() | second_leaves.keys()
        if _COMMENT_NAME.search(to_snake(str(path[-1])))
        and _may_have_same_meaning(first_leaves.get(path), second_leaves.get(path))
    }
    has_other_argument = any(
        path not in comment_paths
        and not any(path[: len(defaulted)] == defaulted for defaulted in first.defaulted_paths)
        for path in first_leaves
    )
    return has_other_argument and first.is_equivalent(second, comment_paths)


def _may_have_same_meaning(first: Any, second: Any) -> bool:
    if not (isinstance(first, str | None) and isinstance(second, str | None)):
        return False
    first_names, second_names = (set(_IDENTIFIER.findall(text or "")) for text in (first, second))
    return first_names <= second_names or second_names <= first_names


def _iter_leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_leaves(item, (*path, key))
    else:
        yield path, value
