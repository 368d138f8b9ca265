"""Tests the comparisons and functions of dates in conditions."""

import pytest

from neuron_core.conditions import EvaluationError, parse_expression

PAYLOAD = {
    "athens": "2027-05-10T15:00:00+03:00",
    "noon": "2027-05-10T12:00:00Z",
    "deadline": "2027-05-10T13:00:00Z",
    "local": "2027-05-10T12:00:00",
    "today": "2027-05-10",
}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("athens <= deadline and athens == noon and athens in [deadline, noon] and [athens] == [noon]", True),
        ("min(deadline, athens)", PAYLOAD["athens"]),
        ("max(time for time in [athens, deadline])", PAYLOAD["deadline"]),
        ("noon == '2027-05-10T15:00:00+03:00[Europe/Athens][u-ca=iso8601]'", True),
        ("noon == '2027-05-10T15:00:00[Europe/Athens]'", True),
        ("noon < '2027-05-10T12:00:00.000000001Z'", True),
        ("is_date('2027-05-10T15:00:00+02:00[!Europe/Athens]')", False),
        ("is_date('2027-10-31T03:30:00[Europe/Athens]')", False),
        ("today != '' and today != null and date(athens) == today", True),
        ("[years_between('2009-05-10', today), years_between('2009-05-11', today)]", [18, 17]),
        ("[years_between('2008-02-29', '2026-02-28'), years_between(today, '2025-05-11')]", [18, -1]),
        ("[months_between('2027-01-31', '2027-02-28'), months_between('2027-01-31', '2027-03-30')]", [1, 1]),
        ("[hours_between(athens, deadline), minutes_between(deadline, noon)]", [1, -60]),
        ("[add_months('2024-01-31', 1), add_years('2024-02-29', -1)]", ["2024-02-29", "2023-02-28"]),
        ("[add_days(today, 22), add_hours(athens, 10)]", ["2027-06-01", "2027-05-11T01:00:00+03:00"]),
        ("[year(today), month(today), day(today), weekday(today)]", [2027, 5, 10, 1]),
    ],
)
def test_date_expression_has_expected_value(source, expected):
    assert parse_expression(source).evaluate(PAYLOAD) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("today <= noon", "only one has a time of day"),
        ("today == noon", "only one has a time of day"),
        ("today in [noon]", "only one has a time of day"),
        ("max(local, noon)", "only one has a UTC offset"),
        ("today < '25/03/2026'", "which is not a date"),
        ("hours_between(local, noon)", "two times with a UTC offset"),
        ("add_hours(today, 1)", "needs a time of day"),
        ("add_days(today, 1.5)", "needs an integer"),
        ("add_years(today, 8000)", "within the years 1 to 9999"),
    ],
)
def test_ambiguous_date_expression_is_an_error(source, message):
    with pytest.raises(EvaluationError, match=message):
        parse_expression(source).evaluate(PAYLOAD)
