"""Tests the shared number notation, and that the parsers which use it agree."""

from decimal import Decimal
from fractions import Fraction

import pytest

from solvers.extraction.quantities import find_quantities
from solvers.parsing.numbers import parse_amount, parse_fraction, remove_grouping
from solvers.parsing.tokenizer import tokenize
from solvers.verification.grounding.quantities import find_literal_numbers


def get_token_numbers(text):
    return [token.number for token in tokenize(text) if token.number is not None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,250", {".": "1250", ",": "1.25"}),
        ("1,250.5", {".": "1250.5"}),
        ("1.250,5", {",": "1250.5"}),
        ("1’250", {".": "1250", ",": "1250"}),
        ("12,34,567", {".": "1234567"}),
        ("0,125", {",": "0.125"}),
        ("1234,567", {",": "1234.567"}),
        ("−2.5e3", {".": "-2500"}),
        ("($1,250)", {".": "-1250"}),
        ("١,٢٥٠", {".": "1250", ",": "1.25"}),
        ("1,25,0", {}),
    ],
)
def test_amount_has_one_value_per_valid_decimal_separator(text, expected):
    assert parse_amount(text) == {separator: Decimal(value) for separator, value in expected.items()}


@pytest.mark.parametrize(
    ("text", "expected"), [("1,250.1", "12501/10"), ("2 1/2", "5/2"), ("1e-30", f"1/{10**30}"), ("", "0")]
)
def test_fraction_is_exact(text, expected):
    assert parse_fraction(text) == Fraction(expected)


@pytest.mark.parametrize("text", ["0,125", "1234,567", "1,2345", "3.5 100"])
def test_invalid_grouping_is_not_removed(text):
    assert remove_grouping(text, ", ") == text


@pytest.mark.parametrize("text", ["7", "0.125", "1,250.75", "12,345,678", "0.1234567890123456789"])
def test_all_parsers_agree_on_english_notation(text):
    expected = Fraction(text.replace(",", ""))
    assert Fraction(parse_amount(text)["."]) == expected
    assert get_token_numbers(text) == [expected]
    assert [mention.value for mention in find_quantities(text)] == [expected]
    assert expected in find_literal_numbers(text)


def test_tokenizer_does_not_group_digits_after_leading_zero():
    assert get_token_numbers("0,125") == [0, 125]


def test_grounding_joins_only_valid_groups():
    numbers = find_literal_numbers("In 2024 250,000 people paid 1’500 each.")
    assert {2024, 250_000, 1500} <= numbers
    assert 2_024_250_000 not in numbers
