"""Tests of deciding with DMN models, and of the errors for those that cannot be read."""

import asyncio
import re

import pytest

from neuron_core.errors import SynapseError, UsageError
from solvers import Rulebook
from tests.support.dmn_models import (
    DMN_1_5,
    SHIPPING,
    build_input,
    build_literal,
    build_model,
    build_table,
    build_text,
)

X = build_input("x")
OVERLAPPING_ROWS = ["> 0|20", "> 1|30", "> 2|10", "> 3|20"]
PRIORITIES = f"<output>{build_text('outputValues', '30, 10, 20')}</output>"


@pytest.fixture
def decide(tmp_path):
    def run_decision(model, facts=None, encoding="utf-8", **options):
        (path := tmp_path / "model.dmn").write_text(model, encoding)
        return asyncio.run(Rulebook.load(path).decide(facts=facts, **options))

    return run_decision


@pytest.mark.parametrize(
    "namespace",
    [
        "http://www.omg.org/spec/DMN/20151101/dmn.xsd",
        "http://www.omg.org/spec/DMN/20180521/MODEL/",
        "https://www.omg.org/spec/DMN/20191111/MODEL/",
        "https://www.omg.org/spec/DMN/20211108/MODEL/",
        DMN_1_5,
    ],
)
def test_dependent_decisions_are_returned_by_name(decide, namespace):
    decision = decide(SHIPPING.replace(DMN_1_5, namespace), {"Parcel Weight": 3, "Zone": "abroad"})
    assert decision.values == {"Size Class": "large", "Shipping Fee": 10.3}
    assert any('row 3 of "Shipping Fee" in model.dmn' in reason.says for reason in decision.because)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_namespace_prefix_extensions_and_encoding_do_not_matter(decide, encoding):
    model = re.sub(r"<(/?)", r"<\1dmn:", SHIPPING).replace("xmlns=", "xmlns:dmn=").replace("small", "léger")
    model = model.replace("\n", '\r\n<v:decision xmlns:v="urn:vendor"/>', 1)
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>'
    assert decide(declaration + model, {"Parcel Weight": 1}, encoding).values["Size Class"] == "léger"


def test_only_relevant_inputs_are_missing_and_claims_are_proved(decide):
    assert decide(SHIPPING, {"Parcel Weight": 1}).values["Shipping Fee"] == 4.5
    decision = decide(SHIPPING, {"Parcel Weight": 3}, claim="`Shipping Fee` >= 9")
    assert (decision.status, decision.missing, decision.claim) == ("needs_facts", ["Zone"], "valid")


@pytest.mark.parametrize(
    ("policy", "expected", "expected_without_match"),
    [
        ("FIRST", 20, None),
        ("PRIORITY", 30, None),
        ("RULE ORDER", [20, 30, 10, 20], []),
        ("OUTPUT ORDER", [30, 10, 20, 20], []),
        ("COLLECT", [20, 30, 10, 20], []),
        ("COLLECT:SUM", 80, None),
        ("COLLECT:MIN", 10, None),
        ("COLLECT:MAX", 30, None),
        ("COLLECT:COUNT", 4, 0),
    ],
)
def test_hit_policies(decide, policy, expected, expected_without_match):
    model = build_model(X, build_table("y", ["x"], OVERLAPPING_ROWS, policy, PRIORITIES))
    assert decide(model, {"x": 9}).values == {"y": expected}
    assert decide(model, {"x": 0}).values == {"y": expected_without_match}


def test_overlap_fails_unless_the_policy_is_any_and_the_outputs_agree(decide):
    assert decide(build_model(X, build_table("y", ["x"], ["> 0|1", "> 1|1"], "ANY")), {"x": 2}).values == {
        "y": 1
    }
    for policy, rows in [("UNIQUE", ["> 0|1", "> 1|1"]), ("ANY", ["> 0|1", "> 1|2"])]:
        with pytest.raises(SynapseError, match="rows 1 and 2"):
            decide(build_model(X, build_table("y", ["x"], rows, policy)), {"x": 2})


def test_multiple_outputs_and_defaults(decide):
    outputs = f'<output name="a/b">{build_text("defaultOutputEntry", "7")}</output><output name="note"/>'
    model = build_model(X, build_table("y", ["x"], ['> 0|1|"a, \\"b\\""'], outputs=outputs))
    assert decide(model, {"x": 1}).values == {"y": {"a/b": 1, "note": 'a, "b"'}}
    assert decide(model, {"x": 0}).values == {"y": {"a/b": 7, "note": None}}


@pytest.mark.parametrize(
    ("type_name", "entry", "matching", "other"),
    [
        ("number", "1,250", 250, 1250),
        ("number", "]1..5[", 4, 5),
        ("number", "(-1.5..5], 9", 5, -1.5),
        ("number", "not([1..5])", 6, 1),
        ("number", "!= 3", 2, 3),
        ("number", "< Limit", 9, 10),
        ("number", "[1..Limit * 2)", 19, 20),
        ("number", "null", None, 0),
        ("feel:string", 'not("a", "b")', "c", "b"),
        ("string", '"-"', "-", "a"),
        ("string", '"2025-01-31"', "2025-01-31", "a"),
        ("boolean", "false // A comment.", False, True),
        ("date", '[date("2025-01-01")..@"2025-01-31"]', "2025-01-31", "2025-02-01"),
    ],
)
def test_unary_tests(decide, type_name, entry, matching, other):
    table = build_table("y", ["x"], [f"{entry}|true", "|false"], "FIRST")
    model = build_model(build_input("x", type_name), build_input("Limit"), table)
    assert [decide(model, {"x": x, "Limit": 10}).values["y"] for x in (matching, other)] == [True, False]


def test_name_of_a_list_tests_membership(decide):
    allowed = build_table("Allowed", ["x"], ["-|1", "-|2"], "COLLECT")
    model = build_model(X, allowed, build_table("y", ["x"], ["Allowed|true", "not(Allowed)|false"]))
    assert [decide(model, {"x": x}).values["y"] for x in (2, 3)] == [True, False]


def test_negated_interval_does_not_match_a_null_decision(decide):
    model = build_model(X, build_table("y", ["x"], ["1|1"]), build_table("z", ["y"], ["not(> 5)|1"]))
    assert decide(model, {"x": 2}).values == {"y": None, "z": None}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * -x - 4 / (1 + 1)", -7),
        ("0.1 + 0.2 = 0.3", True),
        ('if x > 1 and not(x = 2) or false then "a" else "b"', "a"),
        ("x-ray count - x", 7),
        ('date("2025-01-31") < date("2025-02-01")', True),
    ],
)
def test_literal_expressions(decide, text, expected):
    model = build_model(X, build_input("x-ray count"), build_literal("y", text))
    assert decide(model, {"x": 3, "x-ray count": 10}).values == {"y": expected}


def test_item_definitions_and_allowed_values_validate_facts(decide):
    age = f"<typeRef>number</typeRef>{build_text('allowedValues', '[0..120]')}"
    model = build_model(
        f'<itemDefinition name="tAge">{age}</itemDefinition>',
        '<itemDefinition name="tDriver"><itemComponent name="age in years"><typeRef>tAge</typeRef>'
        "</itemComponent></itemDefinition>",
        build_input("Driver", "tDriver"),
        build_table("y", [("Driver.age in years", ">= 18")], ["[18..120]|1"]),
    )
    assert decide(model).values == {"y": 1}
    for age in (17, 121, "20"):
        with pytest.raises(UsageError, match="a given fact is invalid"):
            decide(model, {"Driver": {"age in years": age}})


def test_allowed_values_of_a_computed_input_are_a_requirement(decide):
    model = build_model(X, build_table("y", [("x * 2", "< 10")], ["-|1"]))
    assert [decide(model, {"x": x}).status for x in (4, 5)] == ["decided", "conflict"]


def test_camunda_model_declares_inputs_in_columns_and_refers_to_outputs(decide):
    model = build_model(
        '<inputData name="The order"/>',
        build_table("Discount", ["tier"], ['"gold"|5', '"basic"|0'], requires="Tier"),
        build_table(
            "Tier", ["order.total"], ['> 99|"gold"', '<= 99|"basic"'], outputs='<output name="tier"/>'
        ),
    )
    assert decide(model).missing == ["order"]
    assert decide(model, {"order": {"total": 100}}).values == {"Discount": 5, "Tier": "gold"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('starts with(?, "a")|1', "the function starts with() is unsupported FEEL"),
        ("? > 1|1", "the input placeholder (?) is unsupported FEEL"),
        ('< date and time("2025-01-01T00:00:00")|1', "the function date and time() is unsupported"),
        ("-|for i in x return i", 'the keyword "for" is unsupported'),
        ("-|x between 1 and 2", 'the keyword "between" is unsupported'),
        ("-|x ** 2", "exponentiation"),
        ("-|{a: 1}", "a context is unsupported"),
        ("[1, 2]|1", "a list is unsupported"),
        ("gold|1", '"gold" is not an input or a decision'),
        ('< "a"|1', "must be either numbers or dates"),
        ('< date("2025-02-30")|1', "is not a date"),
        ("1 2|1", "is invalid at"),
        ("-|0.12345678901234567891", "more than 15 significant digits"),
        ("-|" + "(" * 999, "levels of nesting"),
        ("-|" + "1+" * 999, "operators"),
        ("-|1|2", "has 2 <outputEntry>, not 1"),
        ("-|5", "5 is not one of the output values"),
    ],
)
def test_invalid_rule_is_refused_with_its_line(decide, row, message):
    with pytest.raises(UsageError, match=rf'model\.dmn:4: .*row 1 of "y".*{re.escape(message)}'):
        decide(build_model(X, build_table("y", ["x"], [row], outputs=PRIORITIES)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("", "invalid XML"),
        (SHIPPING[:-5], "invalid XML"),
        ('<!DOCTYPE d [<!ENTITY a "b">]>' + SHIPPING, "DOCTYPE"),
        (build_model(namespace="urn:other"), "the root element is not <definitions>"),
        (build_model(X), "has no <decision>"),
        (build_model("<import/>"), "<import> is unsupported"),
        (build_model('<decision name="y"><context/></decision>'), "boxed <context>"),
        (build_model(X, build_literal("x", "1")), "needs a unique name"),
        (build_model(build_literal("a", "b"), build_literal("b", "a")), "circular"),
        (build_model(X, build_table("y", ["x"], ['"a"|1'])), "its type is number"),
        (build_model(X, build_table("y", ["x"], ["1|1"], "PRIORITY")), "needs a list of output values"),
        (build_model(X, build_table("y", ["x"], ["1|1"], "FIRST:SUM")), "is not a hit policy"),
        (build_model(build_input("x", "time"), build_literal("y", "1")), 'the type "time" is unsupported'),
        (SHIPPING.replace("<inputEntry ", '<inputEntry expressionLanguage="juel"'), '"juel" is unsupported'),
    ],
)
def test_invalid_model_is_refused(decide, model, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        decide(model)
