"""Parsing and evaluation of the condition language, including its error messages."""

import pytest

from neuron_core.conditions import ConditionError, EvaluationError, parse_expression

PAYLOAD = {
    "amount": 120,
    "rate": 0.1,
    "tier": "Gold",
    "urgent": True,
    "coupon": None,
    "from": "ann@example.com",
    "unit price": 2.5,
    "tags": ["a", "b"],
    "order": {"items": [{"price": 3}, {"price": 4}]},
    "prices": {"Gold": 9},
    "lines": [{"net": 0.1, "tags": ["a"]}, {"net": 0.2, "tags": [], "gift": True}],
    "for": "2024-02-27",
}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("100 <= amount < 200", True),
        ("100 <= amount < 110", False),
        ("amount ≥ 120 and not urgent == false", True),
        ("urgent == True and coupon == null and coupon is None", True),
        ("coupon != null and coupon > 3", False),
        ("has(missing) and missing > 3", False),
        ("has(order.items[1].price) and not has(order.items[2])", True),
        ("rate + 0.2 == 0.3", True),
        ("amount / 16", 7.5),
        ("-7 // 2", -4),
        ("-7 % 2", 1),
        ("max(abs(-amount), 3, 4) - min(1, 2)", 119),
        ("tier in ['Gold', 'Silver'] and 'c' not in tags and 'items' in order", True),
        ("'OL' in tier.upper() and lower(tier).startswith('go')", True),
        ("from.endswith('@example.com')", True),
        ("`unit price` * len(tags)", 5.0),
        ("order.items[-1].price + order['items'][0].price", 7),
        ("prices[tier]", 9),
        ("'big' if amount > 100 else 'small'", "big"),
        ("[rate * 2, tier + '!']", [0.2, "Gold!"]),
        ("amount > 1\n  and tier == 'a # b'", False),
        ("true in [true] and 1 not in [2]", True),
        ("sum(line.net for line in lines)", 0.3),
        ("sum([amount.price for amount in order.items if amount.price > 3]) + amount", 124),
        ("sum([1, 2]) + max([3, 4]) + min(i.price for i in order.items)", 10),
        ("len(line for line in lines if has(line.gift))", 1),
        ("all(any(tag == own for tag in tags) for own in lines[0].tags)", True),
        ("any(all(tag in line.tags for tag in tags) for line in lines)", False),
        ("all(x > 1 for x in []) and not any([]) and sum([]) == 0", True),
        ("max((line.net for line in lines if line.net > 1), default=-1)", -1),
        ("[round(2.5), round(-2.5), round(2.675, 2), round(1250, -2)]", [3, -3, 2.68, 1300]),
        ("days_between(for, '2024-03-01T23:59:00+02:00')", 3),
        ("days_between('2024-03-01', for)", -3),
        (
            "[is_date(for), is_date('2023-02-29'), is_date('20240227'), is_date(1)]",
            [True, False, False, False],
        ),
        ("for not in tags", True),
        ("{'Gold': rate * 2, 'Basic': 0}[tier]", 0.2),
    ],
)
def test_expression_evaluates_to_expected_value(source, expected):
    result = parse_expression(source).evaluate(PAYLOAD)
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("amuont > 1", 'did you mean "amount"'),
        ("order.items[5].price > 1", '"order.items[5]" is missing'),
        ("amount == '120'", "amount (the number 120) and the string '120'"),
        ("amount in ['120']", "does not apply"),
        ("urgent == 1", "does not apply"),
        ("coupon > 1", "coupon (null)"),
        ("tags", "expected true or false"),
        ("amount and urgent", "expected true or false"),
        ("1 / (amount - 120) > 0", "division by zero"),
        ("prices['x' + tier] > 0", "has no entry"),
        ("sum(line.nett for line in lines) > 0", 'the field "line.nett" is missing; did you mean "net"'),
        ("any(line.net > 0 and line.tags[0] == 'a' for line in lines)", '"line.tags[0]" is missing'),
        ("sum(tags) > 0", "needs numbers"),
        ("all(x > 0 for x in prices)", "needs a list"),
        ("max(x for x in []) > 0", "default="),
        ("days_between(for, tier) > 0", "needs dates such as 2025-01-31, but got tier"),
    ],
)
def test_missing_field_or_wrong_type_raises(source, expected_message):
    with pytest.raises(EvaluationError) as error:
        parse_expression(source).is_satisfied(PAYLOAD)
    assert expected_message in str(error.value)


def test_comparing_nan_raises():
    with pytest.raises(EvaluationError, match="not a finite number"):
        parse_expression("x >= 70 or x < 70").is_satisfied({"x": float("nan")})


@pytest.mark.parametrize(
    ("source", "expected_hint"),
    [
        ("a = 1", '"=="'),
        ("a && b", '"and"'),
        ("a > 1 AND b > 1", "lower case"),
        ("a >= 70%", '"%" sign'),
        ("a > 1,000", "thousands"),
        ("a == “x”", "straight quotes"),
        ("lenn(a)", 'Did you mean "len"'),
        ("has('a')", "without quotes"),
        ("min(a)", "2 or more"),
        ("a > 1 # and b > 1", "not a complete expression"),
        ("open('file')", "no function"),
        ("[x for x in a]", "not a complete expression"),
        ("sum(x for y in a for x in y)", "one loop"),
        ("abs(x for x in a)", "one loop"),
        ("sum((x for x in a), start=1)", "named argument"),
        ("round(a, b)", "digits"),
        ("{a: 1}[b]", "keys must be text"),
        ("2 ** 9", "syntax"),
        ("a > 1e999", "too large"),
        ("  ", "empty"),
        ("not " * 500 + "a", "nested"),
    ],
)
def test_syntax_error_has_hint(source, expected_hint):
    with pytest.raises(ConditionError) as error:
        parse_expression(source)
    assert expected_hint in str(error.value)
