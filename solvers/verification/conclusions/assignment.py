"""Assigns the values in a conclusion to variables, when the program asks for more than one."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import dropwhile, groupby, pairwise, takewhile
from typing import Any

from solvers.parsing.tokenizer import extract_stems, stem_word
from solvers.parsing.values import ParsedNumber, TextItem, get_item_values
from solvers.verification.conclusions.allowlist import (
    FILLER_STEMS,
    NEGATIONS,
    UnreadableConclusionError,
    validate_words,
)
from solvers.verification.conclusions.labels import replace_labels

_CLAUSE_ENDS = (",", ";", "and", "but", "\n")


def assign_values(
    items: list[TextItem],
    types: dict[str, type],
    leading_boolean: bool | None,
    label_numbers: dict[str, int],
    allowed_stems: set[str] | None,
) -> dict[str, Any]:
    """Return the value of each variable in one solution.

    Args:
        items: The values and words that state the solution.
        types: The type of each asked variable, by name.
        leading_boolean: The yes or no that opened the conclusion, if any.
        label_numbers: The number of each label, from `build_label_numbers`.
        allowed_stems: The allowlist for `validate_words`.

    Raises:
        UnreadableConclusionError: Unless every variable gets exactly one value.
    """
    boolean_names = [name for name, value_type in types.items() if value_type is bool]
    non_boolean_names = [name for name in types if name not in boolean_names]
    item_names = [
        _match_variable_name(item, next_item, list(types))
        for item, next_item in pairwise([*items, TextItem("")])
    ]
    solution = (
        {boolean_names[0]: leading_boolean}
        if len(boolean_names) == 1 and leading_boolean is not None
        else _assign_booleans(items, item_names, boolean_names)
    )

    # Mask the variable names, and remove the words that the booleans were parsed from.
    consumed_words = (*NEGATIONS, "but", "yes", "true", "false") if boolean_names else ()
    remaining_items = [TextItem("=") if name else item for item, name in zip(items, item_names, strict=True)]
    remaining_items = [item for item in remaining_items if item.text.lower() not in consumed_words]
    if str not in types.values():
        remaining_items = [
            TextItem(item.text) if isinstance(item.value, str) else item for item in remaining_items
        ]
    if len(get_item_values(remaining_items)) < len(non_boolean_names):
        remaining_items = replace_labels(
            remaining_items, label_numbers | {"last": label_numbers["first"] + len(non_boolean_names) - 1}
        )
    validate_words(remaining_items, allowed_stems)
    if any(item.text == "than" for item in remaining_items):
        raise UnreadableConclusionError

    values, names = (
        get_item_values(remaining_items),
        [
            name
            for name, _ in groupby(item_name for item_name in item_names if item_name in non_boolean_names)
        ],
    )
    if not values and set(types.values()) == {Fraction}:
        # A list of names without values is a ranking: each name gets its position.
        values = [ParsedNumber(Fraction(label_numbers["first"] + offset)) for offset in range(len(names))]
    return solution | _pair_names_with_values(
        names,
        values,
        {name: types[name] for name in non_boolean_names},
        _is_positional(remaining_items, non_boolean_names),
    )


def _pair_names_with_values(
    names: list[str], values: list[Any], types: dict[str, type], is_positional: bool
) -> dict[str, Any]:
    solution: dict[str, Any] = {}
    # Numbers and choices are paired separately. The only variable of its type needs no name.
    for is_string in {value_type is str for value_type in types.values()}:
        typed_names = [name for name in types if (types[name] is str) == is_string]
        typed_values = [value for value in values if isinstance(value, str) == is_string]
        ordered_names = [name for name in names if name in typed_names]
        if len(typed_names) == 1 or (not ordered_names and is_positional):
            ordered_names = typed_names
        if sorted(ordered_names) != sorted(typed_names) or len(typed_values) != len(typed_names):
            raise UnreadableConclusionError
        solution |= dict(zip(ordered_names, typed_values, strict=True))
    return solution


def _match_variable_name(item: TextItem, next_item: TextItem, names: list[str]) -> str | None:
    """Return the only one of `names` that contains the word `item`, or None."""
    word = stem_word(item.text)
    is_article = word in FILLER_STEMS and word != "total" and not item.text.isupper()
    if item.value is not None or (is_article and next_item.text not in ("=", ":", "is")):
        return None
    if item.text in names:
        return item.text
    matching_names = [
        name
        for name in names
        if any(
            name_stem == word or (len(name_stem) > 3 and word.startswith(name_stem))
            for name_stem in extract_stems(name)
        )
    ]
    return matching_names[0] if len(matching_names) == 1 else None


def _assign_booleans(
    items: list[TextItem], item_names: list[str | None], boolean_names: list[str]
) -> dict[str, Any]:
    """Return a value for each of `boolean_names`.

    One that is not mentioned is false, as in a list of picks.
    """
    solution = {}
    pairs = zip(items, item_names, strict=True)
    for _, group in groupby(pairs, lambda pair: pair[0].text in _CLAUSE_ENDS):
        clause = list(group)
        is_negated = any(item.text.lower() in NEGATIONS and item.value is None for item, _ in clause)
        for index, (_, name) in enumerate(clause):
            if name in boolean_names:
                solution[name] = (
                    _parse_boolean_after_name(
                        name, [item for item, item_name in clause[index:] if not item_name]
                    )
                    != is_negated
                )
    if boolean_names and not any(solution.values()) and len(solution) < len(boolean_names):
        raise UnreadableConclusionError
    return dict.fromkeys(boolean_names, False) | solution


def _parse_boolean_after_name(name: str, following_items: list[TextItem]) -> bool:
    if booleans := [item.value for item in following_items if isinstance(item.value, bool)]:
        return booleans[0]
    words = {stem_word(item.text) for item in takewhile(lambda item: item.value is None, following_items)}
    # For a variable `a_knight`, "A is a knave" means false. For a variable `a`, it is ambiguous.
    has_other_predicate = bool(words - FILLER_STEMS - set(map(stem_word, NEGATIONS)) - extract_stems(name))
    if has_other_predicate and len(extract_stems(name)) < 2:
        raise UnreadableConclusionError
    return not has_other_predicate


def _is_positional(items: Sequence[TextItem], names: list[str]) -> bool:
    """Return whether values map to `names` by position.

    They do if no word distinguishes the values, or if every name is a short symbol such as x.
    """
    following_items = dropwhile(lambda item: item.value is None, items)
    words = [
        stem_word(item.text)
        for item in following_items
        if item.value is None and stem_word(item.text) not in FILLER_STEMS
    ]
    return all(words.count(word) > 1 for word in words[:-1]) or all(len(name) < 3 for name in names)
