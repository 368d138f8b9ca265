"""Resuming a run from its events: idempotency keys, interrupted calls, and exceptions from the host."""

import threading

import pytest

from neuron_core import (
    Engine,
    Evaluator,
    NeuroPlanner,
    Rejection,
    SymbolicPlanner,
    ToolStep,
    UsageError,
    idempotency_key,
    tool,
)
from tests.support.engine_runs import RecordingHost, ScriptedPlanner, run_engine
from tests.support.scripted_model import ScriptedModel, make_error_reply, make_tool_call_reply


class SuspendRun(BaseException):
    """A control-flow exception like the one with which a host suspends a run."""


def make_pay_tool(keys, **options):
    """Return a tool named `pay` that appends each call's idempotency key to `keys`."""

    def pay(amount: int) -> int:
        keys.append(idempotency_key())
        return amount

    return tool(pay, **options)


def truncate_history(run, event_type):
    """Return the history that `run` would have if it had crashed after its first event of `event_type`."""
    return run.events[: [event.type for event in run.events].index(event_type) + 1]


def test_run_resumed_after_any_event_repeats_no_finished_call():
    script = [
        make_tool_call_reply(("pay", {})),
        make_tool_call_reply(("pay", {"amount": 1}), ("pay", {"amount": 2})),
        "",
        "Paid.",
    ]
    keys = []

    def choose_reply(request):
        return script[sum(message["role"] == "assistant" for message in request["messages"])]

    with ScriptedModel(choose_reply) as server:
        engine = Engine(NeuroPlanner(server.create_model()), [make_pay_tool(keys)])
        complete_run = run_engine(engine)
        requests, first_keys = list(server.requests), list(keys)
        assert (complete_run.envelope.output, len(requests), len(set(keys))) == ({"text": "Paid."}, 4, 2)
        for event_count in range(len(complete_run.events) + 1):
            server.requests.clear()
            keys.clear()
            resumed = RecordingHost(complete_run.events[:event_count])
            proposal_count, result_count = (
                len(resumed.get_event_data("proposed")),
                len(resumed.get_event_data("tool_result")),
            )
            assert resumed.run_engine(engine).envelope == complete_run.envelope
            assert (server.requests, keys) == (requests[proposal_count:], first_keys[result_count:])
            assert len(resumed.get_event_data("finished")) == 1


def test_idempotency_key_differs_between_runs_and_between_polls():
    keys = []
    engine = Engine(ScriptedPlanner(*[ToolStep("pay", {"amount": 1})] * 2), [make_pay_tool(keys, polls=True)])
    run_engine(engine, run_id="one")
    run_engine(engine, run_id="two")
    assert len(set(keys)) == 4
    with pytest.raises(UsageError, match="only inside a tool"):
        idempotency_key()


def test_failed_run_resumes_with_the_failed_call_under_the_same_key():
    keys, lookups = [], []

    def get_invoice() -> dict:
        lookups.append(True)
        return {"amount": 5}

    def pay(amount: int) -> int:
        keys.append(idempotency_key())
        return amount // (len(keys) - 1)

    engine = Engine(SymbolicPlanner([{"tool": "pay"}], call="get_invoice"), [get_invoice, pay], max_steps=3)
    run = run_engine(engine)
    assert run.envelope.stop_reason == "tool_error"
    assert run.run_engine(engine).envelope.output == {"result": 5}
    assert (lookups, keys) == ([True], [keys[0]] * 2)


def test_interrupted_unsafe_tool_runs_again_only_when_the_host_allows_it():
    class ApprovingHost(RecordingHost):
        async def before_tool(self, tool, call, interrupted):
            self.last_request = (call.id, call.arguments, interrupted)

    keys = []
    engine = Engine(SymbolicPlanner([{"tool": "pay"}]), [make_pay_tool(keys, repeatable=False)])
    history = truncate_history(run_engine(engine, {"amount": 1}), "tool_started")
    stopped = RecordingHost(history).run_engine(engine, {"amount": 1})
    assert (stopped.envelope.stop_reason, len(keys)) == ("unsafe_to_repeat", 1)
    allowed = ApprovingHost(stopped.events).run_engine(engine, {"amount": 1})
    assert (allowed.last_request, allowed.envelope.status) == (("1.1", {"amount": 1}, True), "completed")
    assert keys == [keys[0]] * 2


def test_timed_out_unsafe_tool_is_not_repeated():
    release = threading.Event()
    hanging_tool = tool(lambda: release.wait(), name="pay", repeatable=False)
    run = run_engine(
        Engine(ScriptedPlanner(ToolStep("pay"), ToolStep("pay")), [hanging_tool], tool_timeout_seconds=0.05)
    )
    release.set()
    assert (run.started_tools, run.envelope.stop_reason) == (["pay"], "unsafe_to_repeat")


def test_fatal_rejection_survives_crash_but_not_retry():
    def reject_first_payment(step, state):
        return Rejection("alarm", "Stop.", fatal=True) if step.arguments.get("amount") == 1 else None

    with ScriptedModel(
        [make_tool_call_reply(("pay", {"amount": 1}), ("pay", {"amount": 2})), "Paid."]
    ) as server:
        engine = Engine(
            NeuroPlanner(server.create_model()),
            [make_pay_tool([])],
            Evaluator.standard(extra=[reject_first_payment]),
        )
        resumed = RecordingHost(truncate_history(run_engine(engine), "rejected")).run_engine(engine)
        assert (resumed.started_tools, resumed.envelope.stop_reason) == ([], "alarm")
        assert (resumed.run_engine(engine).started_tools, resumed.envelope.status) == (["pay"], "completed")


def test_host_can_deny_a_call():
    class DenyingHost(RecordingHost):
        async def before_tool(self, tool, call, interrupted):
            return "Ann said no."

    run = DenyingHost().run_engine(
        Engine(ScriptedPlanner(ToolStep("pay", {"amount": 1})), [make_pay_tool([])])
    )
    assert (run.started_tools, run.rejection_codes) == ([], ["denied"])


@pytest.mark.parametrize("is_async", [False, True])
def test_control_flow_exception_propagates_from_tool(is_async):
    def suspend_sync() -> None:
        raise SuspendRun

    async def suspend_async() -> None:
        raise SuspendRun

    with pytest.raises(SuspendRun):
        run_engine(
            Engine(
                SymbolicPlanner(call="suspend"),
                [tool(suspend_async if is_async else suspend_sync, name="suspend")],
            )
        )


def test_host_timeout_error_is_not_run_timeout():
    class FailingHost(RecordingHost):
        async def record(self, event):
            raise TimeoutError("the store is down")

    with pytest.raises(TimeoutError, match="store"):
        FailingHost().run_engine(Engine(ScriptedPlanner()))


def test_retries_are_counted_across_suspensions():
    class SuspendingHost(RecordingHost):
        async def wait_before_retry(self, seconds):
            raise SuspendRun

    host = SuspendingHost()
    with ScriptedModel([make_error_reply(503)]) as server:
        engine = Engine(NeuroPlanner(server.create_model()), max_model_retries=2)
        for _ in range(2):
            with pytest.raises(SuspendRun):
                host.run_engine(engine)
        assert (host.run_engine(engine).envelope.stop_reason, len(server.requests)) == ("model_error", 3)
        server.script = ["Back."]
        assert host.run_engine(engine).envelope.output == {"text": "Back."}
