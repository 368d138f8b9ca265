"""Tests of searching for runs, bulk retries and cancellations, and migration to the latest version."""

from datetime import UTC, datetime

import pytest

from neuron_core.errors import UsageError
from neuron_core.models import ModelReply
from synapse_workers import Workflow, WrongState
from synapse_workers.check import check_workflow
from synapse_workers.cli._output import print_run
from synapse_workers.testing import TestClient
from tests.support.fleet import wait_until
from tests.support.ledger_driver import LINEAR_WORKFLOW, LedgerDriver

START_TIME = datetime(2026, 3, 1, 9, tzinfo=UTC)
ORDERS_TOML = """
labels = { order = "order_id", tenant = "customer.tenant" }
routes = ["gate -> pay [when=small]", "gate -> complete [when=refused]", "pay -> complete"]
[roles.gate]
rules = [{ when = "amount < 100", outcome = "small" }, { when = "amount > 1000", outcome = "refused" }]
[roles.pay]
rules = [{ outcome = "done" }]
"""
FIXED_ORDERS_TOML = ORDERS_TOML.replace("amount < 100", "amount <= 1000")


def build_order(number, amount=1, tenant="acme"):
    return {"order_id": number, "amount": amount, "customer": {"tenant": tenant}}


@pytest.fixture
def client():
    with TestClient(now=START_TIME) as client:
        yield client


def test_filters_match_alone_and_combined(client, write_project):
    workflow, other_workflow = write_project(ORDERS_TOML), write_project(ORDERS_TOML, name="other")
    first_id = client.submit(workflow, build_order(1042), idempotency_key="web-7")
    client.advance("2h")
    refused_id = client.submit(workflow, build_order("acme", 5000, tenant="zenith"))
    failed_id = client.submit(other_workflow, build_order(1042.0, 500))
    unlabeled_id = client.submit(workflow, {"amount": 1})

    for filters, expected in [
        ({"labels": {"order": 1042}}, [failed_id, first_id]),
        ({"labels": {"order": "1042", "tenant": "acme"}, "workflow": "flow"}, [first_id]),
        ({"labels": {"tenant": "acme"}}, [failed_id, first_id]),
        ({"labels": {"order": 7}}, []),
        ({"outcome": "refused"}, [refused_id]),
        ({"outcome": "done"}, [unlabeled_id, first_id]),
        ({"outcome": "failed", "status": "failed"}, [failed_id]),
        ({"idempotency_key": "web-7"}, [first_id]),
        ({"id_prefix": refused_id[:8].upper()}, [refused_id]),
        ({"id_prefix": refused_id[:8], "workflow": "other"}, []),
        ({"since": "1h"}, [unlabeled_id, failed_id, refused_id]),
        ({"until": "2026-03-01T11:00+01:00"}, [first_id]),
        ({"since": START_TIME, "until": START_TIME.timestamp() + 1}, [first_id]),
        ({"search": "acme"}, [failed_id, refused_id, first_id]),
        ({"search": "web-7"}, [first_id]),
        ({"search": "order=1042"}, [failed_id, first_id]),
        ({"search": "order=acme"}, [refused_id]),
        ({"search": "absent=acme"}, []),
        ({"search": unlabeled_id[:8], "status": "completed"}, [unlabeled_id]),
    ]:
        assert [run.run_id for run in client.runs(**filters)] == expected, filters
        assert client.count(**filters) == len(expected), filters
    assert client.get(first_id).labels == {"order": "1042", "tenant": "acme"}
    assert client.get(unlabeled_id).labels == {}
    (exported,) = client.export(idempotency_key="web-7")
    assert exported["input"] == build_order(1042) and exported["events"][-1]["type"] == "run_completed"


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"since": "yesterday"}, "since: 'yesterday' is not a time"),
        ({"until": "2026-13-01"}, "until: '2026-13-01' is not a time"),
        ({"since": "1h", "until": "2h"}, "later than until"),
        ({"since": "1h", "until": "2026-01-01"}, "later than until"),
        ({"id_prefix": "run-1"}, "not the start of a run's id"),
        ({"label": {"order": 1}}, 'Did you mean "labels"'),
    ],
)
def test_invalid_filter_raises_usage_error(client, filters, message):
    with pytest.raises(UsageError, match=message):
        client.runs(**filters)


def test_search_matches_key_or_label_containing_equals_sign(client, write_project):
    workflow = write_project(ORDERS_TOML)
    key_match_id, label_match_id = (
        client.submit(workflow, build_order(1), idempotency_key="a=b"),
        client.submit(workflow, build_order("a=b")),
    )
    client.submit(workflow, build_order("b"))
    assert [run.run_id for run in client.runs(search="a=b")] == [label_match_id, key_match_id]
    assert [run.run_id for run in client.runs(search="order=a=b")] == [label_match_id]


def test_held_step_shows_wait_reason_until_run_ends(client, write_project, capsys):
    workflow = write_project(ORDERS_TOML + "limit = { per_minute = 1 }")
    _, held_id = (client.submit(workflow, build_order(number)) for number in (1, 2))
    print_run(client.get(held_id))
    assert "pay   waiting for its turn under the limit of pay" in capsys.readouterr().out
    client.cancel(held_id)
    assert client.get(held_id).held == []
    with pytest.raises(WrongState, match=r"has ended \(cancelled\)"):
        client.approve(held_id)


def test_search_reads_neither_other_runs_nor_payloads(fleet):
    client, redis = fleet.client, fleet.server.client
    target_id = client.submit(
        fleet.create_workflow(ORDERS_TOML), {**build_order(1042), "scan": "x" * 500_000}
    )
    for _ in range(600):
        client.submit(LINEAR_WORKFLOW)
    redis.config_resetstat()
    for filters in ({"workflows": "flow"}, {"labels": {"order": 1042}}, {"id_prefix": target_id[:9]}):
        assert [run.run_id for run in client.browse("running", **filters)] == [target_id]
    assert redis.info("stats")["total_commands_processed"] < 50
    assert "order=1042" in fleet.run_command("runs", "list", "--workflow", "flow").stdout
    assert redis.info("stats")["total_net_output_bytes"] < 50_000
    assert (
        len({run.run_id for run in client.browse("running", "line")}) == client.count(workflow="line") == 600
    )


def test_expired_run_is_not_counted_and_is_unindexed(fleet):
    driver, workflow = (
        LedgerDriver(fleet.server.url),
        fleet.create_workflow('retention = "0.05s"' + ORDERS_TOML),
    )
    driver.client.submit(workflow, build_order(1, 5000), idempotency_key="k")
    driver.drain_queues(workflow)
    wait_until(lambda: not driver.client.runs())
    assert driver.client.count() == driver.client.count(outcome="refused", workflow="flow") == 0
    driver.sweep_until(lambda: set(driver.redis.keys()) <= {"synapse:sweeps"})


def test_check_reports_misspelled_label_and_limit_fields():
    workflow = Workflow(
        name="flow",
        input={"order_id": "integer", "tenant": "string"},
        labels={"order": "ordr_id"},
        routes=["a -> complete"],
        roles={"a": {"rules": [{}], "limit": {"key": "tenent", "concurrency": 1}}},
    )
    messages = " ".join(finding.message for finding in check_workflow(workflow).findings)
    assert 'Did you mean "order_id"' in messages and 'Did you mean "tenant"' in messages


def test_bulk_retry_as_of_applies_once_to_matched_runs(client, write_project):
    workflow = write_project(ORDERS_TOML)
    matched_ids = [client.submit(workflow, build_order(number, 500)) for number in range(2)]
    other_tenant_id = client.submit(workflow, build_order(2, 500, tenant="zenith"))
    client.advance(1)
    dry_run_result = client.retry_all(labels={"tenant": "acme"}, dry_run=True)
    client.advance(1)
    later_id = client.submit(workflow, build_order(3, 500))
    changed_counts = [
        client.retry_all(labels={"tenant": "acme"}, as_of=dry_run_result.as_of).changed for _ in range(2)
    ]
    assert (dry_run_result.matched, dry_run_result.changed, changed_counts) == (2, 0, [2, 0])
    retry_counts = [
        sum(event.type == "run_retried" for event in client.events(run_id))
        for run_id in (*matched_ids, other_tenant_id, later_id)
    ]
    assert retry_counts == [1, 1, 0, 0]


def test_bulk_cancel_applies_to_running_and_waiting_runs(client, write_project):
    workflow = write_project(ORDERS_TOML + "approval = true")
    completed_id, waiting_id = (
        client.submit(workflow, build_order(1, 5000)),
        client.submit(workflow, build_order(2)),
    )
    client.pause(workflow)
    running_id = client.submit(workflow, build_order(3))
    assert client.cancel_all(workflow="flow").changed == 2
    assert [client.get(run_id).status for run_id in (completed_id, waiting_id, running_id)] == [
        "completed",
        *["cancelled"] * 2,
    ]
    with pytest.raises(UsageError, match="only running and waiting runs can be cancelled"):
        client.cancel_all(status="failed")


def test_retry_on_latest_version_uses_fixed_rule(client, write_project, capsys):
    run_id = client.submit(write_project(ORDERS_TOML), build_order(1, 500))
    old_version = client.get(run_id).version
    write_project(FIXED_ORDERS_TOML)
    client.retry(run_id)
    assert "Add a rule" in client.get(run_id).error
    client.retry(run_id, latest=True)
    run = client.get(run_id)
    assert (run.status, [step.outcome for step in run.steps]) == ("completed", ["small", "done"])
    (migration_data,) = (event.data for event in client.events(run_id) if event.type == "run_moved")
    assert (
        migration_data == {"from": old_version, "to": run.version}
        and client.get_trace(run_id)[1].version != old_version
    )
    assert client.count(outcome="failed") == 0
    print_run(run, client.events(run_id))
    assert f"moved from version {old_version} to {run.version}" in capsys.readouterr().out


TWO_STEP_TOML = """
routes = ["first -> second", "second -> complete"]
roles.first = { rules = [{ outcome = "done" }] }
roles.second = { rules = [{ when = "n > 1" }] }
"""
GUARANTEE_TOML = '[[guarantees]]\nat = "second"\nat_most = 1\n'


@pytest.mark.parametrize(
    ("old", "new", "suffix", "reason"),
    [
        ("second", "other", "", 'routes the outcome "done" of "first" to "other"'),
        ("first", "zeroth", "", 'starts at "zeroth"'),
        ("first = {", "first = { approval = true,", "", '"first" needs an approval'),
        ("routes", 'input = { m = "integer" }\nroutes', "", "its input"),
        ('rules = [{ when = "n > 1" }]', 'prompt = "Go."', "", '"second" is of the kind llm'),
        ("second = {", 'second = { for_each = "items",', "", "other items"),
        ('outcome = "done"', 'when = "n > 0"', GUARANTEE_TOML, 'proved for another "first"'),
        ("n > 1", "n >= 0", GUARANTEE_TOML, '"first" has done its work without it'),
    ],
)
def test_retry_on_latest_version_explains_incompatibility(client, write_project, old, new, suffix, reason):
    run_id = client.submit(write_project(TWO_STEP_TOML), {"n": 0})
    original_run = client.get(run_id)
    write_project(TWO_STEP_TOML.replace(old, new) + suffix)
    with pytest.raises(WrongState, match=reason):
        client.retry(run_id, latest=True)
    client.advance(1)
    assert reason in client.retry_all(latest=True).skipped[run_id]
    assert client.get(run_id) == original_run


PARENT_TOML = """
routes = ["each -> complete"]
roles.each = { workflow = "child.toml", for_each = { list = "ns", item = "n" } }
"""


@pytest.mark.parametrize("workflow_name", ["flow", "child", None])
def test_parent_and_children_migrate_together_once(client, write_project, workflow_name):
    client.pause(write_project(TWO_STEP_TOML, name="child"))
    run_id = client.submit(workflow := write_project(PARENT_TOML), {"ns": [0, 1]})
    client.resume("child")
    assert client.count("failed") == 3
    write_project(TWO_STEP_TOML.replace("n > 1", "n >= 0"), name="child")
    client.start_worker(workflow)
    client.advance(1)
    result = client.retry_all(workflow=workflow_name, latest=True)
    assert (result.changed, result.skipped) == (result.matched, {})
    assert (client.get(run_id).status, client.count("completed")) == ("completed", 3)
    for run in client.export():
        assert [event["type"] for event in run["events"]].count("run_retried") == 1


def test_migrated_runs_obey_new_limit(client, write_project):
    run_ids = [client.submit(write_project(TWO_STEP_TOML), {"n": 0}) for _ in range(3)]
    write_project(TWO_STEP_TOML.replace('{ when = "n > 1" }]', "{}], limit = { per_minute = 1 }"))
    client.advance(1)
    assert client.retry_all(latest=True).changed == 3
    assert [client.get(run_id).status for run_id in run_ids] == ["completed", "running", "running"]
    client.advance("2m")
    assert client.count(status="completed") == 3


def test_run_totals_tokens_and_cost_by_model(write_project):
    workflow = write_project("""
        routes = ["a -> b", "b -> complete"]
        roles.a = { prompt = "A.", model = "openai:paid" }
        roles.b = { prompt = "B.", model = "ollama:free" }
        models."openai:paid".price = { input = 2, output = 10 }
    """)

    def build_reply(input_tokens, output_tokens):
        return ModelReply(text="Yes.", usage={"input_tokens": input_tokens, "output_tokens": output_tokens})

    with TestClient(replies={"a": [build_reply(1000, 100)], "b": [build_reply(7, None)]}) as client:
        usage = client.get(client.submit(workflow)).usage
        assert client.get_counters()["model_cost", "flow", "openai:paid"] == pytest.approx(0.003)
    assert (usage.calls, usage.input_tokens, usage.output_tokens) == (2, 1007, 100)
    assert usage.cost == usage.models["openai:paid"].cost == pytest.approx(0.003)
    assert usage.models["ollama:free"].cost is None
