"""Tests decisions, explanations and claims that depend on a decision table, and on large tables."""

import pytest
from openpyxl import Workbook

from solvers.rulebooks.checker import check_rulebook
from solvers.rulebooks.rules import RulebookError
from synapse_workers.testing import TestClient
from tests.support.decision_tables import AGE, TIER, decide_table, load_table
from tests.support.rulebooks import build_rulebook

OVERLAPPING_ROWS = [["age", "tier", "fee"], ["< 25", "-", 20], ["-", "gold", 5], ["< 18", "-", 40]]


@pytest.mark.parametrize(
    ("hit_policy", "keys", "expected_value", "expected_rows"),
    [
        ("first", "", 20, "row 2"),
        ("priority", "", 20, "row 2"),
        ("priority", "priorities = [5, 40, 20]", 5, "row 3"),
        ("min", "", 5, "row 3"),
        ("max", "", 40, "row 4"),
        ("sum", "", 65, "rows 2, 3 and 4"),
        ("count", "", 3, "rows 2, 3 and 4"),
        ("collect", "", [20, 5, 40], "rows 2, 3 and 4"),
        ("collect", "priorities = [40, 20, 5]", [40, 20, 5], "rows 2, 3 and 4"),
    ],
)
def test_hit_policy_gives_value_and_names_rows(hit_policy, keys, expected_value, expected_rows):
    rules = load_table(OVERLAPPING_ROWS, hit_policy, keys=keys, age=AGE, tier=TIER)
    decision = decide_table(rules, age=10, tier="gold")
    assert decision.values == {"result": expected_value}
    assert decision.because[0].says.endswith(f"by {expected_rows} of table.csv")


@pytest.mark.parametrize(
    ("hit_policy", "age", "message"),
    [
        ("unique", 20, 'rows 2 and 3 of table.csv match age = 20, tier = "gold"'),
        ("any", 20, 'the hit policy "any" forbids'),
    ],
)
def test_overlap_fails_decision(hit_policy, age, message):
    with pytest.raises(RulebookError, match=message):
        decide_table(load_table(OVERLAPPING_ROWS, hit_policy, age=AGE, tier=TIER), age=age, tier="gold")


def test_gap_fails_unless_table_has_default_or_aggregates():
    def decide_gap(hit_policy, keys=""):
        return decide_table(
            load_table(OVERLAPPING_ROWS, hit_policy, keys=keys, age=AGE, tier=TIER), age=30, tier="basic"
        )

    with pytest.raises(RulebookError, match=r'no row of table\.csv matches age = 30, tier = "basic"'):
        decide_gap("first")
    assert decide_gap("first", "default = 7").because[0].says.startswith("result is 7, by default")
    assert [decide_gap(policy).values["result"] for policy in ("collect", "sum", "count")] == [[], 0, 0]


def test_only_facts_that_can_change_result_are_requested():
    rules = load_table(OVERLAPPING_ROWS, "first", keys="default = 0", age=AGE, tier=TIER)
    assert decide_table(rules, age=20).because[0].says == "result is 20, by row 2 of table.csv"
    assert decide_table(rules, age=30).missing == ["tier"]
    assert decide_table(rules).missing == ["age", "tier"]


@pytest.mark.parametrize(
    ("claim", "verdict"),
    [
        ("5 in result", "valid"),
        ("len(result) == 2", "depends"),
        ("result[0] == 40", "invalid"),
        ("result == [20, 5]", "depends"),
        ("sum(fee for fee in result) <= 65", "valid"),
    ],
)
def test_claim_on_collected_list(claim, verdict):
    rules = load_table(OVERLAPPING_ROWS, "collect", age=AGE, tier=TIER)
    assert decide_table(rules, claim, tier="gold").claim == verdict


def test_large_decision_table_decides_asks_and_is_proved():
    rows = [[age, tier, age + fee] for age in range(200) for tier, fee in (("gold", 0), ("not(gold)", 100))]
    rules = load_table(
        [["age", "tier", "fee"], *rows, [">= 200", "-", 0]],
        header='decides = ["total"]\ndefine.total = "100 / (result + 1) if is_due else 0"',
        age=AGE,
        tier=TIER,
        is_due='"boolean"',
    )
    assert decide_table(rules, age=99, tier="basic", is_due=True).values == {"total": 0.5}
    assert decide_table(rules, is_due=True).missing == ["age", "tier"]
    assert decide_table(rules, is_due=False).values == {"total": 0}
    assert decide_table(rules, age=500, is_due=True).values == {"total": 100}
    assert decide_table(rules, "result <= 299").claim == "valid"
    assert decide_table(rules, "result <= 298").claim == "depends"
    assert check_rulebook(rules) == []


def test_large_lookup_table_asks_only_for_relevant_key(decide):
    toml = build_rulebook(
        "fees[code] + 0 * count",
        extra_toml='[tables]\nfees = "fees.csv"',
        code='{ from_table = "fees" }',
        count=AGE,
    )
    text = "code,fee\n" + "".join(f"P{index},{index}\n" for index in range(250))
    assert decide(toml, sibling_files={"fees_csv": text}).missing == ["code"]


def test_run_keeps_workbook_that_it_started_with(tmp_path):
    def save_workbook(fee):
        workbook = Workbook()
        for row in (["Fees"], [], ["Age", "Fee"], ["< 25", fee], [25, 2], ["> 25", 3]):
            workbook.active.append(row)
        workbook.save(tmp_path / "fees.xlsx")

    save_workbook(1.5)
    (tmp_path / "rules.toml").write_text(
        f'decides = ["fee"]\nfacts.age = {AGE}\ndecision_tables.fee.file = "fees.xlsx"'
    )
    (workflow := tmp_path / "fees.toml").write_text("""
        input = { age = "integer" }
        routes = ["hold -> decide", "decide -> complete [when=*]"]
        roles.hold = { rules = [{ outcome = "done" }], approval = true, carry = true }
        roles.decide = { rulebook = "rules.toml" }
    """)
    with TestClient() as client:
        run_id = client.submit(workflow, {"age": 20})
        save_workbook(9)
        client.approve(run_id)
        assert client.get(run_id).output["because"][0]["says"] == "fee is 1.5, by row 4 of fees.xlsx"
