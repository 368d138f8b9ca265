"""Tests of the commands and the role that take a DMN file as their rulebook."""

import json

from synapse_workers.testing import TestClient
from tests.support.dmn_models import SHIPPING, build_input, build_model, build_table

FACTS = {"Parcel Weight": 3, "Zone": "home"}
VALUES = {"Size Class": "large", "Shipping Fee": 9}


def test_decide_and_eval(embedded):
    embedded.write_file("shipping.dmn", SHIPPING)
    result = embedded.run_command("decide", "shipping.dmn", "--facts", json.dumps(FACTS), "--json")
    assert json.loads(result.stdout)["values"] == VALUES
    embedded.write_file(
        "cases.csv", "facts.Parcel Weight,facts.Zone,answer.Shipping Fee\n3,home,9\n1,abroad,4.5\n"
    )
    result = embedded.run_command("eval", "shipping.dmn", "cases.csv")
    assert (result.returncode, "100%" in result.stdout) == (0, True)


def test_check_proves_a_complete_model_and_locates_gaps_and_overlaps(embedded):
    embedded.write_file("shipping.dmn", SHIPPING)
    report = json.loads(embedded.run_command("check", "shipping.dmn", "--json").stdout)
    assert report == {"ok": True, "proved": True, "findings": []}
    table = build_table("y", ["x"], ["<= 1|1", "[1..5)|2", "> 5|3"])
    embedded.write_file("flawed.dmn", build_model(build_input("x"), table))
    findings = json.loads(embedded.run_command("check", "flawed.dmn", "--json").stdout)["findings"]
    assert [
        (finding["code"], finding["severity"], finding["line"], finding["example"]) for finding in findings
    ] == [
        ("table_overlap", "error", 3, {"x": 1}),
        ("table_gap", "warning", 3, {"x": 5}),
    ]


def test_check_relates_entries_that_name_an_input(embedded):
    table = build_table("y", ["x"], ["< Limit|1", ">= Limit|2"])
    embedded.write_file("limit.dmn", build_model(build_input("x"), build_input("Limit"), table))
    report = json.loads(embedded.run_command("check", "limit.dmn", "--json").stdout)
    assert report == {"ok": True, "proved": True, "findings": []}


def test_role_decides_and_its_guarantee_is_proved(embedded):
    embedded.write_file("shipping.dmn", SHIPPING)
    path = embedded.write_file(
        "quotes.toml",
        """
        input = { "Parcel Weight" = "number", Zone = { enum = ["home", "abroad"] } }
        routes = [
          "quote -> bill [when=decided]",
          "quote -> complete [when=needs_facts]",
          "quote -> complete [when=conflict]",
          "bill -> complete",
        ]
        roles.bill.rules = [{ outcome = "done" }]
        roles.quote.rulebook = "shipping.dmn"
        guarantees = [{ at = "bill", require = "values.`Shipping Fee` >= 4.5" }]
        """,
    )
    report = json.loads(embedded.run_command("check", "quotes.toml", "--json").stdout)
    assert (report["proved"], report["findings"]) == (True, [])
    with TestClient() as client:
        assert client.get(client.submit(path, FACTS)).output["values"] == VALUES
