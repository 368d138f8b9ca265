"""The provenance check behind a policy's `grounded`: whether an argument's value occurs in the run's inputs
or results.
"""

import re
from decimal import Decimal
from typing import Any

from neuron_core.serialization.decimals import ExactFloat
from neuron_core.serialization.json_values import iter_leaves
from neuron_core.state import RunState

# A number in prose. It does not match digits in an identifier or a date, such as A-100 or 2024-05-17.
_NUMBER = re.compile(r"(?<![\w.])(?<!\w[-/])-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?![-/.,]?\d)")


def find_ungrounded_values(value: Any, state: RunState) -> list[Any]:
    """Return the scalars in `value` that occur in no input and no tool result of `state`, including its
    memory.
    """
    return [leaf for leaf in iter_leaves(value, include_keys=False) if not _has_source(leaf, state)]


def _has_source(leaf: Any, state: RunState) -> bool:
    inputs = [state.input, *(exchange.input for exchange in state.memory)]
    results: list[tuple[Any, Any]] = [
        ([call.proposed_arguments, call.arguments], result.output) for call, result in state.successes()
    ]
    remembered_calls = (call for exchange in state.memory for calls in exchange.calls for call in calls)
    results += [(call.arguments, call.output) for call in remembered_calls if call.error is None]
    # A tool that echoes its arguments, as in "nothing found for X", is not a source for them.
    return _contains_value(inputs, leaf) or any(
        _contains_value(output, leaf) and not _contains_value(arguments, leaf)
        for arguments, output in results
    )


def _contains_value(source: Any, leaf: Any) -> bool:
    if leaf is None or isinstance(leaf, bool):
        return any(candidate is leaf for candidate in iter_leaves(source, include_keys=False))
    texts = (
        str(candidate)
        for candidate in iter_leaves(source, include_keys=True)
        if type(candidate) in (str, int, float, ExactFloat)
    )
    if not isinstance(leaf, str):
        expected_number = Decimal(str(leaf))
        numbers = (number for text in texts for number in _NUMBER.findall(text))
        has_equal_number = any(
            type(candidate) in (int, float, ExactFloat) and candidate == leaf
            for candidate in iter_leaves(source, include_keys=False)
        )
        return has_equal_number or any(
            Decimal(number.replace(",", "")) == expected_number for number in numbers
        )
    if not any(character.isalnum() for character in leaf):  # "" and "." are substrings of most texts.
        return leaf in texts
    # Match a whole token, so that A-1 is not found in A-12, nor /home in /home/ann.
    whole_token = re.compile(rf"(?<![\w/])(?<!\w[-.@]){re.escape(leaf)}(?![-./@]?\w)", re.I)
    return any(whole_token.search(text) for text in texts)
