"""Tests of proofs through the rules of a rulebook role."""

import json

import pytest

from synapse_workers.check import check_workflow, compare_workflows
from synapse_workers.testing import TestClient
from synapse_workers.workflow.loader import read_workflow
from tests.support.checked_workflows import invoke_on_workflow, list_findings
from tests.support.rulebooks import BOOLEAN, DATE, build_rulebook

AMOUNT = '{ type = "number", minimum = 0 }'
AMOUNTS_INPUT = f"{{ loss = {AMOUNT}, limit = {AMOUNT} }}"
OPTIONAL_LOSS_INPUT = f'{{ loss = {{ type = ["number", "null"] }}, limit = {AMOUNT} }}'
TEXT_INPUT = f'{{ message = "string", policy = {{ limit = {AMOUNT} }} }}'
TEXT_CONFIG = '{ file = "cover.toml", text = "message", facts = "policy" }'
DECIDED_ROUTES = (
    "decide -> pay [when=decided]",
    "decide -> complete [when=needs_facts]",
    "decide -> complete [when=conflict]",
    "pay -> complete",
)


def build_cover(rule="min(loss, limit)", require=(), **facts):
    return build_rulebook(rule, require, **facts or {"loss": AMOUNT, "limit": AMOUNT})


@pytest.fixture
def write_claims(tmp_path):
    """Return a function that writes a workflow around a rulebook, and returns the workflow's path."""

    def write_files(
        guarantee=None,
        rulebook=None,
        input=AMOUNTS_INPUT,
        config='"cover.toml"',
        routes=DECIDED_ROUTES,
        extra_toml="",
    ):
        (tmp_path / "cover.toml").write_text(rulebook or build_cover())
        guarantee_toml = f'[[guarantees]]\nat = "pay"\nrequire = "{guarantee}"' if guarantee else ""
        (path := tmp_path / "claims.toml").write_text(
            f"input = {input}\nroutes = {json.dumps(routes)}\n[roles.pay]\nrules = [{{}}]\n"
            f"[roles.decide]\nrulebook = {config}\ncarry = true\n{extra_toml}\n{guarantee_toml}"
        )
        return path

    return write_files


def check_file(path):
    return check_workflow(read_workflow(path))


def assert_verdict(path, expected_status):
    """Assert the guarantee's status, and that a real run of a counterexample's input violates it."""
    [verdict] = check_file(path).guarantees
    assert verdict.status == expected_status, verdict.reason
    if expected_status == "broken":
        with TestClient() as client:
            assert "would be broken" in client.get(client.submit(path, verdict.input)).error


@pytest.mark.parametrize("input", [AMOUNTS_INPUT, OPTIONAL_LOSS_INPUT])
@pytest.mark.parametrize(
    ("rule", "require", "guarantee", "expected_status"),
    [
        ("min(loss, limit)", (), "values.result <= limit", "proved"),
        ("min(loss, limit)", (), "values.result < limit", "broken"),
        ("max(loss, limit)", (), "values.result <= limit", "broken"),
        ("loss", ["loss <= limit"], "values.result <= limit", "proved"),
        ("loss", (), "facts.limit.value == limit and facts.limit.source == 'given'", "proved"),
        ("loss + limit", (), "has(facts.loss)", "proved"),
        ("min(loss / 3, limit)", (), "0 <= values.result <= limit", "proved"),
        ("round(limit / 3, 2)", (), "values.result <= limit / 3 + 0.005", "proved"),
    ],
)
def test_guarantee_is_checked_through_definitions(
    write_claims, input, rule, require, guarantee, expected_status
):
    assert_verdict(write_claims(guarantee, build_cover(rule, require), input), expected_status)


def test_rounded_quotient_is_not_proved_exact(write_claims):
    [verdict] = check_file(write_claims("values.result * 3 == loss", build_cover("loss / 3"))).guarantees
    assert verdict.status != "proved"


def test_decision_with_unknown_fact_is_a_counterexample(write_claims):
    rulebook = build_cover("limit > 10 and insured", limit=AMOUNT, insured=BOOLEAN)
    assert_verdict(write_claims("has(facts.insured)", rulebook), "broken")
    assert_verdict(write_claims("has(facts.insured) or not values.result", rulebook), "proved")


@pytest.mark.parametrize(
    ("input", "expected_status"), [(AMOUNTS_INPUT, "proved"), (OPTIONAL_LOSS_INPUT, "broken")]
)
def test_complete_valid_facts_are_always_decided(write_claims, input, expected_status):
    path = write_claims("status == 'decided'", input=input, routes=["decide -> pay", "pay -> complete"])
    assert_verdict(path, expected_status)


def test_role_for_an_impossible_status_is_not_reported(write_claims):
    routes = [*DECIDED_ROUTES[::2], "decide -> ask [when=needs_facts]", "ask -> complete", "pay -> complete"]
    assert (
        list_findings(check_file(write_claims(routes=routes, extra_toml="[roles.ask]\nrules = [{}]"))) == []
    )


def test_fact_that_a_model_reads_is_any_valid_value(write_claims):
    assert_verdict(write_claims("values.result <= policy.limit", None, TEXT_INPUT, TEXT_CONFIG), "proved")
    [verdict] = check_file(write_claims("values.result <= 50", None, TEXT_INPUT, TEXT_CONFIG)).guarantees
    assert verdict.status == "broken"
    assert "the model reads" in verdict.path[0].note
    assert verdict.path[1].payload["values"]["result"] > 50


@pytest.mark.parametrize(("days", "expected_status"), [(30, "proved"), (29, "broken")])
def test_date_facts_keep_their_days(write_claims, days, expected_status):
    rulebook = build_cover("days_between(bought, returned) <= 30", bought=DATE, returned=DATE)
    guarantee = f"not values.result or days_between(bought, returned) <= {days}"
    assert_verdict(
        write_claims(guarantee, rulebook, '{ bought = "string", returned = "string" }'), expected_status
    )


@pytest.mark.parametrize(
    ("guarantee", "expected_status"),
    [
        ("values.result <= 299", "proved"),
        ("plan != 'p7' or values.result <= 7", "proved"),
        ("values.result < 299", "broken"),
    ],
)
def test_guarantee_is_checked_through_a_table(write_claims, tmp_path, guarantee, expected_status):
    (tmp_path / "caps.csv").write_text("plan,cap\n" + "".join(f"p{index},{index}\n" for index in range(300)))
    rulebook = build_rulebook(
        "min(loss, caps[plan])",
        extra_toml='[tables]\ncaps = "caps.csv"',
        loss=AMOUNT,
        plan='{ type = "string", from_table = "caps" }',
    )
    assert_verdict(
        write_claims(guarantee, rulebook, f'{{ loss = {AMOUNT}, plan = "string" }}'), expected_status
    )


@pytest.mark.parametrize(
    ("guarantee", "expected_status"),
    [("limit >= 0", "proved"), ("values.result == limit", "not_proved"), ("limit < 5", "broken")],
)
def test_program_leaves_only_its_values_unproved(write_claims, tmp_path, guarantee, expected_status):
    (tmp_path / "cover.smt2").write_text(
        "(declare-const limit Real) (declare-const result Real) (assert (= result limit))"
    )
    rulebook = f'decides = ["result"]\nprogram = "cover.smt2"\nfacts = {{ limit = {AMOUNT} }}'
    assert_verdict(write_claims(guarantee, rulebook), expected_status)


@pytest.mark.parametrize(("bound", "expected_status"), [("500", "proved"), ("499", "broken")])
def test_cycle_decides_again_on_new_facts(write_claims, bound, expected_status):
    routes = [
        "start -> decide",
        *DECIDED_ROUTES[::2],
        "decide -> ask [when=needs_facts]",
        "ask -> decide",
        "ask -> complete [when=exhausted]",
        "pay -> complete",
    ]
    path = write_claims(
        f"values.result <= {bound}",
        build_cover("min(loss, limit, 500)"),
        OPTIONAL_LOSS_INPUT,
        routes=routes,
        extra_toml=f'[roles.ask]\ncall = "m:ask"\noutput = {{ loss = {AMOUNT} }}\n'
        "carry = true\nmax_visits = 20",
    )
    assert check_file(path).guarantees[0].status == expected_status


def test_comparison_shares_the_readings_of_an_unchanged_rulebook(write_claims):
    old = read_workflow(write_claims(None, None, TEXT_INPUT, TEXT_CONFIG))
    new = read_workflow(
        write_claims(None, None, TEXT_INPUT, TEXT_CONFIG, extra_toml='description = "Decides."')
    )
    assert compare_workflows(new, old).same
    new = read_workflow(write_claims(None, build_cover("max(loss, limit)"), TEXT_INPUT, TEXT_CONFIG))
    assert any(change.rulebook_role == "decide" for change in compare_workflows(new, old).changes)


@pytest.mark.parametrize(("bound", "expected_status"), [(99, "proved"), (50, "broken")])
def test_large_table_is_combined_with_dates(write_claims, tmp_path, bound, expected_status):
    (tmp_path / "caps.csv").write_text("plan,cap\n" + "".join(f"p{index},{index}\n" for index in range(100)))
    rulebook = build_rulebook(
        "caps[plan] if bought >= '2025-01-01' else 0",
        extra_toml='[tables]\ncaps = "caps.csv"',
        bought=DATE,
        plan='{ type = "string", from_table = "caps" }',
    )
    path = write_claims(f"values.result <= {bound}", rulebook, '{ bought = "string", plan = "string" }')
    assert_verdict(path, expected_status)


def test_decision_table_is_proved_and_compared(write_claims, tmp_path):
    rulebook = build_rulebook(
        "min(cap, limit)", extra_toml='[decision_tables.cap]\nfile = "caps.csv"', loss=AMOUNT, limit=AMOUNT
    )
    (tmp_path / "caps.csv").write_text("loss,cap\n< 100,0\n>= 100,80\n")
    assert_verdict(path := write_claims("values.result <= loss", rulebook), "proved")
    old = read_workflow(path)
    (tmp_path / "caps.csv").write_text("loss,cap\n< 100,0\n>= 100,120\n")
    assert_verdict(path, "broken")
    assert [change.rulebook_role for change in compare_workflows(read_workflow(path), old).changes] == [
        "decide"
    ]


def test_fan_out_is_not_broken_by_an_impossible_decision(write_claims):
    guarantee = "all(r.status != 'decided' or r.values.result <= r.facts.limit.value for r in results)"
    path = write_claims(
        guarantee,
        input=f'{{ claims = {{ type = "array", items = {AMOUNTS_INPUT} }} }}',
        config='{ file = "cover.toml", facts = "item" }',
        routes=["decide -> pay", "pay -> complete"],
        extra_toml='for_each = "claims"',
    )
    assert check_file(path).guarantees[0].status != "broken"


@pytest.mark.parametrize("input", [AMOUNTS_INPUT, OPTIONAL_LOSS_INPUT])
def test_comparison_finds_a_changed_decision(write_claims, input):
    old = read_workflow(write_claims(input=input))
    commented = read_workflow(write_claims(rulebook="# A comment.\n" + build_cover(), input=input))
    assert compare_workflows(commented, old).same
    new = read_workflow(write_claims(rulebook=build_cover("min(loss, limit, 500)"), input=input))
    [change] = (change for change in compare_workflows(new, old).changes if change.rulebook_role)
    assert min(change.input["loss"], change.input["limit"]) > 500
    assert change.new_path[0].note == 'it decides {"result":500}'


def test_comparison_proves_a_rewritten_rulebook_equivalent(write_claims):
    old = read_workflow(write_claims())
    new = read_workflow(write_claims(rulebook=build_cover("loss if loss < limit else limit")))
    assert compare_workflows(new, old).same


def test_against_prints_a_changed_decision(write_claims, tmp_path):
    old_path = write_claims()
    (tmp_path / "capped.toml").write_text(build_cover("min(loss, limit, 500)"))
    new_text = old_path.read_text().replace("cover.toml", "capped.toml")
    result = invoke_on_workflow(tmp_path, new_text, "check", "--against", str(old_path))
    assert "changed: decide decides differently" in result.output
