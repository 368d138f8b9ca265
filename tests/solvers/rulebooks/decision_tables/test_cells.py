"""Tests the syntax of a decision table's cells, and the errors for its file and keys."""

import re

import pytest

from neuron_core.errors import UsageError
from tests.support.decision_tables import AGE, TIER, decide_table, load_table
from tests.support.rulebooks import BOOLEAN, DATE, INTEGER, NUMBER

TEXT = '"string"'
INSTANT = '{ type = "string", format = "date-time" }'
COUNTRY = '{ enum = ["Korea, Republic of", "Korea", "Trinidad and Tobago", "other"] }'


@pytest.mark.parametrize(
    ("schema", "cell", "matching", "failing"),
    [
        (NUMBER, "< 25", [24.9], [25]),
        (NUMBER, "≥25", [25], [24.9]),
        (NUMBER, "=< -2.5", [-2.5], [-2]),
        (NUMBER, "[25..99]", [25, 99], [24, 99.5]),
        (NUMBER, "(25..99)", [25.5], [25, 99]),
        (NUMBER, "]-5..-1[", [-2], [-5, -1]),
        (NUMBER, "25-99", [25, 99], [100]),
        (NUMBER, "25 – 99", [25, 99], [100]),
        (NUMBER, "65+", [65, 80], [64]),
        (NUMBER, "<> 3", [2], [3]),
        (NUMBER, "< 1, [5..6], 9", [0, 5, 9], [1, 7]),
        (NUMBER, "not(< 1, 9)", [1], [0, 9]),
        (NUMBER, "1,000", [1000], [1, 0]),
        (NUMBER, "[$1,500..$2,500.50)", [1500, 2500.25], [2, 2500.5]),
        (NUMBER, "> $500", [501], [500]),
        (NUMBER, "<= 10%", [0.1], [0.11]),
        (NUMBER, "5-10%", [0.05, 0.1], [5]),
        ('{ type = "number", maximum = 100 }', "<= 10%", [10], [11]),
        (NUMBER, ">=10 and <20", [10, 19.5], [9, 20]),
        (NUMBER, "<= 20 AND > 10, 30", [20, 30], [10, 25]),
        (NUMBER, "<= 9, >= 10", [9, 10], [9.5]),
        (DATE, ">= 2025-01-01 and < 2025-02-01", ["2025-01-31"], ["2025-02-01"]),
        (BOOLEAN, "Y", [True], [False]),
        (BOOLEAN, "n", [False], [True]),
        (TEXT, '"any", "DE or FR", Norway, N', ["any", "DE or FR", "Norway", "N"], ["DE"]),
        (TEXT, "Korea, Republic of", ["Korea, Republic of"], ["Japan"]),
        (COUNTRY, "Korea, Republic of", ["Korea, Republic of"], ["Korea"]),
        (COUNTRY, "other, Korea, Republic of", ["Korea, Republic of", "other"], ["Korea"]),
        (COUNTRY, "not(Korea, Republic of, Trinidad and Tobago)", ["Korea"], ["Korea, Republic of"]),
        (INSTANT, "<= 2026-03-25T13:00:00Z", ["2026-03-25T16:00:00+03:00"], ["2026-03-25T08:00:01-05:00"]),
        (INSTANT, "2026-03-25 23:30 -05:00", ["2026-03-26T04:30:00Z"], ["2026-03-25T23:30:00Z"]),
        (INTEGER, "1,2,3", [1, 3], [123]),
        (INTEGER, "", [1], []),
        (BOOLEAN, "Yes", [True], [False]),
        (BOOLEAN, "not(TRUE)", [False], [True]),
        (TIER, "Gold, silver", ["gold", "silver"], ["basic"]),
        (TIER, "not(“gold”)", ["basic"], ["gold"]),
        ('{ enum = ["< 5, new", "old"] }', "< 5, new", ["< 5, new"], ["old"]),
        (TEXT, '"a, b", O\'Neil, "-", 007', ["a, b", "O'Neil", "-", "007"], ["a", "7"]),
        (DATE, "< 2025-03-01", ["2025-02-28"], ["2025-03-01"]),
        (DATE, '[date("2025-01-01")..25/03/2025]', ["2025-03-25"], ["2025-03-26"]),
        (DATE, "March 3, 2025, 2025-04-01", ["2025-03-03", "2025-04-01"], ["2025-03-04"]),
        ('{ type = ["number", "null"] }', "< 25", [1], [None]),
        ('{ type = ["number", "null"] }', "null, > 5", [None, 6], [5]),
    ],
)
def test_cell_matches_expected_values(schema, cell, matching, failing):
    rules = load_table([["value", "out"], [cell, "yes"]], keys="default = false", value=schema)
    results = [decide_table(rules, value=value).values["result"] for value in [*matching, *failing]]
    assert results == [True] * len(matching) + [False] * len(failing)


@pytest.mark.parametrize(
    ("schema", "cell", "message"),
    [
        (NUMBER, "under 25", "is not a number"),
        (NUMBER, "1,5", "is ambiguous"),
        (NUMBER, "100,200", "may be a number or a list"),
        (NUMBER, "< 1.250 €", "may be 1.25 or 1250"),
        (NUMBER, "[9..1]", "from a lower to a higher value"),
        (NUMBER, "[1..9", "is not a number"),
        (NUMBER, "25-", "is not a number"),
        (NUMBER, "< $5, > £9", "is in £"),
        (NUMBER, "!= 1, 2", "negation inside a list"),
        (TEXT, "< 25", "only numbers and dates have an order"),
        (TEXT, '"gold', "put it in quotes"),
        (BOOLEAN, "maybe", "is not true, false, yes, no, Y or N"),
        (NUMBER, ">=10, <20", "matches every value"),
        (NUMBER, "not(>=10, <20)", "matches no value"),
        (INTEGER, "<= 9, >= 10", "matches every value"),
        (DATE, ">= 2025-01-01, < 2025-02-01", "matches every value"),
        (NUMBER, "> 20 and < 10", "is not a range"),
        (NUMBER, "> 1 and > 2", "is not a range"),
        (TEXT, "any", "Write - to match every value"),
        (TEXT, "Otherwise", "Write - to match every value"),
        (TEXT, "not DE", "Write not(a, b)"),
        (TEXT, "DE or FR", "Write a, b"),
        (TEXT, "DE; FR", "Write a, b"),
        (TIER, "gold, silvre", 'is never "silvre". Did you mean "silver"?'),
        ("{ enum = [1, 2] }", "3", 'is never "3"'),
        (INSTANT, "<= 2026-03-25", "is not a time with a UTC offset"),
        (INSTANT, "<= 2026-03-25 13:00", "is not a time with a UTC offset"),
        (DATE, "< 03/04/2025", "may be 2025-03-04 or 2025-04-03"),
        (DATE, "2025-02-30", "is not a date"),
    ],
)
def test_invalid_cell_is_named(schema, cell, message):
    with pytest.raises(UsageError, match=f"cell A3 of table.csv: .*{re.escape(message)}"):
        load_table([["value", "out"], ["-", "a"], [cell, "b"]], value=schema)


def test_semicolon_file_has_decimal_commas():
    rules = load_table([["kg", "fee"], ["< 2,5", "1.250 €"], [">= 2,5", "9,90 €"]], delimiter=";", kg=NUMBER)
    assert [decide_table(rules, kg=kg).values["result"] for kg in (2.4, 2.5)] == [1250, 9.9]


def test_ignored_columns_are_not_outputs():
    rows = [["#", "age", "fee", "Notes"], [1, "< 5", 2, "< 5"], [2, "-", 3, ""]]
    rules = load_table(rows, "sum", keys='ignore_columns = ["#", "notes"]', age=AGE)
    assert decide_table(rules, age=1).values == {"result": 5}


def test_output_of_y_and_n_is_boolean():
    rules = load_table([["age", "is_minor"], ["< 18", "Y"], [">= 18", "N"]], age=AGE)
    assert decide_table(rules, age=18).values["result"] is False


def test_header_similar_to_a_used_fact_is_judged_by_its_cells():
    def load_with_cell(cell):
        rows = [["age", "Tier Label", "fee"], ["-", cell, 1]]
        return load_table(rows, header='decides = ["result", "tier"]', age=AGE, tier=TIER)

    for cell, evidence in (("Gold", "options"), ("-", "tests")):
        with pytest.raises(UsageError, match=f'"Tier Label" .* its cells are {evidence}'):
            load_with_cell(cell)
    assert decide_table(load_with_cell("A"), age=1, tier="gold").values["result"]["Tier Label"] == "A"


@pytest.mark.parametrize(
    ("definition", "cell"),
    [("date(sent)", "<= 2026-03-25"), ("add_hours(sent, 1)", "<= 2026-03-25T13:00:00Z")],
)
def test_definition_has_the_date_kind_of_its_value(definition, cell):
    header = f'define = {{ due = "{definition}" }}'
    rules = load_table([["due", "out"], [cell, "yes"]], keys="default = false", header=header, sent=INSTANT)
    instants = ("2026-03-25T15:00:00+03:00", "2026-03-26T00:00:00Z")
    assert [decide_table(rules, sent=sent).values["result"] for sent in instants] == [True, False]


def test_columns_name_fields_and_definitions_and_outputs_form_an_object():
    rules = load_table(
        [["Policy.Tier", "Is Adult", "rate", "note"], ["gold", "yes", "2.5%", ""], ["-", "-", "10%", "a, b"]],
        "first",
        header='decides = ["result", "rate"]\ndefine = { is_adult = "age >= 18", rate = "result.rate" }',
        age=AGE,
        policy=f"{{ tier = {TIER} }}",
    )
    assert decide_table(rules, age=30, policy={"tier": "gold"}).values["result"] == {
        "rate": 0.025,
        "note": None,
    }
    assert decide_table(rules, age=3).values == {"result": {"rate": 0.1, "note": "a, b"}, "rate": 0.1}


@pytest.mark.parametrize(
    ("rows", "hit_policy", "keys", "message"),
    [
        ([["agee", "tier", "fee"], ["< 25", "-", "1"]], "first", "", 'A2 .* is a test.*Did you mean "age"'),
        ([["age", "Customer Tier", "fee"], ["1", "x", "1"]], "first", "", 'nothing reads "tier"'),
        ([["age", "Teir", "fee"], ["1", "gold", "1"]], "first", "", '"Teir" .* name it "tier"'),
        ([["age", "Teir"], ["1", "gold"]], "count", "", '"Teir" .* name it "tier"'),
        ([["#", "age", "fee", "Notes"], [1, 1, 5, "a"]], "sum", "", r'ignore_columns = \["#", "Notes"\]'),
        ([["age", "fee"], ["1", "5"]], "sum", 'ignore_columns = ["Notes"]', "is not a column"),
        ([["size", "fee"], ["a", "1"]], "first", "", "has no input"),
        ([["age", "tier"], ["1", "gold"]], "first", "", "has no output"),
        ([["age", "fee"]], "first", "", "has no rows"),
        ([["age", "Age", "fee"], ["1", "2", "3"]], "first", "", "cell B1 .* name of its own"),
        ([["age", "fee"], ["1", "5"], ["2", ""]], "first", "", "cell B3 .* is empty"),
        ([["age", "fee"], ["1", "5"], ["2", "n/a"]], "first", "", "cell B3 .* is not a number"),
        ([["age", "fee"], ["1", "high"]], "sum", "", "cell B2 .* is not a number"),
        ([["age", "fee"], ["1", "5"]], "frist", "", 'Did you mean "first"'),
        ([["age", "fee"], ["1", "5"]], "first", "defualt = 1", 'Did you mean "default"'),
        ([["age", "fee"], ["1", "5"]], "first", "default = { a = 1 }", "one value for each output"),
        ([["age", "fee"], ["1", "5"]], "priority", "priorities = [4]", "does not list the value 5"),
    ],
)
def test_invalid_table_is_rejected(rows, hit_policy, keys, message):
    with pytest.raises(UsageError, match=message):
        load_table(rows, hit_policy, keys=keys, age=AGE, tier=TIER)
