"""Tests of `TestClient`, used as a user's own tests would use it."""

import asyncio
import importlib
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest

from neuron_core import UsageError
from neuron_core.models import ModelError
from synapse_workers import InvalidInput, UnknownRun
from synapse_workers.testing import ScriptMismatch, TestClient

PAYMENT_WORKFLOW = """
    input = { text = "string" }
    routes = ["extract -> pay", "pay -> complete", "pay -> chase [when=timeout]", "chase -> complete"]
    [roles.extract]
    prompt = "Read the invoice."
    output = { total = "number" }
    [roles.pay]
    call = "bank:pay"
    approval = { when = "total > 100", timeout = "3d" }
    backoff = "1m"
    [roles.chase]
    call = "bank:chase"
"""
SUPPORT_WORKFLOW = """
    routes = ["help -> complete"]
    [roles.help]
    prompt = "Help."
    tools = ["bank:refund", "calculate"]
    policies = [{ tool = "refund", require = "amount <= 50" }]
    fallback = "bank:chase"
"""
BANK_MODULE = """
    def pay(payload):
        return {"paid": payload["total"]}
    def chase(payload):
        return {"chased": True}
    def refund(amount: int):
        raise RuntimeError("the real bank")
"""


@pytest.fixture
def payment_workflow(write_project):
    return write_project(PAYMENT_WORKFLOW, bank=BANK_MODULE)


@pytest.fixture
def support_workflow(write_project):
    return write_project(SUPPORT_WORKFLOW, name="helping", bank=BANK_MODULE)


def make_client(*totals, **options):
    """Return a `TestClient` whose `extract` role replies with each of `totals` in turn."""
    return TestClient(replies={"extract": [{"total": total} for total in totals]}, **options)


def test_submit_finishes_run_and_ignores_environment(payment_workflow, monkeypatch):
    monkeypatch.setenv("SYNAPSE_REDIS_URL", "not an address")
    with make_client(20) as client:
        run = client.get(client.submit(payment_workflow, {"text": "Bill"}))
        assert (run.status, run.output) == ("completed", {"paid": 20})
        assert "Bill" in client.requests["extract"][0].messages[-1].text
        assert [event.type for event in client.events(run.run_id)][-1] == "run_completed"
        assert any(key[:3] == ("step_seconds", "flow", "pay") for key in client.get_counters())
        assert client.status().runs["completed"] == 1
        with pytest.raises(InvalidInput):
            client.submit(payment_workflow, {})


def test_deadline_fires_on_time_and_not_before(payment_workflow):
    with make_client(120, 130) as client:
        late, approved = (client.submit(payment_workflow, {"text": ""}) for _ in range(2))
        client.advance("2d 23h 59m 59s")
        assert [run.run_id for run in client.runs("waiting")] == [approved, late]
        client.approve(approved)
        assert client.get(approved).output == {"paid": 130}
        client.advance(timedelta(hours=5))
        run = client.get(late)
        assert run.output == {"chased": True}
        assert run.ended - run.created == pytest.approx(3 * 86400, abs=0.01)


def test_run_expires_by_simulated_clock(write_project):
    payment_workflow = write_project('retention = "7d"' + PAYMENT_WORKFLOW, bank=BANK_MODULE)
    with make_client(1, now=datetime(2020, 1, 1, tzinfo=UTC)) as client:
        run_id = client.submit(payment_workflow, {"text": ""})
        client.advance("6d")
        assert client.get(run_id).status == "completed"
        assert client.now == datetime(2020, 1, 7, tzinfo=UTC)
        client.advance("2d")
        with pytest.raises(UnknownRun):
            client.get(run_id)


def test_wait_advances_clock_through_retries(payment_workflow):
    pay = Mock(side_effect=[OSError("down"), OSError("down"), {"paid": "at last"}])
    with make_client(1, 500, calls={"pay": pay}) as client:
        run_id = client.submit(payment_workflow, {"text": ""})
        assert pay.call_count == 1
        run = client.wait(run_id)
        assert (run.output, round(run.ended - run.created)) == ({"paid": "at last"}, 180)
        pay.assert_called_with({"total": 1})
        with pytest.raises(TimeoutError, match="still waiting after 60 s"):
            client.wait(client.submit(payment_workflow, {"text": ""}), timeout=60)


def test_monkeypatch_takes_effect_immediately(payment_workflow, monkeypatch):
    with make_client(1, 2) as client:
        assert client.wait(client.submit(payment_workflow, {"text": ""})).output == {"paid": 1}
        monkeypatch.setattr("bank.pay", lambda payload: {"patched": True})
        assert client.wait(client.submit(payment_workflow, {"text": ""})).output == {"patched": True}


def test_monkeypatch_reaches_module_imported_from_package(payment_workflow, monkeypatch):
    monkeypatch.syspath_prepend(payment_workflow.parent.parent)
    monkeypatch.setattr(
        importlib.import_module(f"{payment_workflow.parent.name}.bank"), "pay", lambda _: {"patched": 1}
    )
    with make_client(1) as client:
        assert client.wait(client.submit(payment_workflow, {"text": ""})).output == {"patched": 1}


@pytest.mark.parametrize("method", ["calls", "monkeypatch"])
def test_stubbed_tool_keeps_name_and_policy(support_workflow, method, monkeypatch):
    refunds = []

    def fake_refund(amount):
        refunds.append(amount)
        return "sent"

    if method == "monkeypatch":
        monkeypatch.setattr("bank.refund", fake_refund)
    replies = {"helping.help": [["refund", {"amount": 80}], ["refund", {"amount": 50}], "Done."]}
    with TestClient(
        replies=replies, calls={"help.refund": fake_refund} if method == "calls" else {}
    ) as client:
        assert client.wait(client.submit(support_workflow)).output == {"text": "Done."}
    assert refunds == [50]


def test_built_in_tool_can_be_stubbed(support_workflow):
    replies = {"help": [["calculate", {"expression": "1 + 1"}], "Three."]}
    with TestClient(replies=replies, calls={"help.calculate": lambda expression: 3}) as client:
        client.submit(support_workflow)
        assert client.requests["help"][1].messages[-1].text == "3"


def test_stubbed_function_need_not_be_importable(write_project):
    with make_client(1, calls={"pay": lambda payload: {"ok": True}}) as client:
        assert client.wait(client.submit(write_project(PAYMENT_WORKFLOW), {"text": ""})).output == {
            "ok": True
        }


def test_missing_reply_raises_despite_fallback(support_workflow):
    with TestClient(replies={"help": [["refund", {"amount": 80}]]}) as client:
        with pytest.raises(ScriptMismatch, match=r'"help" needs reply 2.*Rejected'):
            client.submit(support_workflow)
        assert len(client.runs()) == 1


def test_scripted_model_error_reaches_fallback(support_workflow):
    with TestClient(replies={"help": [ModelError("down")]}) as client:
        assert client.wait(client.submit(support_workflow)).output == {"chased": True}


@pytest.mark.parametrize(
    ("script", "expected_message"),
    [
        ({"replies": {"extract": [{"total": 1}, {"total": 2}]}}, "1 left over"),
        ({"replies": {"extract": [{"total": 1}], "extrct": []}}, 'names no role. Did you mean "extract"'),
        ({"replies": {"extract": [{"total": 1}]}, "calls": {"pya": print}}, 'Did you mean "pay"'),
    ],
)
def test_unused_script_entry_raises_on_close(payment_workflow, script, expected_message):
    with pytest.raises(ScriptMismatch, match=expected_message), TestClient(**script) as client:
        client.submit(payment_workflow, {"text": ""})


def test_unused_reply_does_not_mask_test_failure(payment_workflow):
    with pytest.raises(KeyError) as caught, make_client(1, 2) as client:
        client.get(client.submit(payment_workflow, {"text": ""})).output["nothing"]
    assert "left over" in caught.value.__notes__[0]


@pytest.mark.parametrize("script", [{"replies": {"a": "hi"}}, {"replies": {"a": [3]}}, {"calls": {"a": {}}}])
def test_malformed_script_is_rejected_immediately(script):
    with pytest.raises(UsageError, match=r'\["a"\]'):
        TestClient(**script)


def test_client_works_inside_event_loop_and_role_function(payment_workflow):
    async def run_workflow():
        with make_client(1, calls={"pay": lambda payload: {"open": len(client.runs("running"))}}) as client:
            return client.wait(client.submit(payment_workflow, {"text": ""})).output

    assert asyncio.run(run_workflow()) == {"open": 1}


def test_schedule_starts_runs_as_clock_advances(write_project):
    nightly = 'schedule = "0 6 * * *"\nroutes = ["a -> complete"]\n[roles.a]\ncall = "bank:chase"'
    workflow = write_project(nightly, bank=BANK_MODULE)
    with TestClient(now=datetime(2030, 1, 1, tzinfo=UTC)) as client:
        client.start_worker(workflow, beat=True)
        ended_runs = client.watch(workflow)
        client.advance("3d")
        assert [datetime.fromtimestamp(run.created, UTC).strftime("%d %H:%M") for run in ended_runs] == [
            "01 06:00",
            "02 06:00",
            "03 06:00",
        ]


def test_retry_does_not_count_as_new_visit(write_project):
    workflow = write_project(
        'routes = ["a -> complete"]\nroles.a = { call = "x:y", max_visits = 1, retries = 0 }'
    )
    with TestClient(calls={"a": Mock(side_effect=[OSError("down"), {"ok": True}])}) as client:
        client.retry(run_id := client.submit(workflow))
        assert client.get(run_id).output == {"ok": True}


@pytest.mark.parametrize(
    ("role_key", "reported_tokens", "is_too_long"),
    [
        ("", None, True),
        ("context_tokens = 32000", None, False),
        ("", 32000, False),
        ("context_tokens = 32000", 4096, True),
    ],
)
def test_context_window_is_that_of_a_worker(write_project, role_key, reported_tokens, is_too_long):
    file = write_project(f'routes = ["read -> complete"]\n[roles.read]\nprompt = "Read."\n{role_key}')
    replies = {"read": [] if is_too_long else ["Done."]}
    with TestClient(replies=replies, context_tokens=reported_tokens) as client:
        run = client.get(client.submit(file, {"text": "word " * 8000}))
    assert ("context window holds 4,096" in str(run.error)) == is_too_long
    assert run.status == ("failed" if is_too_long else "completed")
