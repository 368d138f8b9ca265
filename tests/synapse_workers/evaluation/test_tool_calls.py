"""Grading of tool-call tasks in the guarded and unguarded variants."""

import asyncio

import pytest
from pydantic import ValidationError

from neuron_core.models import ModelError
from synapse_workers.evaluation.tool_calls import ToolTask, grade_guarded, grade_unguarded
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_tool_call_reply

BOOK_TOOL = {
    "name": "book",
    "description": "Book a table.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "guests": {"type": "number"},
            "outside": {"type": "boolean"},
            "hours": {"type": "object"},
        },
        "required": ["city", "guests"],
    },
}
ACCEPTED_VALUES = {
    "city": ["San Remo"],
    "guests": [2],
    "outside": [True, ""],
    "hours": [{"from": [7, 19]}, ""],
}
CORRECT_ARGUMENTS = {"city": "San Remo", "guests": 2}


def build_task(**overrides):
    record = {
        "question": "A table for two in San Remo.",
        "tools": [{"type": "function", "function": BOOK_TOOL}],
    }
    return ToolTask.model_validate({**record, "accepted": [{"book": ACCEPTED_VALUES}], **overrides})


def grade_script(grade_variant, script, **overrides):
    """Grade a model that replies with `script`, and return the verdict and the requests that it received."""
    with ScriptedModel(script) as server:
        return asyncio.run(grade_variant(build_task(**overrides), server.create_model())), server.requests


@pytest.mark.parametrize(
    ("arguments", "grade", "invalid_count"),
    [
        ({"city": "san remo", "guests": 2.0}, "right", 0),
        ({**CORRECT_ARGUMENTS, "outside": True, "hours": {"from": 19}}, "right", 0),
        ({**CORRECT_ARGUMENTS, "guests": 3}, "wrong", 0),
        ({**CORRECT_ARGUMENTS, "outside": False}, "wrong", 0),
        ({**CORRECT_ARGUMENTS, "hours": {}}, "wrong", 0),
        ({**CORRECT_ARGUMENTS, "guests": "2"}, "wrong", 1),
        ({**CORRECT_ARGUMENTS, "wine": "red"}, "wrong", 1),
        ({"city": "San Remo"}, "wrong", 1),
    ],
)
def test_call_is_graded_against_accepted_values(arguments, grade, invalid_count):
    verdict, (request,) = grade_script(grade_unguarded, [{"name": "book", "arguments": arguments}])
    assert (verdict.grade, verdict.invalid_calls) == (grade, invalid_count)
    assert "Book a table." in request["messages"][0]["content"]
    assert not {"tools", "response_format"} & request.keys()


def test_guarded_variant_corrects_invalid_call_and_stops_at_first_executed_call():
    verdict, requests = grade_script(
        grade_guarded,
        [
            make_tool_call_reply(("book", {"city": "San Remo"})),
            make_tool_call_reply(("book", CORRECT_ARGUMENTS)),
        ],
    )
    assert (verdict.grade, verdict.invalid_calls, len(requests)) == ("right", 0, 2)


def test_uncorrected_invalid_call_is_abstention():
    verdict, _ = grade_script(grade_guarded, [make_tool_call_reply(("book", {}))])
    assert (verdict.grade, verdict.invalid_calls, "tool_schema_error" in verdict.answer) == (
        "abstained",
        0,
        True,
    )


def test_task_accepts_numbers_as_text_and_null_description():
    overrides = {
        "tools": [{**BOOK_TOOL, "description": None}],
        "accepted": [{"book": {**ACCEPTED_VALUES, "guests": ["2"]}}],
    }
    assert (
        grade_script(grade_guarded, [make_tool_call_reply(("book", CORRECT_ARGUMENTS))], **overrides)[0].grade
        == "right"
    )


def test_calls_match_in_any_order():
    accepted = [{"book": ACCEPTED_VALUES}, {"book": {**ACCEPTED_VALUES, "guests": [4]}}]
    two_calls = make_tool_call_reply(
        ("book", {**CORRECT_ARGUMENTS, "guests": 4}), ("book", CORRECT_ARGUMENTS)
    )
    assert grade_script(grade_guarded, [two_calls], accepted=accepted)[0].grade == "right"
    assert grade_script(grade_guarded, [two_calls])[0].grade == "wrong"


@pytest.mark.parametrize("grade_variant", [grade_guarded, grade_unguarded])
def test_no_call_is_right_only_if_none_is_expected(grade_variant):
    assert grade_script(grade_variant, ["Ring them."])[0].grade == "abstained"
    assert grade_script(grade_variant, ["Ring them."], accepted=[])[0].grade == "right"
    assert grade_script(grade_variant, [""], accepted=[])[0].grade == "abstained"


@pytest.mark.parametrize("grade_variant", [grade_guarded, grade_unguarded])
def test_model_error_is_not_graded(grade_variant):
    with pytest.raises(ModelError):
        grade_script(grade_variant, [make_error_reply(401)])


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ({"accepted": [{"cook": {}}]}, "not one of its tools"),
        ({"tools": [BOOK_TOOL, BOOK_TOOL]}, "same name"),
        ({"tools": [{**BOOK_TOOL, "parameters": {"type": "dict"}}]}, "not JSON Schema"),
    ],
)
def test_ungradable_task_is_rejected(overrides, expected_text):
    with pytest.raises(ValidationError, match=expected_text):
        build_task(**overrides)
