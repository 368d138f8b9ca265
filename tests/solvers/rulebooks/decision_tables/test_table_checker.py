"""Tests the findings about decision tables, and compares them and the decisions with brute force."""

import itertools
import random
import re

import pytest

from solvers.rulebooks import table_checker, table_encoder
from solvers.rulebooks.checker import check_rulebook
from solvers.rulebooks.evaluation import RulebookEvaluation
from solvers.rulebooks.loader import load_rules
from tests.support.decision_tables import AGE, TIER, load_table
from tests.support.dmn_models import build_input, build_model, build_table
from tests.support.rulebooks import DATE, NUMBER, build_rulebook

TIERS = ["gold", "silver", "basic"]
SCHEMAS = {
    "age": '{ type = "integer", minimum = 0, maximum = 6 }',
    "kg": '{ type = ["number", "null"] }',
    "tier": TIER,
    "is_new": '"boolean"',
}
# The bounds in the cells are integers from 0 to 6, so these values represent every case.
VALUES = {
    "age": range(7),
    "kg": [None, *(n / 2 for n in range(-1, 14))],
    "tier": TIERS,
    "is_new": [True, False],
}


def get_findings(rules):
    return [(finding.code, finding.example) for finding in check_rulebook(rules)]


def test_gap_and_overlap_have_example_and_address():
    gap, overlap = check_rulebook(
        load_table([["age", "fee"], ["< 24", 1], ["[25..65]", 2], [">= 65", 3]], age=AGE)
    )
    assert (gap.code, gap.example) == ("table_gap", {"age": 24})
    assert (overlap.code, overlap.example) == ("table_overlap", {"age": 65})
    assert "cell A2 of table.csv" in gap.message
    assert re.search("rows 3 and 4 .* A3 .* A4", overlap.message)


@pytest.mark.parametrize(
    ("cells", "schema", "has_gap"),
    [
        (["<= 5", ">= 6"], AGE, False),
        (["<= 5", ">= 6"], NUMBER, True),
        (["<= 2025-01-31", ">= 2025-02-01"], DATE, False),
        (["<= 2025-01-31", "> 2025-02-01"], DATE, True),
        (["a", "b"], '"string"', True),
        (["a", "not(a)"], '"string"', False),
    ],
)
def test_gap_depends_on_type(cells, schema, has_gap):
    rules = load_table([["value", "fee"], *([cell, 1] for cell in cells)], value=schema)
    assert [code for code, _ in get_findings(rules)] == ["table_gap"] * has_gap


def test_requirements_and_definitions_exclude_gaps_and_rows():
    rows = [["age", "is_adult", "fee"], ["< 18", "no", 1], ["[18..99]", "yes", 2], ["< 10", "yes", 3]]
    rules = load_table(rows, header='require = "age < 100"\ndefine.is_adult = "age >= 18"', age=AGE)
    [finding] = check_rulebook(rules)
    assert finding.code == "table_unreachable_row"
    assert finding.message.startswith("row 4 of table.csv never matches")


def test_row_that_earlier_rows_cover_is_reported():
    [finding] = check_rulebook(
        load_table([["age", "fee"], ["< 9", 1], [">= 9", 2], ["7", 3]], "first", age=AGE)
    )
    assert (finding.code, finding.example) == ("table_unreachable_row", {"age": 7})
    assert "that is row 2. See cell A4" in finding.message


def test_misspelt_option_is_named():
    rows = [["level", "fee"], ["gold, silvre", 1], ["-", 2]]
    rules = load_table(rows, "first", header='define = { level = "tier" }', tier=TIER)
    [finding] = check_rulebook(rules)
    assert finding.message == 'cell A2 of table.csv: "level" is never "silvre". Did you mean "silver"?'


@pytest.mark.parametrize(("operator", "expected_codes"), [("<=", []), ("<", ["table_gap"])])
def test_instants_are_checked_across_offsets(operator, expected_codes):
    rows = [["sent", "fee"], [f"{operator} 2026-03-25T13:00:00Z", 1], ["> 2026-03-25T16:00:00+03:00", 2]]
    rules = load_table(rows, sent='{ type = "string", format = "date-time" }')
    assert [finding.code for finding in check_rulebook(rules)] == expected_codes


def test_exhaustive_list_in_dmn_is_a_warning():
    model = build_model(build_input("age"), build_table("fee", ["age"], [">= 10, < 20 | 1"]))
    [finding] = check_rulebook(load_rules("fee.dmn", lambda _: model))
    assert (finding.code, finding.severity) == ("table_exhaustive_list", "warning")


@pytest.mark.parametrize(("cell", "expected_codes"), [("silvre", ["unknown_option"]), ("platinum", [])])
@pytest.mark.parametrize("rule", ["len([row for row in rows if row.tier == tier])", "tier in fees"])
def test_misspelt_cell_of_lookup_table_is_reported(write_rulebook, rule, cell, expected_codes):
    tables = '[tables]\nrows = { file = "fees.csv", rows = true }\nfees = "fees.csv"'
    path = write_rulebook(
        build_rulebook(rule, extra_toml=tables, tier=TIER), fees_csv=f"tier,fee\ngold,1\n{cell},2"
    )
    assert [code for code, _ in get_findings(load_rules(path))] == expected_codes


def generate_cell(generator, name):
    """Return the text of a random cell for the fact `name`, and the set of values that it matches."""
    values = set(VALUES[name])
    low, high = sorted(generator.choices(range(7), k=2))
    numbers = values - {None} if name in ("age", "kg") else set()
    options = generator.sample(TIERS, generator.randint(1, 2))
    text, matches = generator.choice(
        {"tier": [(", ".join(options), set(options))], "is_new": [("yes", {True}), ("no", {False})]}.get(name)
        or [
            (f"< {high}", {n for n in numbers if n < high}),
            (f">= {low}", {n for n in numbers if n >= low}),
            (f"[{low}..{high}]", {n for n in numbers if low <= n <= high}),
            (f"({low}..{high})", {n for n in numbers if low < n < high}),
            (f"{low}, > {high}", {n for n in numbers if n == low or n > high}),
        ]
    )
    return generator.choice([(text, matches)] * 3 + [(f"not({text})", values - matches), ("-", values)])


@pytest.mark.parametrize("seed", range(60))
def test_findings_and_values_equal_brute_force(seed, monkeypatch):
    generator = random.Random(seed)
    if seed % 2:  # Take the code path of large tables.
        monkeypatch.setattr(table_checker, "MAX_EXACT_ROWS", 0)
        monkeypatch.setattr(table_encoder, "MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(table_checker, "MAX_FINDINGS_PER_CODE", 100)
    policy = generator.choice(["unique", "any", "first", "first", "max", "collect"])
    names = generator.sample(sorted(SCHEMAS), generator.randint(1, 3))
    row_count = generator.choice([2, 3, 5, 20])
    cells = [[generate_cell(generator, name) for name in names] for _ in range(row_count)]
    fees = generator.choices([1, 2], k=row_count)
    rows = [[*(text for text, _ in row), fee] for row, fee in zip(cells, fees, strict=True)]
    rules = load_table([[*names, "fee"], *rows], policy, **{name: SCHEMAS[name] for name in names})

    def find_matches(facts):
        return [
            index
            for index, row in enumerate(cells)
            if all(facts[name] in matches for name, (_, matches) in zip(names, row, strict=True))
        ]

    def classify_matches(matches):
        if not matches and policy != "collect":
            return "table_gap"
        distinct = {"unique": matches, "any": {fees[index] for index in matches}}.get(policy, ())
        return "table_overlap" if len(distinct) > 1 else None

    expected_codes, reachable_indexes = set(), set()
    for values in itertools.product(*(VALUES[name] for name in names)):
        matches = find_matches(facts := dict(zip(names, values, strict=True)))
        reachable_indexes.update(matches[:1] if policy == "first" else matches)
        expected_codes.add(code := classify_matches(matches))
        results = [fees[index] for index in matches]
        expected = (
            None
            if code
            else results
            if policy == "collect"
            else max(results)
            if policy == "max"
            else results[0]
        )
        assert RulebookEvaluation(rules, facts).get("result") == expected
    findings = check_rulebook(rules)
    errors = [finding for finding in findings if finding.code != "table_unreachable_row"]
    assert {finding.code for finding in errors} == expected_codes - {None}
    for finding in errors:
        # Round a number to the representative of its case.
        kg = finding.example.get("kg")
        example = {**finding.example, "kg": kg and max(-0.5, min(6.5, kg // 1 + 0.5 * bool(kg % 1)))}
        assert classify_matches(find_matches(example)) == finding.code
    reported_indexes = {int(finding.message.split()[1]) - 2 for finding in findings if finding not in errors}
    assert reported_indexes == set(range(row_count)) - reachable_indexes
