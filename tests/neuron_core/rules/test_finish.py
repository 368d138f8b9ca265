"""`FinishRule`, and how it and `PolicyRule` narrow the tools and answers that a model is offered."""

import pytest

from neuron_core import (
    CompletionStep,
    Engine,
    Evaluator,
    FinishRule,
    NeuroPlanner,
    PolicyRule,
    ToolResult,
    ToolStep,
    tool,
)
from tests.support.engine_runs import (
    PAGES_WITHOUT_NATIVE_TOOLS,
    RecordingHost,
    ScriptedPlanner,
    get_offered_tools,
    get_reply_choices,
    run_engine,
    run_with_scripted_model,
)
from tests.support.scripted_model import ScriptedModel, make_tool_call_reply

OUTPUT_SCHEMA = {
    "type": "object",
    "properties": {"verdict": {"enum": ["refunded", "declined"]}},
    "required": ["verdict"],
}
VERDICT_MATCHES_CALLS = "(verdict == 'refunded') == (calls.refund == 1)"
REFUNDED, DECLINED = {"verdict": "refunded"}, {"verdict": "declined"}


def lookup_order(order: str) -> dict:
    return {"age_days": 90 if order == "old" else 3}


@tool(repeatable=False)
def refund(order: str) -> dict:
    return {"receipt": "R-1"}


def notify() -> str:
    return "sent"


def run_refund_agent(script, *rules, tools=(lookup_order, refund), output=OUTPUT_SCHEMA, **options):
    """Run a scripted model under a refund policy and `rules`, with `output` as its output schema."""
    policy = PolicyRule("refund", after=["lookup_order"], require="results.lookup_order.age_days <= 30")
    evaluator = Evaluator.standard([policy, *rules])
    return run_with_scripted_model(
        script, tools, evaluator=evaluator, planner={"output_schema": output}, **options
    )


def make_lookup_reply(order="new"):
    return make_tool_call_reply(("lookup_order", {"order": order}))


def make_refund_reply(order="new"):
    return make_tool_call_reply(("refund", {"order": order}))


def get_tool_choices(run):
    """Return the offered tools and the `tool_choice` of each request in `run`."""
    return [(get_offered_tools(request), request.get("tool_choice")) for request in run.requests]


def test_tool_is_offered_after_its_prerequisite():
    assert get_tool_choices(run_refund_agent([make_lookup_reply(), DECLINED])) == [
        (["lookup_order"], None),
        (["lookup_order", "refund"], None),
    ]


def test_unapprovable_tool_is_not_offered():
    run = run_refund_agent([make_lookup_reply("old"), make_refund_reply("old"), DECLINED])
    assert (get_offered_tools(run.requests[1]), run.started_tools) == (["lookup_order"], ["lookup_order"])
    assert "results.lookup_order.age_days is 90" in run.get_event_data("rejected")[0]["reason"]


def test_early_call_forces_its_prerequisite():
    run = run_refund_agent(
        [make_refund_reply(), make_lookup_reply(), DECLINED], tools=[notify, lookup_order, refund]
    )
    assert get_tool_choices(run)[:2] == [(["notify", "lookup_order"], None), (["lookup_order"], "required")]


def test_unsafe_prerequisite_is_not_forced():
    rule = PolicyRule("notify", after=["refund"])
    run = run_refund_agent(
        [make_lookup_reply(), make_tool_call_reply(("notify", {})), DECLINED],
        rule,
        tools=[lookup_order, refund, notify],
    )
    assert get_tool_choices(run)[2] == (["lookup_order", "refund"], None)


def test_answer_requires_prerequisite_tools():
    run = run_refund_agent([DECLINED, make_lookup_reply(), DECLINED], FinishRule(after=["lookup_order"]))
    assert [choice for _, choice in get_tool_choices(run)] == ["required", "required", None]
    assert (run.rejection_codes, run.envelope.output) == (["finish_violation"], DECLINED)


def test_reply_schema_excludes_early_answer():
    call = {"name": "lookup_order", "arguments": {"order": "new"}}
    run = run_refund_agent(
        [call, {"done": True, "answer": DECLINED}],
        FinishRule(after="lookup_order"),
        pages=PAGES_WITHOUT_NATIVE_TOOLS,
    )
    assert [get_reply_choices(request) for request in run.requests] == [
        ["lookup_order"],
        ["answer", "lookup_order", "refund"],
    ]


def test_claimed_call_is_forced():
    run = run_refund_agent(
        [make_lookup_reply(), REFUNDED, make_refund_reply(), REFUNDED],
        FinishRule(require=VERDICT_MATCHES_CALLS),
    )
    assert get_tool_choices(run)[2] == (["refund"], "required")
    assert (run.started_tools, run.envelope.output) == (["lookup_order", "refund"], REFUNDED)


def test_unsatisfiable_claim_narrows_output_schema():
    run = run_refund_agent(
        [make_lookup_reply("old"), REFUNDED, DECLINED], FinishRule(require=VERDICT_MATCHES_CALLS)
    )
    schema = run.requests[2]["response_format"]["json_schema"]["schema"]
    assert (schema["properties"]["verdict"]["enum"], run.envelope.output) == (["declined"], DECLINED)
    assert OUTPUT_SCHEMA["properties"]["verdict"]["enum"] == ["refunded", "declined"]


def test_claimed_call_violating_policy_narrows_output_schema():
    rules = FinishRule(require=VERDICT_MATCHES_CALLS), PolicyRule("refund", grounded=["order"])
    run = run_refund_agent([make_lookup_reply(), REFUNDED, make_refund_reply("made-up"), DECLINED], *rules)
    schema = run.requests[3]["response_format"]["json_schema"]["schema"]
    assert (schema["properties"]["verdict"]["enum"], run.started_tools) == (["declined"], ["lookup_order"])


@pytest.mark.parametrize(
    ("require", "expected_enum"),
    [
        ("n == calls.lookup_order", [1]),
        ("results.lookup_order.age_days == n", [90]),
        (
            "(verdict == 'refunded' and calls.refund == 1 and n == 5) or (verdict == 'declined' and n == 0)",
            [0],
        ),
        ("n == 0 or n == 5", [0, 5]),
        ("n >= 2 and n <= 100", None),
        ("n <= results.lookup_order.age_days", None),
        ("n == 0 or n < results.lookup_order.age_days", None),
        ("n == results.lookup_order.age_days + 1", None),
    ],
)
def test_number_is_narrowed_only_by_an_equation(require, expected_enum):
    output = {**OUTPUT_SCHEMA, "properties": {**OUTPUT_SCHEMA["properties"], "n": {"type": "integer"}}}
    run = run_refund_agent(
        [make_lookup_reply("old"), {**DECLINED, "n": 400}], FinishRule(require=require), output=output
    )
    schema = run.requests[2]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["n"].get("enum") == expected_enum


@pytest.mark.parametrize("placeholder", ["", "none"])
def test_string_is_narrowed_to_placeholder_constant(placeholder):
    output = {**OUTPUT_SCHEMA, "properties": {**OUTPUT_SCHEMA["properties"], "receipt": {"type": "string"}}}
    rule = FinishRule(require=f"calls.refund == 1 or receipt == '{placeholder}'")
    run = run_refund_agent([make_lookup_reply("old"), {**DECLINED, "receipt": "R-9"}], rule, output=output)
    schema = run.requests[2]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["receipt"].get("enum") == [placeholder]


@pytest.mark.parametrize(
    "script", [[REFUNDED], [make_lookup_reply(), make_refund_reply(), DECLINED]], ids=["claimed", "denied"]
)
def test_repeated_false_answer_fails_run(script):
    assert run_refund_agent(script, FinishRule(require=VERDICT_MATCHES_CALLS)).envelope.status == "failed"


def get_rejections(rule, *steps, tools=(lookup_order, refund)):
    """Return the rejections of a run that proposes `steps` under `rule`."""
    return run_engine(
        Engine(ScriptedPlanner(*steps), tools, Evaluator.standard([rule]), max_steps=len(steps))
    ).get_event_data("rejected")


def test_output_cannot_shadow_the_facts():
    assert get_rejections(
        FinishRule(require=VERDICT_MATCHES_CALLS), CompletionStep({**REFUNDED, "calls": {"refund": 1}})
    )


def test_second_call_is_required_only_if_output_counts_calls():
    refund_step = ToolStep("refund", {"order": "A"})
    assert (
        get_rejections(FinishRule(require=VERDICT_MATCHES_CALLS), refund_step, CompletionStep(DECLINED))[0][
            "cure"
        ]
        == []
    )
    counting_rule = FinishRule(require="refunds == calls.refund")
    assert get_rejections(counting_rule, refund_step, CompletionStep({"refunds": 2}))[0]["cure"] == ["refund"]


def test_output_must_match_tool_result():
    rule, refund_step = (
        FinishRule(require="receipt == results.refund.receipt"),
        ToolStep("refund", {"order": "A"}),
    )
    assert not get_rejections(rule, refund_step, CompletionStep({"receipt": "R-1"}))
    assert get_rejections(rule, refund_step, CompletionStep({"receipt": "R-2"}))[0]["cure"] == []
    assert get_rejections(rule, CompletionStep({"receipt": "R-1"}))[0]["cure"] == ["refund"]


@pytest.mark.parametrize("output", [REFUNDED, DECLINED])
def test_claim_about_interrupted_call_is_rejected_until_retry(output):
    results = [ToolResult(error="No answer.", metadata={"interrupted": True}), ToolResult("paid")] * 2
    flaky_tool, refund_step = tool(lambda: results.pop(0), name="refund"), ToolStep("refund")
    rule = FinishRule(require=VERDICT_MATCHES_CALLS)
    assert bool(
        get_rejections(rule, refund_step, refund_step, CompletionStep(output), tools=[flaky_tool])
    ) == (output is DECLINED)
    assert (
        "interrupted"
        in get_rejections(rule, refund_step, CompletionStep(output), tools=[flaky_tool])[0]["reason"]
    )


@pytest.mark.parametrize("options", [{"after": ["refnud"]}, {"require": "calls.refnud == 0"}])
def test_misspelled_tool_fails_run_before_any_call(options):
    (rejection,) = get_rejections(FinishRule(**options), ToolStep("refund", {"order": "A"}))
    assert (rejection["fatal"], 'did you mean "refund"' in rejection["reason"]) == (True, True)


def test_resumed_run_still_forces_required_call():

    events = run_refund_agent(
        [make_lookup_reply(), REFUNDED, make_refund_reply(), REFUNDED],
        FinishRule(require=VERDICT_MATCHES_CALLS),
    ).events
    event_count = next(index for index, event in enumerate(events) if event.type == "rejected") + 1
    with ScriptedModel([make_refund_reply(), REFUNDED]) as server:
        planner = NeuroPlanner(server.create_model(), output_schema=OUTPUT_SCHEMA)
        engine = Engine(
            planner, [lookup_order, refund], Evaluator.standard([FinishRule(require=VERDICT_MATCHES_CALLS)])
        )
        assert RecordingHost(events[:event_count]).run_engine(engine).envelope.output == REFUNDED
    assert (get_offered_tools(server.requests[0]), server.requests[0]["tool_choice"]) == (
        ["refund"],
        "required",
    )
