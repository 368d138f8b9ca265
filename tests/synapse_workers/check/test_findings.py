"""The checker's findings: each defect is found with a counterexample, and correct workflows are proved."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.check import SCORING_ROLE, build_diamonds
from solvers.smt import prover
from synapse_workers.check import check_workflow
from synapse_workers.check.encoding.workflow_encoder import WorkflowEncoder
from synapse_workers.loading import load_workflow
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.loader import read_workflow
from tests.support.checked_workflows import (
    PASS_THROUGH_ROLE,
    WINDOW_ROLE,
    X_INPUT,
    list_findings,
    make_function_role,
    make_rules_role,
)

CASES_DIRECTORY = Path(__file__).parents[1] / "cases" / "workflows"


def check_roles(routes, input=None, **roles):
    routes = routes.replace(";", "\n")
    return check_workflow(Workflow(name="w", input=input, routes=routes, roles=roles))


def get_only_finding(report, code):
    assert [finding.code for finding in report.findings] == [code]
    return report.findings[0]


@pytest.mark.parametrize("path", sorted(CASES_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_case_file_gets_only_its_expected_finding(path):
    expected = path.read_text().splitlines()[0].split()[-1]
    report = check_workflow(read_workflow(path))
    assert [finding.code for finding in report.findings] == ([] if expected == "ok" else [expected])
    assert report.ok == report.proved == (expected == "ok")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("misspelt_role", "reveiwer"),
        ("misspelt_field", "amuont"),
        ("shadowed", ">= 1000"),
        ("cycle", "redo -> gate"),
    ],
)
def test_finding_has_line_number(name, text):
    [finding] = check_workflow(read_workflow(CASES_DIRECTORY / f"{name}.toml")).findings
    assert text in Path(finding.file).read_text().splitlines()[finding.line - 1]


@pytest.mark.parametrize(
    ("field", "conditions"),
    [
        ("integer", ["x <= 3", "x >= 4"]),
        ("integer", ["x % 2 == 0", "x % 2 == 1"]),
        ({"type": "integer", "multipleOf": 6}, ["(x + 3) % 3 == 0 and x // 2 * 2 == x"]),
        ("boolean", ["x", "x == false"]),
        ("number", ["x * x >= 0"]),
        ({"enum": ["a", "b"]}, ["x == 'a'", "x in ['b', 'c']"]),
        ({"type": "number", "minimum": 0, "exclusiveMaximum": 5}, ["0 <= x < 5"]),
        ({"type": ["number", "null"]}, ["x == null", "x > 0", "x <= 0"]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, ["x == null", "x > 0", "x < 1"]),
        (["string"], ["'vip' in x", "'vip' not in x"]),
        (["number"], ["len(x) == 0", "x[0] > 1", "x[-1] > 1 or x[0] <= 1"]),
        ("string", ["x.lower() == 'a'", "x.lower() != 'a'"]),
        ({"type": "object", "properties": {"y": "number"}}, ["has(x.y) and x.y > 1", None]),
    ],
)
def test_exhaustive_rules_are_proved(field, conditions):
    assert check_roles("g -> complete", {"x": field}, g=make_rules_role(*conditions)).proved


@pytest.mark.parametrize(
    ("field", "conditions", "is_in_gap"),
    [
        ("number", ["x <= 3", "x >= 4"], lambda x: 3 < x < 4),
        ("number", ["3 * x <= 1", "x >= 0.34"], lambda x: 1 / 3 < x < 0.34),
        ("number", ["1 / x > 0", None], lambda x: x == 0),
        ("number", ["x == 'high'", None], lambda x: not isinstance(x, str)),
        ({"enum": ["a", "Zoë"]}, ["x == 'a'"], lambda x: x == "Zoë"),
        ({"type": ["number", "null"]}, ["x > 0", None], lambda x: x is None),
        ({"type": "object", "properties": {"y": "number"}}, ["x.y > 1", None], lambda x: x == {}),
        (["number"], ["x[0] > 1", None], lambda x: x == []),
        (["string"], ["'a' not in x", "'b' not in x"], lambda x: {"a", "b"} <= set(x)),
        ("string", ["'a' not in x.lower()"], lambda x: "a" in x.lower()),
        (
            {"id": {"type": "string", "pattern": r"^[A-Z]{2}-\d+$"}, "n": "integer"},
            ["x.n != 4"],
            lambda x: x["n"] == 4,
        ),
    ],
)
def test_rule_gap_has_counterexample(field, conditions, is_in_gap):
    finding = get_only_finding(
        check_roles("g -> complete", {"x": field}, g=make_rules_role(*conditions)), "rule_gap"
    )
    assert is_in_gap(finding.example["x"])


def test_counterexample_prefers_printable_strings():
    input_schema = {"s": {"type": "string", "minLength": 2}, "t": {"type": "string", "minLength": 2}}
    example = get_only_finding(
        check_roles("g -> complete", input_schema, g=make_rules_role("s == t")), "rule_gap"
    ).example
    assert (example["s"] + example["t"]).isalnum()
    assert (
        get_only_finding(
            check_roles("g -> complete", input_schema, g=make_rules_role("s != 'a\\n'")), "rule_gap"
        ).example["s"]
        == "a\n"
    )


def test_schema_reference_is_resolved():
    schema = {
        "properties": {"x": {"$ref": "#/$defs/n"}},
        "required": ["x"],
        "$defs": {"n": {"type": "integer"}},
    }
    assert check_roles("g -> complete", schema, g=make_rules_role("x < 1", "x > 0")).proved


# For each path from the role "g" to the role "h": its routes, its roles, and the name of the field x at "h".
PATHS_BETWEEN_RULES = {
    "directly": ("g -> h [when=a]", {}, "x"),
    "a gate": ("g -> m [when=a]; m -> h", {"m": PASS_THROUGH_ROLE}, "x"),
    "carry": ("g -> m [when=a]; m -> h", {"m": make_function_role(output={"y": "number"}, carry=["x"])}, "x"),
    "a model": ("g -> m [when=a]; m -> h", {"m": {"prompt": "p", "carry": True}}, "x"),
    "a window": (
        "g -> m [when=a]; g -> n [when=a]; m -> w; n -> w; w -> h",
        {"m": PASS_THROUGH_ROLE, "n": make_function_role(), "w": WINDOW_ROLE},
        "m.x",
    ),
    "for_each": ("g -> m [when=a]; m -> h", {"m": make_function_role(for_each="[1, 2]")}, "x"),
    "a denial": (
        "g -> m [when=a]; m -> complete; m -> h [when=denied]",
        {"m": make_function_role(approval=True)},
        "x",
    ),
    "a failure": ("g -> m [when=a]; m -> complete; m -> h [when=failed]", {"m": make_function_role()}, "x"),
    "a cycle": (
        "g -> m [when=a]; m -> n; n -> m [when=a]; n -> complete [when=b]; m -> h [when=exhausted]",
        {
            "m": make_function_role(output={"y": "number"}, carry=True, max_visits=5),
            "n": make_rules_role("y > 0", None),
        },
        "x",
    ),
}


@pytest.mark.parametrize("path_name", PATHS_BETWEEN_RULES)
def test_path_condition_reaches_later_rules(path_name):
    routes, roles, field_name = PATHS_BETWEEN_RULES[path_name]
    routes += "; g -> complete [when=b]; h -> complete"
    assert (
        list_findings(
            check_roles(
                routes,
                X_INPUT,
                g=make_rules_role("x >= 100", None),
                h=make_rules_role(f"{field_name} >= 100"),
                **roles,
            )
        )
        == []
    )
    finding = get_only_finding(
        check_roles(
            routes,
            X_INPUT,
            g=make_rules_role("x >= 100", None),
            h=make_rules_role(f"{field_name} > 100"),
            **roles,
        ),
        "rule_gap",
    )
    assert (finding.role, finding.input) == ("h", {"x": 100})


def test_function_output_is_not_constrained_by_earlier_rules():
    routes = "g -> m [when=a]; g -> complete [when=b]; m -> h; h -> complete"
    finding = get_only_finding(
        check_roles(
            routes,
            X_INPUT,
            g=make_rules_role("x > 5", None),
            m=make_function_role(output=X_INPUT),
            h=make_rules_role("x != 1"),
        ),
        "rule_gap",
    )
    assert finding.example == {"x": 1}
    assert finding.input["x"] > 5


def test_field_missing_on_one_path_is_rule_gap():
    routes = "g -> m [when=a]; g -> h [when=b]; m -> h; h -> complete"
    report = check_roles(
        routes,
        X_INPUT,
        g=make_rules_role("x > 5", None),
        m=make_function_role(output={"y": "number"}),
        h=make_rules_role("y > 0", None),
    )
    assert get_only_finding(report, "rule_gap").example["x"] <= 5


def test_rules_cannot_read_carried_field():
    role = make_rules_role(
        "x > 0", None, **make_function_role(output={"x": "number", "y": "number"}, carry=["x"])
    )
    assert "x" not in get_only_finding(check_roles("g -> complete", X_INPUT, g=role), "rule_gap").example


def test_rule_gap_in_third_iteration_is_found():
    routes = "start -> g; g -> p [when=a]; g -> q [when=b]; g -> h [when=c]; p -> g; q -> g; h -> complete"
    routes += "; g -> complete [when=exhausted]"
    p_role, q_role = (
        make_function_role(output={"p": "integer"}, carry=True),
        make_function_role(output={"q": "integer"}, carry=True),
    )
    input_schema = {"p": {"const": 0}, "q": {"const": 0}}
    report = check_roles(
        routes,
        input_schema,
        g=make_rules_role("p == 0", "q == 0", None, max_visits=9),
        p=p_role,
        q=q_role,
        h=make_rules_role("p + q != 7"),
    )
    example = get_only_finding(report, "rule_gap").example
    assert example["p"] + example["q"] == 7


def test_fan_out_checks_items_and_empty_list():
    input_schema = {"xs": ["integer"]}
    assert (
        3
        in get_only_finding(
            check_roles("m -> complete", input_schema, m=make_rules_role("item != 3", for_each="xs")),
            "rule_gap",
        ).input["xs"]
    )
    fan_out_role = make_function_role(for_each="xs", output={"y": "number"})
    report = check_roles(
        "m -> h; h -> complete", input_schema, m=fan_out_role, h=make_rules_role("results[0].y > 0", None)
    )
    assert get_only_finding(report, "rule_gap").input == {"xs": []}
    assert check_roles(
        "m -> h; h -> complete", input_schema, m=fan_out_role, h=make_rules_role("len(results) == len(xs)")
    ).proved
    get_only_finding(
        check_roles("m -> complete", X_INPUT, m=make_function_role(for_each="x")), "failing_expression"
    )


def test_timed_out_window_may_lack_field():
    routes = "m -> w; n -> w; w -> complete; w -> h [when=timeout]; h -> complete"
    report = check_roles(
        routes,
        X_INPUT,
        m=PASS_THROUGH_ROLE,
        n=PASS_THROUGH_ROLE,
        w=WINDOW_ROLE,
        h=make_rules_role("m.x > 0", None),
    )
    assert get_only_finding(report, "rule_gap").example["missing"] == ["m"]


@pytest.mark.parametrize(
    ("input", "roles", "reason"),
    [
        (None, {"m": PASS_THROUGH_ROLE, "g": make_rules_role("x > 1", "x <= 1")}, 'no schema describes "x"'),
        (
            X_INPUT,
            {"m": make_function_role(), "g": make_rules_role("x > 1", "x < 1")},
            'no schema describes "x"',
        ),
        (
            X_INPUT,
            {"m": make_function_role(carry=True), "g": make_rules_role("x > 1", None)},
            'no schema describes "x"',
        ),
        (X_INPUT, {"m": PASS_THROUGH_ROLE, "g": make_rules_role("x * x != 2")}, "none of its examples"),
        (
            {"s": {"type": "string", "pattern": "^a"}},
            {"m": PASS_THROUGH_ROLE, "g": make_rules_role("s.startswith('a')")},
            "none of its",
        ),
        (
            None,
            {"m": PASS_THROUGH_ROLE, "g": make_rules_role("has(x) and x == '\U000e0001'", None)},
            "cannot represent",
        ),
    ],
)
def test_inconclusive_analysis_is_warning(input, roles, reason):
    report = check_roles("m -> g; g -> complete", input, **roles)
    assert (report.ok, report.proved) == (True, False)
    assert get_only_finding(report, "not_proved").message.startswith("not proved")
    assert reason in report.findings[0].message


def test_solver_timeout_is_not_proved(monkeypatch):
    monkeypatch.setattr(prover, "_QUERY_TIMEOUT_SECONDS", 0.2)
    positive_integer = {"type": "integer", "minimum": 1}
    report = check_roles(
        "g -> complete",
        {"x": positive_integer, "y": positive_integer, "z": positive_integer},
        g=make_rules_role("x*x*x + y*y*y != z*z*z"),
    )
    assert (report.ok, report.proved) == (True, False)
    assert "could not decide" in report.findings[0].message


def test_role_excluded_by_rules_is_unreachable():
    routes = "g -> h [when=a]; g -> complete [when=b]; h -> m [when=a]; h -> complete [when=b]; m -> complete"
    report = check_roles(
        routes,
        X_INPUT,
        g=make_rules_role("x > 100", None),
        h=make_rules_role("x < 50", None),
        m=PASS_THROUGH_ROLE,
    )
    assert list_findings(report) == [("unreachable_role", "m")]


def test_rule_is_shadowed_by_union_of_earlier_rules():
    finding = get_only_finding(
        check_roles("g -> complete", {"x": "integer"}, g=make_rules_role("x < 1", "x > 0", "x == 7")),
        "shadowed_rule",
    )
    assert (finding.example, finding.message[:6]) == ({"x": 7}, "rule 3")


def test_unrouted_outcome_does_not_hide_shadowed_rule():
    rules = make_rules_role("x > 3", "x > 9", None)
    report = check_roles("g -> h [when=a]; g -> h [when=b]; h -> complete", {"x": "number"}, g=rules, h=rules)
    assert {("unrouted_outcome", "g"), ("shadowed_rule", "g"), ("shadowed_rule", "h")} == set(
        list_findings(report)
    )


JOIN_ROUTES = "g -> m [when=a]; g -> complete [when=b]; h -> n [when=a]; h -> complete [when=b]"
JOIN_ROUTES += "; m -> w; n -> w; w -> e; e -> complete"


def test_window_starves_only_where_branch_conditions_differ():
    roles = {
        "g": make_rules_role("x > 9", None),
        "h": make_rules_role("x >= 10", None),
        "m": make_function_role(),
        "n": make_function_role(),
        "w": WINDOW_ROLE,
        "e": PASS_THROUGH_ROLE,
    }
    assert check_roles(JOIN_ROUTES, {"x": "integer"}, **roles).proved
    for routes in (JOIN_ROUTES, JOIN_ROUTES + "; w -> complete [when=timeout]"):
        findings = check_roles(routes, X_INPUT, **roles).findings
        assert [finding.code for finding in findings] == ["starved_join", "multiple_outputs"]
        assert 9 < findings[0].example["x"] < 10


def test_alternatives_may_merge_before_window():
    routes = "g -> m [when=a]; g -> n [when=b]; m -> j; n -> j; j -> w; o -> w; w -> complete"
    assert check_roles(
        routes,
        X_INPUT,
        g=make_rules_role("x > 1", None),
        m=make_function_role(),
        n=make_function_role(),
        j=PASS_THROUGH_ROLE,
        o=make_function_role(),
        w=WINDOW_ROLE,
    ).proved


@pytest.mark.parametrize(("outcome", "severity"), [("denied", "error"), ("failed", "warning")])
def test_exceptional_route_around_window_needs_timeout_route(outcome, severity):
    routes, roles = (
        f"m -> w; n -> w; w -> complete; m -> complete [when={outcome}]",
        {"m": make_function_role(approval=True), "n": make_function_role(), "w": WINDOW_ROLE},
    )
    assert get_only_finding(check_roles(routes, **roles), "starved_join").severity == severity
    assert check_roles(routes + "; w -> complete [when=timeout]", **roles).proved


REVIEW_ROLES = {
    "d": make_function_role(output=X_INPUT, max_visits=3),
    "r": make_rules_role("x > 0", None),
    "o": make_function_role(),
    "w": WINDOW_ROLE,
}


def test_window_waits_for_cycle_to_end():
    routes = "start -> d; d -> r; r -> d [when=a]; r -> w [when=b]; o -> w; w -> complete"
    assert check_roles(routes, **REVIEW_ROLES).proved
    assert (
        '"exhausted"'
        in get_only_finding(
            check_roles(routes + "; d -> complete [when=exhausted]", **REVIEW_ROLES), "starved_join"
        ).message
    )


def test_window_in_cycle_needs_every_source_in_each_iteration():
    routes = "start -> d; d -> w; o -> w; w -> r; r -> d [when=a]; r -> complete [when=b]"
    roles = {**REVIEW_ROLES, "r": make_rules_role("d.x > 0", None)}
    get_only_finding(check_roles(routes, **roles), "starved_join")
    assert check_roles(routes + "; d -> o", **roles).proved


def test_inner_cycle_does_not_starve_window():
    routes = "start -> f; f -> o; f -> d; d -> r; r -> d [when=a]; r -> w [when=b]; o -> w"
    routes += "; w -> e; e -> f [when=a]; e -> complete [when=b]"
    report = check_roles(
        routes, **REVIEW_ROLES, f=make_function_role(max_visits=2), e=make_rules_role("r.x < -5", None)
    )
    assert list_findings(report) == [("unrouted_outcome", "f"), ("unrouted_outcome", "d")]
    assert report.proved


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        ("start -> m; m -> n; n -> m; n -> complete; m -> complete [when=exhausted]", ["multiple_outputs"]),
        ("start -> m; m -> n; n -> m; n -> complete; m -> n [when=exhausted]", ["unbounded_cycle"]),
        ("start -> m; m -> n; n -> m; n -> n; n -> complete", ["unbounded_cycle"]),
        ("start -> m; m -> n; n -> m", ["dead_end"]),
        ("m -> n; n -> m; n -> complete", ["unreachable_role"] * 2),
    ],
)
def test_cycle_needs_entry_exit_and_visit_limit(routes, expected):
    assert [
        code
        for code, _ in list_findings(
            check_roles(routes, m=make_function_role(max_visits=2), n=make_function_role())
        )
    ] == expected


def test_model_outcomes_need_routes():
    role = {"prompt": "p", "output": {"v": {"enum": ["yes", "no"]}}, "outcome_field": "v"}
    assert (
        '"no"'
        in get_only_finding(check_roles("m -> complete [when=yes]", m=role), "unrouted_outcome").message
    )
    assert check_roles("m -> complete [when=yes]; m -> complete [when=no]", m=role).proved
    get_only_finding(
        check_roles("m -> complete [when=yes]", m={**role, "output": {"v": "string"}}), "not_proved"
    )


def test_misspelled_outcome_is_one_finding():
    report = check_roles(
        "g -> m [when=aproved]; m -> complete", g={"rules": [{"outcome": "approved"}]}, m=PASS_THROUGH_ROLE
    )
    assert "[when=aproved]" in get_only_finding(report, "unrouted_outcome").message
    assert (
        get_only_finding(
            check_roles("m -> complete; m -> complete [when=denied]", m=PASS_THROUGH_ROLE), "unknown_outcome"
        ).severity
        == "warning"
    )


@pytest.mark.parametrize(
    ("role", "suggestion"),
    [
        (make_rules_role("memroy.percent > 1", None), "memory"),
        (make_rules_role("memory.precent > 1", None), "percent"),
        (make_rules_role("has(memory.precent)", None), "percent"),
        (make_rules_role("words.txt == ''", None), "text"),
        (make_function_role(carry=["memry"]), "memory"),
        (make_function_role(approval={"when": "memory.percnt > 1"}), "percent"),
        (make_function_role(policies=[{"tool": "f", "require": "input.wrods != null"}]), "words"),
    ],
)
def test_misspelled_field_after_window_is_found(role, suggestion):
    routes = "memory -> w; words -> w; w -> g; g -> complete"
    report = check_roles(
        routes,
        memory=make_function_role(output={"percent": "number"}),
        words={"prompt": "p"},
        w=WINDOW_ROLE,
        g=role,
    )
    assert f'Did you mean "{suggestion}"?' in get_only_finding(report, "unknown_field").message


@pytest.mark.parametrize(
    ("role", "code"),
    [
        ({"wait": {"signals": ["s"], "key": "o.id"}}, "failing_expression"),
        ({"wait": {"signals": ["s"], "key": "o"}}, "failing_expression"),
        ({"wait": {"until": "x"}}, "failing_expression"),
        (make_function_role(approval={"assignee": "o.id"}), "failing_expression"),
        (make_function_role(approval={"assignee": "x"}), "failing_expression"),
        (make_function_role(approval={"assignee": "o.id", "when": "has(o.id)"}), "unusable_value"),
        (make_function_role(approval={"assignee": "o.id", "tools": ["f"]}), "failing_expression"),
        (make_function_role(approval={"show": ["o.id", "o.idd"]}), "unknown_field"),
        (make_function_role(approval={"when": "x > 1", "form": {"x": "string"}}), "failing_expression"),
        (
            {"prompt": "p", "tools": ["m:t"], "approval": {"tools": ["t"], "assignee": "o.id"}},
            "failing_expression",
        ),
    ],
)
def test_wait_and_approval_expressions_are_checked(role, code):
    report = check_roles(
        "m -> complete", {**X_INPUT, "o": {"type": "object", "properties": {"id": "string"}}}, m=role
    )
    assert list_findings(report) == [(code, "m")] * bool(code)


def test_unquoted_assignee_gets_quoting_hint():
    finding = get_only_finding(
        check_roles("m -> complete", X_INPUT, m=make_function_role(approval={"assignee": "finance"})),
        "unknown_field",
    )
    assert "assignee = \"'finance'\"" in finding.message


def test_wait_that_starts_runs_needs_no_input_schema():
    wait = {"wait": {"signals": {"s": X_INPUT}, "starts": True}}
    assert check_roles("m -> g; g -> complete", m=wait, g=make_rules_role("s.x > 0", None)).proved
    assert get_only_finding(
        check_roles("m -> g; g -> complete", m=wait, g=make_rules_role("s.x > 0")), "rule_gap"
    ).input == {"key": "k"}


def test_formula_size_is_linear_in_role_count():
    roles, routes = build_diamonds(SCORING_ROLE, "score")
    workflow = Workflow(name="big", input={"score": "number"}, roles=roles, routes=routes)
    assert sum(map(len, WorkflowEncoder(workflow).formula.commands)) < 1000 * len(roles)
    assert check_workflow(workflow).proved


def test_checks_can_run_in_several_threads():
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(check_workflow, [read_workflow(CASES_DIRECTORY / "gap.toml")] * 8))
    assert [report.findings[0].example for report in reports] == [{"amount": 100}] * 8


def test_rule_gap_counterexample_fails_real_run(embedded):
    example = json.loads(embedded.run_command("check", CASES_DIRECTORY / "gap.toml", "--json").stdout)[
        "findings"
    ][0]["example"]
    result = embedded.run_command(
        "run", CASES_DIRECTORY / "gap.toml", "--no-check", "--input", json.dumps(example), "--json"
    )
    assert result.returncode == 1
    assert "No rule applies" in json.loads(result.stdout)["error"]


def load_labeled_cases():
    files = (CASES_DIRECTORY.parent / f"{name}_cases.jsonl" for name in ("checker", "guarantee"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@pytest.mark.parametrize("case", load_labeled_cases(), ids=lambda case: case["id"])
def test_labeled_case_gets_expected_verdict(case, write_project):
    path = write_project(case["toml"])
    report = check_workflow(load_workflow(path))
    verdicts = {
        "ok": report.proved and not report.findings,
        "no_error": report.ok,
        "warning": report.ok and bool(report.findings),
        "error": not report.ok,
        "unproved": not report.proved,
    }
    assert verdicts.get(case["expect"], case["expect"] in [finding.code for finding in report.findings])
