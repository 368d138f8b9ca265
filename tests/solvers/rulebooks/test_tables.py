"""Tests a rulebook's lookup tables: column names and types, workbooks, and pinned files."""

from datetime import date

import pytest

from neuron_core import UsageError
from solvers import Rulebook
from solvers.rulebooks.loader import load_pinned_rules, load_rules
from solvers.tabular.source import format_source
from synapse_workers.evaluation.task_loader import read_tasks
from synapse_workers.testing import TestClient
from tests.support.rulebooks import DATE, NUMBER, build_rulebook
from tests.support.workbooks import build_workbook


def build_table_rulebook(rule, entry='"t.csv"', **facts):
    return build_rulebook(rule, extra_toml=f"[tables]\nt = {entry}", **facts)


@pytest.mark.parametrize(
    ("csv", "options", "expected"),
    [
        ("who,phone\nAnn,+4930123456\n", "", {"Ann": "+4930123456"}),
        ("who,Phone\nAnn,5550123\n", ', columns = { phone = "string" }', {"Ann": "5550123"}),
        ("who,code\nAnn,05\n", ', columns = { code = "integer" }', {"Ann": 5}),
        ("who,fee\nAnn,1.250 €\n", ', locale = "de"', {"Ann": 1250}),
        ("day\n2026-12-25 00:00:00\n01/01/2027 00:00\n", "", ["2026-12-25", "2027-01-01"]),
        ("at\n2026-12-25 09:00+01:00\n", "", ["2026-12-25T09:00:00+01:00"]),
        ("Fees\n,gold\nA,1\nB,2\n", "", {"A": 1, "B": 2}),
    ],
)
def test_column_has_declared_or_inferred_type(decide, csv, options, expected):
    toml = build_table_rulebook("t", f'{{ file = "t.csv"{options} }}')
    assert decide(toml, sibling_files={"t_csv": csv}).values == {"result": expected}


@pytest.mark.parametrize(
    ("csv", "options", "message"),
    [
        ("who,fee\nAnn,1.250 €\n", "", r"t.csv:2: .* may be 1.25 or 1250.*cell B2"),
        ("who,fee\nAnn,$4\nBo,£4\n", "", r"t.csv:3: .* is in £.*cell B3"),
        ("region,unit,note\n,kg,text\nNorth,a,b\n", "", "t.csv:2: the first cell is empty"),
        ("region,fee,open\n,5,yes\n,6,no\n", "", "t.csv:2: the first cell is empty"),
        ("who,fee,fee\nAnn,1,2\n", "", 't.csv:1: two columns map to the field "fee"'),
        ("who,fee\nAnn,1\n", ', columns = { fees = "number" }', 'no column "fees". Is "fee" meant'),
        ("who,fee\nAnn,1\n", ", locale = 1", "locale must be text"),
    ],
)
def test_ambiguous_table_is_rejected(write_rulebook, csv, options, message):
    with pytest.raises(UsageError, match=message):
        Rulebook.load(write_rulebook(build_table_rulebook("t", f'{{ file = "t.csv"{options} }}'), t_csv=csv))


@pytest.mark.parametrize(
    "rule", ["t[region].base_fee", "t[region]['Base Fee']", "t['North'].BaseFee", "row.base_fee"]
)
def test_header_matches_field_in_any_case(decide, rule):
    extra_toml = 'row = "t[region]"\n[tables]\nt = "t.csv"'
    toml = build_rulebook(rule, extra_toml=extra_toml, region='{ from_table = "t" }')
    table = {"t_csv": "Region,Base Fee,Limit\nNorth,5,10\n"}
    assert decide(toml, {"region": "North"}, sibling_files=table).values == {"result": 5}


@pytest.mark.parametrize("entry", ['"t.xlsx#Bands"', '{ file = "t.xlsx", sheet = "Bands" }'])
def test_worksheet_is_table(decide, tmp_path, entry):
    rows = [
        [],
        [None, "Bands"],
        [None, "zone", "Rate", "since"],
        [None, 1, (0.125, "0.0%"), date(2026, 2, 1)],
    ]
    build_workbook(Notes=[["Draft"]], Bands=[*rows, [None, 2, 1, date(2026, 3, 1)]]).save(tmp_path / "t.xlsx")
    toml = build_table_rulebook("[t[zone].rate, t[zone].since]", entry, zone="{ enum = [1, 2] }")
    assert decide(toml, {"zone": 1}).values == {"result": [0.125, "2026-02-01"]}
    *_, contents = load_rules(tmp_path / "rules.toml").files.values()
    assert "1\t0.125\t2026-02-01" in format_source(contents)


def test_run_keeps_workbook_it_started_with(write_rulebook, tmp_path):
    write_rulebook(build_table_rulebook("t['gold']", '"t.xlsx"'))
    workflow = tmp_path / "workflow.toml"
    workflow.write_text('routes = ["r -> complete"]\n[roles.r]\nrulebook = "rules.toml"\napproval = true')
    with TestClient() as client:
        run_ids = []
        for fee in (30, 45):
            build_workbook(Fees=[["tier", "fee"], ["gold", fee]]).save(tmp_path / "t.xlsx")
            run_ids.append(client.submit(workflow, {}))
        (tmp_path / "t.xlsx").unlink()
        for run_id in run_ids:
            client.approve(run_id)
        assert [client.get(run_id).output["values"]["result"] for run_id in run_ids] == [30, 45]


@pytest.mark.parametrize(
    ("csv", "expected"),
    [
        ("who;fee\nAnn;1,250\n", {"Ann": 1.25}),
        ("who,fee\nAnn,1.250 €\nBo,£4\n", {"Ann": 1.25, "Bo": 4}),
        ("day\n01/05/2025 00:00\n", ["01/05/2025 00:00"]),
        ("region,fee,open\n,$,\nNorth,5,yes\n", {"$": {}, "5": {"region": "North", "open": True}}),
    ],
)
def test_pinned_table_loads_although_file_is_rejected(write_rulebook, csv, expected):
    toml = build_table_rulebook("t")
    with pytest.raises(UsageError, match=r"t\.csv:2"):
        Rulebook.load(write_rulebook(toml, t_csv=csv))
    assert load_pinned_rules("rules.toml", (("rules.toml", toml), ("t.csv", csv))).tables["t"] == expected


def test_evaluation_cases_accept_same_forms(write_rulebook, tmp_path):
    rulebook = str(write_rulebook(build_rulebook("fee if due < '2026-06-01' else 0", due=DATE, fee=NUMBER)))
    rows = [["facts.due", "facts.fee", "Answer"], [date(2026, 2, 1), 1250, 1250]]
    build_workbook(Cases=rows).save(tmp_path / "cases.xlsx")
    (tmp_path / "cases.csv").write_text("facts.due;facts.fee;Answer\n01.02.2026;1.250 €;1.250\n")
    for name in ("cases.xlsx", "cases.csv"):
        [case] = read_tasks(str(tmp_path / name), rulebook, locale="de")
        assert (case.facts, case.answer) == ({"due": "2026-02-01", "fee": 1250}, 1250)
