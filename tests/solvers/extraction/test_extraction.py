"""Tests fact extraction through `Rulebook.decide`, with a scripted model that may give wrong values."""

import asyncio
import json

import pytest

from solvers import Rulebook
from tests.support.extraction_model import ScriptedExtractionModel
from tests.support.rulebooks import (
    BAGGAGE_PATH,
    CITIES,
    DAMAGED,
    DATE,
    LEAVE,
    NUMBER,
    build_rulebook,
    build_unit_schema,
    extract_value,
)

LETTER = "Hello. I have worked here for 2 years, and 1,300 hours in all. My baby is due in May."
BIRTH_ANSWERS = {"Why": ("birth", "My baby is due in May.", "birth")}


def test_decision_records_source_of_each_fact(decide):
    llm = ScriptedExtractionModel({"months": 2, "hours": 1300}, answers=BIRTH_ANSWERS)
    decision = decide(LEAVE, {"manager": False}, text=LETTER, llm=llm)
    assert (decision.values, decision.judged) == ({"qualifies": True}, ["reason"])
    assert {name: (fact.value, fact.source) for name, fact in decision.facts.items()} == {
        "manager": (False, "given"),
        "months": (24, "copied"),
        "hours": (1300, "copied"),
        "reason": ("birth", "judged"),
    }
    reason = decision.facts["reason"]
    assert (
        LETTER[slice(*reason.span)] == reason.quote == decision.because[-1].quote == "My baby is due in May."
    )


def test_irrelevant_fact_makes_no_model_call(decide):
    llm = ScriptedExtractionModel({"months": 3})
    assert decide(LEAVE, {"reason": "holiday"}, text=LETTER, llm=llm).status == "decided"
    assert llm.prompts == []
    decision = decide(LEAVE, {"manager": False}, text="I have worked here for 3 months.", llm=llm)
    assert (decision.values, len(llm.prompts)) == ({"qualifies": False}, 1)


def test_given_facts_are_never_extracted(decide):
    llm = ScriptedExtractionModel(
        {"months": 24, "hours": 1300, "manager": True}, answers={"": ("yes", "I am a manager", "yes")}
    )
    decision = decide(LEAVE, {"months": 3, "reason": "birth"}, text=f"{LETTER} I am a manager.", llm=llm)
    assert (decision.missing, decision.facts["months"].value, llm.prompts) == (["manager"], 3, [])


@pytest.mark.parametrize(
    ("name", "schema", "text", "copied", "expected"),
    [
        ("price", NUMBER, "It was €1.234,50.", 1234.5, 1234.5),
        ("price", NUMBER, "It was $1,250.", "$1,250", 1250),
        ("price", NUMBER, "It was 1.250 in all.", 1250, None),
        ("price", NUMBER, "It was 1.250, not 3,5.", 1250, 1250),
        ("price", NUMBER, "I earn 45k.", 45000, 45000),
        ("price", NUMBER, "I earn $1.5 million.", 1500000, 1500000),
        ("price", NUMBER, "It is -5 outside.", 5, None),
        ("price", NUMBER, "It is -5 outside.", -5, -5),
        ("price", NUMBER, "It was 120.", 12, None),
        ("price", NUMBER, "Order A120 came on 12 May 2025.", 12, None),
        ("price", build_unit_schema("USD"), "It was €40.", 40, None),
        ("price", build_unit_schema("GBP"), "It was 40 pounds.", 40, 40),
        ("price", build_unit_schema("USD"), "It was US$45.", 45, 45),
        ("price", build_unit_schema("USD"), "It was C$45.", 45, None),
        ("price", NUMBER, "It was $2M.", 2, None),
        ("price", NUMBER, "It was 1 250 dollars.", 250, None),
        ("months", NUMBER, "For a year.", 12, 12),
        ("months", NUMBER, "For half a year.", 6, 6),
        ("months", NUMBER, "I came a year and a half ago.", 18, 18),
        ("months", NUMBER, "Twice a year.", 12, None),
        ("weight_kg", NUMBER, "It weighs 20 kg (44 lb).", 20, 20),
        ("bought", DATE, "On 14-Mar-2025.", "2025-03-14", "2025-03-14"),
        ("bought", DATE, "Before 14 March 2025.", "2025-03-14", None),
        ("city", CITIES, "I live in Bogota\u0301.", "Bogotá", "Bogotá"),
        ("weight", build_unit_schema("g"), "It weighs 2 lbs.", 2, 907.18474),
        ("weight_kg", NUMBER, "It weighs 500g.", 0.5, 0.5),
        ("height", build_unit_schema("in"), "I am 5 ft 3 in.", 5, 63),
        ("months", NUMBER, "For twenty-four months.", 24, 24),
        ("months", NUMBER, "For two and a half years.", 2.5, 30),
        ("months", NUMBER, "For 2 years and 3 months.", 27, 27),
        ("months", NUMBER, "For 6 weeks.", 6, None),
        ("months", NUMBER, "For less than 12 months.", 12, None),
        ("months", NUMBER, "For 10-12 months.", 12, None),
        ("months", NUMBER, "For between 10 and 12 months.", 12, None),
        ("months", '{ type = "integer", maximum = 5 }', "For 7 months.", 7, None),
        ("hours", NUMBER, "I work 40 hours a week.", 40, None),
        ("hours_per_week", NUMBER, "I work 40 hours a week.", 40, 40),
        ("bought", DATE, "On March 3rd, 2025.", "March 3rd, 2025", "2025-03-03"),
        ("bought", DATE, "On 25/03/2025.", "2025-03-25", "2025-03-25"),
        ("bought", DATE, "On 03/04/2025.", "2025-03-04", None),
        ("bought", DATE, "On 3 March.", "2025-03-03", None),
        ("city", CITIES, "I live in bogota.", "Bogotá", "Bogotá"),
        ("city", CITIES, "I live in New York.", "York", None),
        ("order", '"string"', "It is order ab-12.", "AB-12", "ab-12"),
        ("order", '"string"', "It is order AB-123.", "AB-12", None),
    ],
)
def test_copied_value_must_match_text(decide, name, schema, text, copied, expected):
    assert extract_value(decide, name, schema, text, copied) == expected


def build_question_schema(question, unit="USD"):
    return f'{{ type = "number", unit = "{unit}", ask = "{question}" }}'


@pytest.mark.parametrize(
    ("name", "schema", "text", "copied", "expected"),
    [
        *(
            ("cost", build_unit_schema("EUR"), text, 1200, None)
            for text in ("1200 kr", "SEK 1200", "₩1200", "1200 windows")
        ),
        ("cost", build_unit_schema("EUR"), "It was 1200 in all.", 1200, 1200),
        ("cost", build_unit_schema("EUR"), "The first was $40. The second was 50.", 50, None),
        ("cost", build_unit_schema("USD"), "85 Canadian dollars", 85, None),
        ("cost", build_unit_schema("USD"), "$85 NZD", 85, None),
        ("cost", build_unit_schema("USD"), "85 US dollars", 85, 85),
        ("cost_usd", NUMBER, "€40", 40, None),
        ("mass", build_unit_schema("kg"), "Weight (lb): 10", 10, 4.5359237),
        ("mass", build_unit_schema("kg"), "| box | lb |\n| A | 10 |", 10, None),
        ("mass", build_unit_schema("kg"), "| box | kg |\n| A | 10 |", 10, 10),
        ("size", build_unit_schema("cm"), "It is 40 in long.", 40, 101.6),
        ("used", build_unit_schema("kWh"), "300 kWh", 300, 300),
        ("used", build_unit_schema("kWh"), "3 MWh", 3, None),
        ("share", build_unit_schema("%"), "25 per cent", 25, 25),
        ("months", NUMBER, "For 2 full years.", 2, 24),
        ("months", NUMBER, "Since 2019.", 2019, None),
        ("months", NUMBER, "I am 30 years old.", 30, None),
        ("age", NUMBER, "She is 6 months old.", 6, 0.5),
        ("age", NUMBER, "I am 34 and came 6 months ago.", 34, 34),
        ("days", NUMBER, "5 business days", 5, None),
        ("business_days", NUMBER, "5 business days", 5, 5),
        ("hours", NUMBER, "I left at 5 pm.", 5, None),
        ("hours", NUMBER, "3 days", 3, 72),
        ("hours_worked", NUMBER, "3 days", 3, None),
        ("hours_worked", NUMBER, "Hours last week: 45", 45, 45),
        ("n", '{ type = "integer", ask = "How many children?" }', "My son is 7 years old.", 7, None),
    ],
)
def test_number_must_have_matching_dimension(decide, name, schema, text, copied, expected):
    assert extract_value(decide, name, schema, text, copied) == expected


@pytest.mark.parametrize(
    ("name", "schema", "text", "copied", "expected"),
    [
        ("cost", NUMBER, "half a million", 1000000, None),
        ("cost", NUMBER, "half a million", 500000, 500000),
        ("cost", NUMBER, "two and a half thousand", 2500, 2500),
        ("cost", NUMBER, "a quarter of a million", 1000000, None),
        ("cost", NUMBER, "5 lakh", 5, None),
        ("cost", NUMBER, "€1.2M", 1200000, 1200000),
        ("cost", NUMBER, "12 euros 50", 12, None),
        ("cost", NUMBER, "€500-700", 500, None),
        ("cost", NUMBER, "minus 50", 50, None),
        ("cost", NUMBER, "Order AB-1200", 1200, None),
        ("mass", build_unit_schema("kg"), "1½ kg", 1.5, 1.5),
        ("hours", NUMBER, "7h30", 7, None),
        ("months", NUMBER, "2 years, 3 months", 2, 27),
        ("days", NUMBER, "1 month and 3 days", 3, None),
        ("hours", NUMBER, "14 months and 300 hours", 300, 300),
        ("day", DATE, "12-14 March 2025", "2025-03-14", None),
        ("day", DATE, "From 2025-03-12 to 14 March 2025", "2025-03-14", "2025-03-14"),
        ("city", CITIES, "York or Bogotá", "York", None),
        ("order", '"string"', "It is A-12-4.", "A-12", None),
    ],
)
def test_partial_value_is_rejected(decide, name, schema, text, copied, expected):
    assert extract_value(decide, name, schema, text, copied) == expected


@pytest.mark.parametrize(
    ("question", "text", "expected"),
    [
        ("Your yearly pay?", "$400 per annum", 400),
        ("Your yearly pay?", "I moved a month ago, and get $400.", 400),
        ("Your yearly pay?", "My monthly pay is $400.", None),
        ("Your yearly pay?", "I get $400 after tax each month.", None),
        ("Your weekly pay?", "I get $400 biweekly.", None),
        ("Your weekly pay?", "I get $400 every two weeks.", None),
        ("What did it cost?", "I paid $400 a week ago.", 400),
        ("What did it cost?", "$400 monthly", None),
        ("What did it cost?", "2 x $400", None),
        ("What did it cost?", "$400 per night", None),
        ("What does a night cost?", "$400 per night", 400),
        ("What did each cost?", "$400 each", 400),
    ],
)
def test_rate_must_match_question_period(decide, question, text, expected):
    assert extract_value(decide, "amount", build_question_schema(question), text, 400) == expected


@pytest.mark.parametrize(
    ("text", "expected_names"), [("I owe $50.", []), ("I get $50 and owe $50.", ["earns", "owes"])]
)
def test_one_mention_cannot_supply_two_facts(decide, text, expected_names):
    llm = ScriptedExtractionModel({"earns": 50, "owes": 50}, answers={"": "$50"})
    toml = build_rulebook("earns - owes", earns=build_unit_schema("USD"), owes=build_unit_schema("USD"))
    assert list(decide(toml, text=text, llm=llm).facts) == expected_names


RECEIPTS, NAMES = f"[{build_unit_schema('USD')}]", '["string"]'


@pytest.mark.parametrize(
    ("schema", "text", "copied", "is_accepted"),
    [
        (RECEIPTS, "Taxi $12. Lunch €30.", [12], False),
        (RECEIPTS, "Taxi $12 twice, lunch $30.", [12, 30], False),
        (RECEIPTS, "Two taxis at $12 each, lunch $30.", [12, 30], False),
        (RECEIPTS, "One was $12. The other was the same.", [12], False),
        (RECEIPTS, "Taxi $12, lunch $30. Total $42.", [12, 30, 42], False),
        (RECEIPTS, "Taxi $12, lunch $30. Total $42.", [12, 30], True),
        ('[{ n = "integer", price = "number" }]', "3 pens at $2 each", [{"n": 3, "price": 2}], True),
        (NAMES, "Ann, Bob, and Cy will come.", ["Ann", "Bob", "Cy"], True),
        *(
            (NAMES, "Ann, Bob and Cy will come.", two, False)
            for two in (["Ann", "Bob"], ["Ann", "Cy"], ["Bob", "Cy"])
        ),
    ],
)
def test_list_must_have_each_item_once(decide, schema, text, copied, is_accepted):
    llm = ScriptedExtractionModel(lambda prompt: {"items": copied if prompt.endswith(text) else None})
    decision = decide(build_rulebook("items", items=schema), text=text, llm=llm)
    assert decision.values.get("result") == (copied if is_accepted else None)


@pytest.mark.parametrize(("second_answer", "expected"), [("$40", 40), ("$15", None), ("not stated", None)])
def test_ambiguous_number_needs_confirmation(decide, second_answer, expected):
    llm = ScriptedExtractionModel({"price": 40}, answers={"": second_answer})
    decision = decide(
        build_rulebook("price", price=build_unit_schema("USD")),
        text="The price was $40, and postage $15.",
        llm=llm,
    )
    assert decision.values.get("result") == expected


def test_number_in_unrelated_sentence_needs_confirmation(decide):
    decision = decide(
        LEAVE, {"manager": False}, text="My son is 3 years old.", llm=ScriptedExtractionModel({"months": 3})
    )
    assert "months" in decision.missing


@pytest.mark.parametrize(
    "text",
    [
        "I haven't worked here for 12 months yet.",
        "Must I have worked here for 12 months?",
        "If I had worked 12 months, I would apply.",
        "I am sorry to tell you that I have not in fact\r\nworked here for 12 months.",
        "I have not worked for Dr. Ito for 12 months.",
    ],
)
def test_hedged_value_needs_certainty_check(decide, text):
    llm = ScriptedExtractionModel({"months": 12}, answers={"": "12 months"}, certain=False)
    assert "months" in decide(LEAVE, {"manager": False}, text=text, llm=llm).missing


def test_question_in_text_is_not_evidence(decide):
    llm = ScriptedExtractionModel(
        answers={"": ("yes", "Did my parcel arrive damaged?", "yes")}, certain=False
    )
    assert decide(DAMAGED, text="Did my parcel arrive damaged?", llm=llm).missing == ["damaged"]


BAGS = '[{ kg = "number", cm = "number" }]'
BAG_LIST_TEXT = "My bags:\n1. 20 kg, 60 cm\n2. 20 kg, 60 cm\n3. 7 kg, 40 cm\nThe ticket was $99."
ALL_BAGS = [(20, 60), (20, 60), (7, 40)]


@pytest.mark.parametrize(
    ("text", "copied", "expected"),
    [
        (BAG_LIST_TEXT, ALL_BAGS, ALL_BAGS),
        (BAG_LIST_TEXT, ALL_BAGS[1:], ALL_BAGS),
        (BAG_LIST_TEXT, ALL_BAGS[:2], []),
        (BAG_LIST_TEXT, [*ALL_BAGS, ALL_BAGS[2]], ALL_BAGS),
        (BAG_LIST_TEXT, [(20, 60), (20, 40), (7, 60)], []),
        (BAG_LIST_TEXT, [(60, 20), (20, 60), (7, 50)], []),
        (BAG_LIST_TEXT, [(20, 60), (20, 60), (7, None)], []),
        (BAG_LIST_TEXT, [], []),
        (BAG_LIST_TEXT.replace("\nThe", "\n4. a guitar\nThe"), ALL_BAGS, []),
        ("I have 2 bags: one of 20 kg and 60 cm, and one of 7 kg and 40 cm.", ALL_BAGS[1:], ALL_BAGS[1:]),
        ("I have two bags of 20 kg and 60 cm each.", ALL_BAGS[:1], []),
        ("My bags: 20 kg and 60 cm (x2).", ALL_BAGS[:1], []),
        ("One is 20 kg and 60 cm. The other weighs 7 kg.", ALL_BAGS[:1], []),
    ],
)
def test_miscopied_list_is_corrected_or_unknown(decide, text, copied, expected):
    bags = [{"kg": kg, "cm": cm} for kg, cm in copied]
    llm = ScriptedExtractionModel(lambda prompt: {"bags": bags if text in prompt else None})
    decision = decide(build_rulebook("bags", bags=BAGS), text=text, llm=llm)
    assert [(bag["kg"], bag["cm"]) for bag in decision.values.get("result", ())] == expected


def test_skipped_line_is_extracted_separately(decide):
    big, small = {"kg": 20, "cm": 60}, {"kg": 7, "cm": 40}
    llm = ScriptedExtractionModel(lambda prompt: {"bags": [big, big] if BAG_LIST_TEXT in prompt else [small]})
    assert decide(build_rulebook("bags", bags=BAGS), text=BAG_LIST_TEXT, llm=llm).values == {
        "result": [big, big, small]
    }
    assert [prompt.rpartition("Text: ")[2] for prompt in llm.prompts] == [BAG_LIST_TEXT, "3. 7 kg, 40 cm"]


def test_boolean_item_field_is_classified_from_own_passage(decide):
    toml = build_rulebook(
        "sum(i.price for i in items if i.broken)", items='[{ price = "number", broken = "boolean" }]'
    )
    answers = {"lamp": ("yes", "it is broken", "yes"), "rug": ("no", "it is not broken", "no")}
    llm = ScriptedExtractionModel({"items": [{"price": 30}, {"price": 80}]}, answers=answers)
    decision = decide(toml, text="- a lamp for $30, it is broken\n- a rug for $80, it is not broken", llm=llm)
    assert (decision.values, decision.judged) == ({"result": 30}, ["items"])


def test_metric_trip_is_extracted_in_one_call():
    text = (
        "I'm flying Main Cabin class from Boston to Paris. My ticket cost $700. I have a rucksack "
        "(50x30x20 cm, 6 kg) and a trunk (80 x 50 x 30 cm, 24 kg)."
    )
    sizes = [(50, 30, 20, 6), (80, 50, 30, 24)]
    items = [dict(zip(("length", "width", "height", "pounds"), size, strict=True)) for size in sizes]
    llm = ScriptedExtractionModel(
        {"ticket": 700, "origin": "Boston", "destination": "Paris", "cabin": "Main Cabin", "items": items}
    )
    decision = asyncio.run(Rulebook.load(BAGGAGE_PATH).decide(text, llm=llm))
    assert (decision.values, len(llm.prompts)) == ({"total": 730}, 1)


@pytest.mark.parametrize(
    ("replies", "certain", "expected"),
    [
        (("yes", "the box was crushed", "yes"), True, True),
        (("yes", "the box was crushed", "yes"), False, None),
        (("yes", "the box was crushed", "no"), True, None),
        (("not stated", "the box was crushed", "yes"), True, None),
        (("yes", "the parcel arrived damaged", "yes"), True, None),
        (("yes", "", "yes"), True, None),
    ],
)
def test_judged_fact_needs_agreement_and_real_quote(decide, replies, certain, expected):
    llm = ScriptedExtractionModel(answers={"damaged": replies}, certain=certain)
    decision = decide(DAMAGED, text="It came today. Sadly the box was crushed.", llm=llm)
    assert decision.values.get("result") == expected
    assert expected is None or decision.facts["damaged"].quote == "Sadly the box was crushed."


@pytest.mark.parametrize(
    "reply", ["", "No idea.", '{"months": 1', '{"months": {"a": []}}', '{"months": NaN}']
)
def test_unusable_reply_leaves_facts_missing(decide, reply):
    decision = decide(LEAVE, {"manager": False}, text=LETTER, llm=ScriptedExtractionModel(reply))
    assert decision.missing == ["months", "hours", "reason"]


def test_object_with_generate_method_can_extract(decide):
    class MinimalGenerator:
        async def generate(self, prompt):
            return f"```json\n{json.dumps({'months': 3})}\n```"

    decision = decide(
        LEAVE, {"manager": False}, text="I have worked here for 3 months.", llm=MinimalGenerator()
    )
    assert decision.values == {"qualifies": False}
