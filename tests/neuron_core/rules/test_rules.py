"""The standard rules, users' own rules, and `PolicyRule` with its provenance check."""

import pytest

from neuron_core import (
    AllowedToolsRule,
    Engine,
    Evaluator,
    PolicyRule,
    Rejection,
    ToolStep,
    tool,
)
from tests.support.engine_runs import ScriptedPlanner, run_engine


def lookup_order(order: str) -> dict:
    if order == "A-0":
        raise LookupError(order)
    return {"order": order, "total": 80, "owner": "ann@example.com"}


def refund(order: str, amount: float = 500, note: str | None = None) -> str:
    return "refunded"


def run_calls(*steps, rules=(), payload=None, tools=(lookup_order, refund)):
    """Run `steps`, each a tool name with its arguments, under the standard rules and `rules`."""
    calls = [ToolStep(name, arguments) for name, arguments in steps]
    return run_engine(
        Engine(ScriptedPlanner(*calls), tools, Evaluator.standard(extra=rules), max_rejections=9), payload
    )


@pytest.mark.parametrize(
    ("arguments", "expected_reason"),
    [
        ({}, '"order" is required but missing'),
        ({"order": 7}, '"order" must be a string, not 7'),
        ({"order": "A", "amount": "5"}, '"amount" must be a number, not "5"'),
        ({"order": "A", "amount": True}, '"amount" must be a number, not true'),
        ({"order": "A", "amout": 5}, '"amout" is not a known field (did you mean "amount"?)'),
        ({"order": "A", "note": 5}, '"note" must be a string or null, not 5'),
    ],
)
def test_schema_error_names_the_field_and_the_tool_does_not_run(arguments, expected_reason):
    run = run_calls(("refund", arguments))
    assert (run.rejection_codes, run.started_tools) == (["tool_schema_error"], [])
    assert expected_reason in run.get_event_data("rejected")[0]["reason"]


def test_repeat_is_redundant_in_any_key_order():
    run = run_calls(
        ("refund", {"order": "A", "amount": 5}),
        ("refund", {"amount": 5.0, "order": "A"}),
        ("refund", {"order": "A", "amount": 6}),
    )
    assert (run.rejection_codes, len(run.started_tools)) == (["redundant_tool_call"], 2)


def test_failed_call_and_polling_tool_may_be_repeated():
    assert len(run_calls(*[("lookup_order", {"order": "A-0"})] * 2).started_tools) == 2
    assert (
        len(run_calls(*[("refund", {"order": "A"})] * 2, tools=[tool(refund, polls=True)]).started_tools) == 2
    )


def test_only_allowed_tools_run():
    steps = ("refund", {"order": "A"}), ("delete", {}), ("lookup_order", {"order": "A"})
    run = run_calls(*steps, rules=[AllowedToolsRule(["lookup_order"])])
    assert (run.rejection_codes, run.started_tools) == (["tool_not_allowed"] * 2, ["lookup_order"])


def test_custom_rule_is_a_function_or_a_class():
    def no_refunds(step, state):
        return "Refunds are closed." if step.name == "refund" else None

    class NoLookups:
        def check(self, step, state):
            return Rejection("closed", "No.", fatal=True) if step.name == "lookup_order" else None

    run = run_calls(
        ("refund", {"order": "A"}), ("lookup_order", {"order": "A"}), rules=[no_refunds, NoLookups]
    )
    assert [rejection["rule"] for rejection in run.get_event_data("rejected")] == ["no_refunds", "NoLookups"]
    assert (run.started_tools, run.envelope.stop_reason) == ([], "closed")


@pytest.mark.parametrize("rule", [lambda step, state: 1 / 0, lambda step, state: False, lambda step: None])
def test_faulty_rule_fails_closed(rule):
    run = run_calls(("refund", {"order": "A"}), rules=[rule])
    assert (run.started_tools, run.envelope.stop_reason) == ([], "rule_error")


def test_policy_limits_an_argument_and_its_default():
    policy = PolicyRule("refund", require="amount <= 100", message="Ask a manager.")
    amounts = {"amount": 100.01}, {}, {"amount": 100}
    run = run_calls(*(("refund", {"order": "A", **amount}) for amount in amounts), rules=[policy])
    assert (run.rejection_codes, run.started_tools) == (["policy_violation"] * 2, ["refund"])
    assert run.get_event_data("rejected")[0]["reason"] == "refund requires amount <= 100. Ask a manager."


def test_policy_waits_for_another_tool_to_succeed():
    refund_call = ("refund", {"order": "A"})
    steps = (
        refund_call,
        ("lookup_order", {"order": "A-0"}),
        refund_call,
        ("lookup_order", {"order": "A"}),
        refund_call,
    )
    run = run_calls(*steps, rules=[PolicyRule("refund", after=["lookup_order"])])
    assert run.started_tools == ["lookup_order", "lookup_order", "refund"]


def test_policy_reads_facts_and_rejects_on_evaluation_error():
    require = "amount <= results.lookup_order.total and calls.refund < input.most"
    refund_calls = [("refund", {"order": "A", "amount": amount}) for amount in (1, 81, 80, 2)]
    steps = refund_calls[0], ("lookup_order", {"order": "A"}), *refund_calls[1:]
    run = run_calls(*steps, rules=[PolicyRule("refund", require=require)], payload={"most": 1})
    assert [data["id"] for data in run.get_event_data("tool_started")] == ["2.1", "4.1"]


def test_arguments_cannot_shadow_what_a_policy_reads():
    def pay(**anything) -> None: ...

    policy = PolicyRule("pay", require="input.trusted")
    run = run_calls(
        ("pay", {"input": {"trusted": True}}), rules=[policy], payload={"trusted": False}, tools=[pay]
    )
    assert run.started_tools == []


@pytest.mark.parametrize(
    "policy",
    [PolicyRule("refnud", require="amount < 1"), PolicyRule("refund", grounded=["ordr"])],
)
def test_misspelled_policy_fails_run(policy):
    run = run_calls(("refund", {"order": "A"}), rules=[policy])
    assert (run.started_tools, "did you mean" in run.envelope.error) == ([], True)


@pytest.mark.parametrize(
    ("value", "is_grounded"),
    [
        *((value, True) for value in ("A-12", "notes.md", "/home/ann", "oslo", 1200.5, 7, "7", ["A-12", 7])),
        *((value, False) for value in ("A-1", "12", 12, "notes", "/home", "home/ann", "/tmp/notes.md")),
        *((value, False) for value in ("", ".", 200.5, 1, True, ["A-12", "B-3"], {"to": "Rome"})),
    ],
)
def test_grounded_argument_must_be_whole_token_of_input(value, is_grounded):
    def use(value) -> None: ...

    payload = {"text": "Order #A-12 to Oslo cost $1,200.50. See /home/ann and notes.md.", "items": [7]}
    run = run_calls(
        ("use", {"value": value}), rules=[PolicyRule("use", grounded=["value"])], payload=payload, tools=[use]
    )
    assert bool(run.started_tools) == is_grounded


def test_result_grounds_a_value_but_an_echo_does_not():
    steps = [("lookup_order", {"order": "Z-9"})]
    steps += [("refund", {"order": order}) for order in ("Z-9", "ann@example.com")]
    run = run_calls(*steps, rules=[PolicyRule("refund", grounded=["order"])])
    assert [data["id"] for data in run.get_event_data("tool_started")] == ["1.1", "3.1"]
