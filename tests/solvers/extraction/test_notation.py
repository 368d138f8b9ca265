"""Tests which notations of a number, an option or a list are extracted, and which are left unknown."""

import pytest

from tests.support.extraction_model import ScriptedExtractionModel
from tests.support.rulebooks import (
    CITIES,
    DAMAGED,
    DATE,
    NUMBER,
    build_rulebook,
    build_unit_schema,
    extract_value,
)

LONG_LINE = "As I told your colleague last time we spoke, it is"


@pytest.mark.parametrize(
    ("name", "text", "copied", "expected"),
    [
        ("EUR", "1 234,50", 1234.5, 1234.5),
        ("EUR", "1 234,50 €", 234.5, None),
        ("EUR", "€1 250", 1250, 1250),
        ("EUR", "1\u2009250 €", 250, None),
        ("EUR", "2 500 euro notes", 2500, None),
        ("EUR", "March 12 450,00 €", 12450, None),
        ("km", "12 000 km", 12000, 12000),
        ("g", "2 500 g", 2500, None),
    ],
)
def test_spaced_digits_join_only_if_unambiguous(decide, name, text, copied, expected):
    assert extract_value(decide, "amount", build_unit_schema(name), text, copied) == expected


@pytest.mark.parametrize(
    ("name", "text", "copied", "expected"),
    [
        ("kg", "3/4 kg", 0.75, 0.75),
        ("kg", "¾ kg", 0.75, 0.75),
        ("kg", "1⅕ kg", 1.2, 1.2),
        ("minutes", "3/4 of an hour", 45, 45),
        ("kg", "3\u20444 kg", 4, None),
        ("kg", "2/3 kg", 2 / 3, None),
        ("days", "3/4 days", 0.75, None),
        ("USD", "On 3/4 $40 was due.", 0.75, None),
        ("kg", "2 and 1/2 kg", 2, None),
        ("kg", "2 and 1/2 kg", 0.5, None),
        ("kg", "2 kg and 1/2", 2, None),
        ("in", "1 3/16 in", 1, None),
    ],
)
def test_fraction_must_be_complete_and_of_one_unit(decide, name, text, copied, expected):
    assert extract_value(decide, "amount", build_unit_schema(name), text, copied) == expected


@pytest.mark.parametrize(
    ("name", "text", "copied", "expected"),
    [
        ("kg", "750\u202fg", 750, 0.75),
        ("kg", "**750** g", 750, 0.75),
        ("kg", "750\tg", 750, None),
        ("kg", "under **2 kg**", 2, None),
        ("kg", "2\u00a0kg or\u00a0more", 2, None),
        ("kg", "2\u20113 kg", 3, None),
        ("kg", f"{LONG_LINE} 750\r\ngrams.", 750, 0.75),
        ("kg", f"{LONG_LINE} up\nto 2 kg.", 2, None),
        ("USD", f"{LONG_LINE} $2\r\nmillion.", 2, None),
        ("days", f"{LONG_LINE} 3\nweeks left: none", 21, None),
    ],
)
def test_typography_hides_no_unit_or_bound(decide, name, text, copied, expected):
    assert extract_value(decide, "amount", build_unit_schema(name), text, copied) == expected


@pytest.mark.parametrize(
    ("text", "copied", "expected"),
    [
        ("It was 1.5 million.", 1_500_000, 1_500_000),
        ("It was 1,250 million.", 1_250_000_000, 1_250_000_000),
        ("It was 2 1/2 million.", 2_500_000, 2_500_000),
        ("It was 1,5 million.", 5_000_000, None),
        ("It was 0,125 million.", 125_000_000, None),
        ("It was 1'250 thousand.", 250_000, None),
        ("It was 1/2 million.", 2_000_000, None),
        ("It was 1.250 million.", 1_250_000, None),
    ],
)
def test_scale_word_needs_unambiguous_digits(decide, text, copied, expected):
    assert extract_value(decide, "amount", NUMBER, text, copied) == expected


def test_quote_preserves_typography(decide):
    text = "**Hello**, **all**. It is **1½**\u202fkg. Thanks."
    llm = ScriptedExtractionModel({"mass": 1.5}, answers={"": "1½ kg"})
    fact = decide(build_rulebook("mass", mass=build_unit_schema("kg")), text=text, llm=llm).facts["mass"]
    assert fact.quote == text[slice(*fact.span)] == "It is **1½**\u202fkg."


@pytest.mark.parametrize(
    ("schema", "text", "copied", "expected"),
    [
        *(
            (build_unit_schema("kg"), text, 3, None)
            for text in ("2 - 3 kg", "2—3 kg", "2 / 3 kg", "500 g to 3 kg", "2 kg, or 3 kg", "<= 3 kg")
        ),
        (build_unit_schema("kg"), "Order 1234 - 3 kg", 3, 3),
        (build_unit_schema("kg"), "- 2 kg\n- 3 kg", 3, 3),
        (build_unit_schema("kg"), "20 kg or 44 lb", 20, 20),
        (build_unit_schema("USD"), "$200 - $300", 200, None),
        (build_unit_schema("USD"), "Item 1 - $30", 30, 30),
        (build_unit_schema("USD"), "It was $90 a night for us.", 90, None),
        (build_unit_schema("USD"), "It was $90 a while ago.", 90, 90),
        *(
            (CITIES, text, "York", None)
            for text in ("York/Bogotá", "York, Bogotá or Lima", "York (or Lima)", "To Lima or to York")
        ),
        (CITIES, "From York, to Lima or Bogotá", "York", "York"),
        (DATE, "14 March 2025 or later", "2025-03-14", None),
        (DATE, "12/14 March 2025", "2025-03-14", None),
    ],
)
def test_range_alternative_or_rate_is_rejected(decide, schema, text, copied, expected):
    assert extract_value(decide, "stated", schema, text, copied) == expected


@pytest.mark.parametrize(
    ("text", "copied", "is_accepted"),
    [
        ("I have 2 boxes of 20 kg and one of 7 kg.", [20, 7], False),
        ("One box of 20 kg and two of 7 kg.", [20, 7], False),
        ("20 kg (x2), 7 kg", [20, 7], False),
        ("I have 1 of 20 kg and I have 2 of 7 kg.", [20, 7], False),
        ("The boxes are 20 kg per box, the bag 7 kg.", [20, 7], False),
        ("One is 20 kg and one is ½ kg.", [20], False),
        ("I have two boxes weighing 20 kg and 7 kg.", [20, 7], True),
        ("I have two boxes. One is 20 kg, the other 7 kg.", [20, 7], True),
        ("Box 1: 20 kg\nBox 2: 7 kg\nBox 3: 9 kg", [20, 7, 9], True),
        ("Box 1 is 20 kg and box 2 is 7 kg.", [20, 7], True),
    ],
)
def test_item_multiplier_is_not_list_length(decide, text, copied, is_accepted):
    llm = ScriptedExtractionModel(lambda prompt: {"items": copied if prompt.endswith(text) else None})
    decision = decide(build_rulebook("items", items=f"[{build_unit_schema('kg')}]"), text=text, llm=llm)
    assert decision.values.get("result") == (copied if is_accepted else None)


def test_count_directly_before_first_item_is_multiplier(decide):
    schema = '[{ kind = { enum = ["Meal", "Taxi"] }, price = "number" }]'
    llm = ScriptedExtractionModel({"items": [{"kind": "Meal", "price": 30}, {"kind": "Taxi", "price": 20}]})
    assert decide(build_rulebook("items", items=schema), text="2 x Meal $30, Taxi $20", llm=llm).missing == [
        "items"
    ]


def test_option_matches_in_any_case(decide):
    llm = ScriptedExtractionModel(answers={"": ("Yes.", "It was crushed.", "YES")})
    assert decide(DAMAGED, text="It was crushed.", llm=llm).values == {"result": True}
