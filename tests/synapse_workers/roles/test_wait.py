"""Tests of waits for signals and timers, with the real ledger scripts and a simulated clock."""

from datetime import UTC, datetime

import pytest

from neuron_core import UsageError
from synapse_workers import FleetFull, InvalidInput, current_run, load_workflow
from synapse_workers.testing import TestClient


def make_wait_workflow(wait, *routes):
    routes = list(routes or ["w -> complete", "w -> complete [when=timeout]"])
    return f"routes = {routes}\n[roles.w]\nwait = {wait}\n"


PAID_WORKFLOW = make_wait_workflow(
    '{ signals = { paid = { amount = "number" } }, key = "order", timeout = "3d", keep = "1h" }'
)
WINDOW_WORKFLOW = make_wait_workflow('{ signals = ["a", "b"], timeout = "10s", starts = true }')


@pytest.fixture
def client():
    with TestClient(now=datetime(2030, 1, 1, tzinfo=UTC)) as client:
        yield client


def test_signal_wakes_wait_whose_key_matches_as_string(client, write_project):
    workflow = write_project(PAID_WORKFLOW)
    matching_run_id, other = (client.submit(workflow, {"order": order}) for order in (1042.0, "01042"))
    (step,) = client.get(matching_run_id).steps
    assert (step.wait.missing, step.wait.key) == (["paid"], "1042")
    assert step.wait.deadline == pytest.approx(client.now.timestamp() + 3 * 86400, abs=1)
    assert client.signal(workflow, "paid", "1042", {"amount": 5}) == matching_run_id
    assert client.get(matching_run_id).output == {"order": 1042, "paid": {"amount": 5}}
    assert (client.get(matching_run_id).steps[0].attempts, client.get(other).status) == (1, "running")


def test_signal_wakes_one_wait_and_duplicate_counts_once(client, write_project):
    workflow = write_project(PAID_WORKFLOW)
    first, second = (client.submit(workflow, {"order": 1}) for _ in range(2))
    assert [client.signal(workflow, "paid", 1, {"amount": 5}, "bank-77") for _ in range(2)] == [first, first]
    assert client.get(second).status == "running"
    assert client.signal("flow", "paid", 1, {"amount": 6}) == second


def test_early_signals_are_buffered_in_order_until_expiry(client, write_project):
    workflow = write_project(PAID_WORKFLOW)
    for amount in (1, 2, 3, 4):
        assert client.signal(workflow, "paid", "a:b", {"amount": amount}) is None
        client.advance("15m")
    (buffered,) = client.status().signals
    assert (buffered.workflow, buffered.name, buffered.key, buffered.count) == ("flow", "paid", "a:b", 3)
    assert buffered.oldest_seconds == pytest.approx(2700, abs=1)
    runs = [client.submit(workflow, {"order": "a:b"}) for _ in range(2)]
    assert [client.get(run).output["paid"]["amount"] for run in runs] == [2, 3]
    client.advance("1h")
    assert client.status().signals == []
    assert client.get(client.submit(workflow, {"order": "a:b"})).status == "running"


def test_discard_deletes_only_selected_signals(client, write_project):
    workflow = load_workflow(write_project(PAID_WORKFLOW))
    for key in [1] * 100 + [10, 2]:
        client.signal(workflow, "paid", key, {"amount": 1})
    assert client.discard_signals(workflow, "paid", 1, idempotency_key="k") == 100
    client.advance("1s")
    client.signal(workflow, "paid", 1, {"amount": 2})
    assert client.discard_signals(workflow, "paid", 1, idempotency_key="k") == 0
    with pytest.raises(UsageError, match="other signals"):
        client.discard_signals(workflow, "paid", 2, idempotency_key="k")
    with pytest.raises(UsageError, match='Did you mean "paid"'):
        client.discard_signals(workflow, "piad", 1)
    assert client.get(client.submit(workflow, {"order": 1})).output["paid"] == {"amount": 2}
    assert client.discard_signals(workflow, "paid", None) == 2
    assert client.status().signals == []


def test_discard_command_requires_key_or_all_keys(fleet):
    workflow = fleet.create_workflow(PAID_WORKFLOW)
    fleet.client.signal(workflow, "paid", 1, {"amount": 1})
    assert fleet.run_command("discard", workflow.path, "paid").returncode == 2
    result = fleet.run_command("discard", workflow.path, "paid", "--all-keys")
    assert (result.stdout, fleet.client.status().signals) == ("Buffered signals discarded: 1\n", [])


def test_full_signal_buffer_rejects_new_signal_and_drops_none(client, write_project):
    workflow = load_workflow(write_project(PAID_WORKFLOW))
    for amount in range(100):
        client.signal(workflow, "paid", 1, {"amount": amount})
    with pytest.raises(FleetFull, match='100 "paid" signals'):
        client.signal(workflow, "paid", 1, {"amount": 100})
    assert client.get(client.submit(workflow, {"order": 1})).output["paid"] == {"amount": 0}


@pytest.mark.parametrize(
    ("name", "key", "data", "message"),
    [
        ("paid", 1, {"amount": "5"}, '"amount" must be a number'),
        ("paid", 1, {"amount": float("nan")}, '"amount"'),
        ("payd", 1, {}, 'Did you mean "paid"'),
        ("paid", "", {"amount": 5}, "1 to 500 characters"),
        ("paid", None, {"amount": 5}, "text or a number"),
    ],
)
def test_invalid_signal_is_rejected_with_reason(client, write_project, name, key, data, message):
    with pytest.raises(UsageError, match=message):
        client.signal(write_project(PAID_WORKFLOW), name, key, data)
    assert client.status().signals == []


def test_timeout_lists_missing_signals_and_retry_waits_only_for_them(client, write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = ["a", "b"], key = "k", timeout = "1h" }', "w -> complete")
    )
    run_id = client.submit(workflow, {"k": 1})
    client.advance("59m")
    client.signal(workflow, "a", 1, 0.5)
    client.advance("1m")
    run = client.get(run_id)
    assert (run.status, run.steps[0].output) == ("failed", {"k": 1, "a": 0.5, "missing": ["b"]})
    assert client.signal(workflow, "b", 1, [2]) is None
    client.retry(run_id)
    assert client.get(run_id).output == {"k": 1, "a": 0.5, "b": [2]}


def test_any_takes_first_buffered_signal_as_outcome(client, write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = ["yes", "no"], key = "k", any = true }', "w -> complete")
    )
    for name in ("no", "yes"):
        client.signal(workflow, name, 1)
    assert [client.get(client.submit(workflow, {"k": 1})).steps[0].outcome for _ in range(2)] == ["no", "yes"]


def test_cancelled_run_consumes_no_signal(client, write_project):
    workflow = write_project(PAID_WORKFLOW)
    client.cancel(client.submit(workflow, {"order": 1}))
    assert client.signal(workflow, "paid", 1, {"amount": 5}) is None


def test_default_signal_key_is_current_run_id(write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = ["back"] }', "call -> w", "w -> complete")
        + '[roles.call]\ncall = "x:y"'
    )
    with TestClient(calls={"call": lambda payload: current_run()._asdict()}) as client:
        run_id = client.submit(workflow)
        run_info = client.get(run_id).steps[0].output
        assert run_info == {"run_id": run_id, "workflow": "flow", "role": "call", "attempt": 1}
        assert client.signal(workflow, "back", run_info["run_id"]) == run_id
    with pytest.raises(UsageError, match="current_run"):
        current_run()


def test_each_fan_out_item_waits_for_own_key(client, write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = ["signed"], key = "item" }') + 'for_each = "people"'
    )
    run_id = client.submit(workflow, {"people": ["x", "y"]})
    for key in "yx":
        client.signal(workflow, "signed", key, key.upper())
    assert [result["signed"] for result in client.get(run_id).output["results"]] == ["X", "Y"]


def test_window_separates_keys_and_keeps_first_signal(client, write_project):
    workflow = write_project(WINDOW_WORKFLOW)
    sent = [("a", "x", 1), ("a", "y", 2), ("a", "x", 3), ("b", "x", 4), ("b", "x", 5)]
    first, other, repeat, last, late = (client.signal(workflow, *signal) for signal in sent)
    assert first == repeat == last and len({first, other, late}) == 3
    assert client.get(first).output == {"key": "x", "a": 1, "b": 4}
    assert [event.data["data"] for event in client.events(first) if event.type == "signal_repeated"] == [3]
    client.advance("10s")
    assert client.get(other).output == {"key": "y", "a": 2, "missing": ["b"]}
    assert client.get(late).output == {"key": "x", "b": 5, "missing": ["a"]}


def test_retry_does_not_join_old_window_with_new_signals(client, write_project):
    workflow = write_project(make_wait_workflow('{ signals = ["a", "b"], starts = true }', "w -> complete"))
    old = client.signal(workflow, "a", "x")
    client.advance("1d")
    client.retry(old)
    assert client.signal(workflow, "b", "x") != old


def test_window_closes_at_deadline_without_sweep(client, write_project):
    workflow = write_project(WINDOW_WORKFLOW)
    first = client.signal(workflow, "a", "x", 1)
    client._fleet.server.advance_clock_to(client._fleet.server.now + 11)
    assert client.signal(load_workflow(workflow), "b", "x", 2) != first
    assert client.get(first).output["missing"] == ["b"]


@pytest.mark.parametrize(
    ("wait", "due", "seconds"),
    [
        ('{ for = "2h" }', None, 7200),
        ('{ until = "due" }', "2030-01-01T03:00:00+01:00", 7200),
        ('{ until = "due" }', "2030-01-02", 86400),
        ('{ until = "due" }', "1999-01-01T00:00:00Z", 0),
    ],
)
def test_timer_passes_payload_through_when_due(client, write_project, wait, due, seconds):
    run = client.wait(client.submit(write_project(make_wait_workflow(wait, "w -> complete")), {"due": due}))
    assert (run.output, run.ended - run.created) == ({"due": due}, pytest.approx(seconds, abs=0.01))


def test_unparsable_until_fails_step(client, write_project):
    run_id = client.submit(
        write_project(make_wait_workflow('{ until = "due" }', "w -> complete")), {"due": "Friday"}
    )
    assert (
        'ISO 8601 time such as "2030-01-31T09:00:00+01:00", but due is "Friday"' in client.get(run_id).error
    )


SIGNAL_MODELS_MODULE = """
    from pydantic import BaseModel, Field, field_validator
    class Paid(BaseModel):
        amount: int
        currency: str = "EUR"
        @field_validator("amount")
        @classmethod
        def _require_even(cls, amount):
            assert amount % 2 == 0, "must be even"
            return amount
    class Cents(Paid):
        notes: list[str] = Field(default_factory=list)
        @field_validator("amount")
        @classmethod
        def _convert_to_cents(cls, amount):
            return amount * 100
"""


@pytest.mark.parametrize("by_name", [True, False])
def test_signal_is_normalized_once_by_workflow_name_or_path(client, write_project, by_name):
    workflow = write_project(
        make_wait_workflow('{ signals = { paid = "signal_models:Cents" }, key = "k" }'),
        signal_models=SIGNAL_MODELS_MODULE,
    )
    run_id = client.submit(workflow, {"k": 1})
    client.signal("flow" if by_name else workflow, "paid", 1, {"amount": 4})
    assert client.get(run_id).output["paid"] == {"amount": 400, "currency": "EUR", "notes": []}


def test_rejected_signal_fails_run_and_retry_waits_again(client, write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = { paid = "signal_models:Paid" }, key = "k", timeout = "1h" }'),
        signal_models=SIGNAL_MODELS_MODULE,
    )
    run_id = client.submit(workflow, {"k": 1})
    for amount in (3, 5):
        client.signal("flow", "paid", 1, {"amount": amount})
        run = client.get(run_id)
        assert run.status == "failed" and "must be even" in run.error
        client.advance("2h")
        client.retry(run_id)
        assert client.get(run_id).steps[0].wait.missing == ["paid"]
    client.signal("flow", "paid", 1, {"amount": 4})
    assert client.get(run_id).output["paid"] == {"amount": 4, "currency": "EUR"}
    assert [event.type for event in client.events(run_id)].count("signal_refused") == 2


def test_retry_keeps_valid_signal_and_takes_buffered_correction(client, write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = { paid = "signal_models:Paid", fee = "signal_models:Paid" } }'),
        signal_models=SIGNAL_MODELS_MODULE,
    )
    run_id = client.submit(workflow, {"k": 1})
    for name, amount in [("paid", 3), ("fee", 2), ("paid", 4)]:
        client.signal("flow", name, run_id, {"amount": amount})
    assert "must be even" in client.get(run_id).error
    client.retry(run_id)
    output = client.get(run_id).output
    assert (output["paid"]["amount"], output["fee"]["amount"]) == (4, 2)


def test_window_fails_when_validator_rejects_signal(client, write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = { paid = "signal_models:Paid" }, starts = true }'),
        signal_models=SIGNAL_MODELS_MODULE,
    )
    client.signal(workflow, "paid", 1, {"amount": 2})
    run_id = client.signal("flow", "paid", 2, {"amount": 3})
    assert "must be even" in client.get(run_id).error
    client.retry(run_id)
    assert client.signal("flow", "paid", 2, {"amount": 4}) == run_id
    assert client.get(run_id).output["paid"]["amount"] == 4


def test_pydantic_model_validates_signal(client, write_project):
    workflow = write_project(
        make_wait_workflow('{ signals = { paid = "signal_models:Paid" }, key = "k" }'),
        signal_models=SIGNAL_MODELS_MODULE,
    )
    with pytest.raises(InvalidInput, match="must be even"):
        client.signal(workflow, "paid", 1, {"amount": 3})
    client.signal(workflow, "paid", 1, {"amount": "4"})
    assert client.get(client.submit(workflow, {"k": 1})).output["paid"] == {"amount": 4, "currency": "EUR"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_wait_workflow("{}"), "one of signals, for and until"),
        (make_wait_workflow('{ for = "1h", timeout = "1h" }'), "timeout belongs to a wait for signals"),
        (make_wait_workflow('{ fro = "1h" }'), 'Did you mean "for"'),
        (make_wait_workflow('{ signals = "a" }'), "write a list of names"),
        (make_wait_workflow('{ signals = ["missing"] }'), "is a reserved name"),
        (make_wait_workflow('{ signals = ["a"], key = "a +" }'), "wait.key"),
        (make_wait_workflow('{ signals = ["a"], key = "host", starts = true }'), 'write key = "key"'),
        (make_wait_workflow('{ signals = ["a"] }') + 'timeout = "3d"', "Put it inside wait"),
        (
            WINDOW_WORKFLOW.replace("'w -> complete',", "'x -> w',") + "[roles.x]\nrules = [{}]",
            "no other role may come",
        ),
    ],
)
def test_invalid_wait_table_is_rejected_with_line(write_project, text, message):
    with pytest.raises(UsageError, match=rf"flow.toml:\d+: .*{message}"):
        load_workflow(write_project(text))
