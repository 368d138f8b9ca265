"""Approvals, signals and child runs, through the HTTP API and the console."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.console_page import find_button, find_status_badge, find_step, start_and_open_run
from tests.support.fleet import wait_until


def start_invoice_run(server, number, manager):
    order = {"total": 480, "account": "DE-1"}
    run_id = server.start_run(
        "invoice", {"note": "long " * 200, "number": number, "manager": manager, "order": order}
    )
    server.wait_for_status(run_id, "waiting")
    return run_id


def read_decisions(server, run_id):
    return [
        event.data for event in server.fleet.client.events(run_id, follow=False) if event.type == "decided"
    ]


def list_inbox_run_ids(server, headers):
    return [entry["run_id"] for entry in server.get("/api/inbox", headers=headers).json()["waiting"]]


def test_only_assignee_sees_and_answers_approval(server):
    dana, erik = server.add_user("dana-w", "finance"), server.add_user("erik-w")
    run_id = start_invoice_run(server, 1, "finance")
    wait_until(lambda: run_id in list_inbox_run_ids(server, dana))
    assert run_id not in list_inbox_run_ids(server, erik)
    path = f"/api/runs/{run_id}/approve"
    assert server.post(path, headers=erik).status_code == 403
    assert server.post(path, headers=erik, json={"by": "finance"}).status_code == 422
    for body in ({}, {"by": "Erik-W"}):
        assert server.post(path, json=body).status_code == 403
    assert server.post(f"{path}?question=999", headers=dana).status_code == 409
    body = {"comment": "Misread", "data": {"order": {"total": 48}}}
    assert server.post(path, headers=dana, json=body).status_code == 200
    assert run_id not in list_inbox_run_ids(server, dana)
    [decision] = read_decisions(server, run_id)
    assert decision == decision | body | {"by": "dana-w", "stated": False}


@pytest.mark.parametrize(
    ("action", "body", "expected_text"),
    [
        ("approve", {"total": 1}, 'not "total"'),
        ("approve", {"data": {"order": {"account": "mine"}}}, '"order.account" cannot be changed'),
        ("approve", {"data": {"order": {"total": "few"}}}, '"order.total" must be a number'),
        ("approve", {"comment": 5}, '"comment"'),
        ("deny", {"data": {"order": {"total": 1}}}, 'not "data"'),
    ],
)
def test_invalid_answer_body_records_no_decision(server, action, body, expected_text):
    run_id = start_invoice_run(server, 2, "nobody")
    response = server.post(f"/api/runs/{run_id}/{action}", json=body)
    assert (response.status_code, expected_text in response.json()["detail"]) == (422, True), response.text
    server.post(f"/api/runs/{run_id}/deny", json={"by": "Kim"})
    assert [
        (decision["verdict"], decision["by"], decision["stated"])
        for decision in read_decisions(server, run_id)
    ] == [("denied", "Kim", True)]


def test_early_signal_is_buffered_once_and_child_is_read_only(server):
    def send_signal(name="settled", **data):
        path = f"/api/workflows/invoice/signals/{name}"
        return server.post(path, params={"key": "A/3 ü"}, json=data, headers={"Idempotency-Key": "bank-3"})

    assert send_signal("setled").status_code == 404
    assert '"date"' in send_signal(date=5).json()["detail"]
    assert [send_signal(date="today").json() for _ in range(2)] == [{"run_id": None}] * 2
    assert [buffered_signal["count"] for buffered_signal in server.get("/api/status").json()["signals"]] == [
        1
    ]
    run_id = server.start_run("invoice", {"number": "A/3 ü", "manager": "x", "order": {"total": 1}})
    run = server.wait_for_status(run_id, "completed")
    assert run["output"]["settled"] == {"date": "today"}
    assert server.get(f"/api/runs/{run['steps'][1]['child']}").json()["parent"]["run_id"] == run_id
    assert server.post("/api/workflows/transfer/runs").status_code == 404


def test_assignee_corrects_invoice_in_inbox_and_sends_signal(locked_page, server):
    page, token = locked_page, server.add_user("maria")["Authorization"].split()[1]
    other_run_id, run_id = start_invoice_run(server, 40, "somebody"), start_invoice_run(server, 41, "maria")
    page.get_by_label("Token").fill(token)
    find_button(page, "Unlock").click()
    page.get_by_role("link", name="Inbox").click()
    card = page.locator(".question", has_text="number=41")
    expect(card).to_contain_text(re.compile("Because order.total > 100.*times out at"))
    expect(card.locator("dl > div").first).to_have_text("order.total480")
    expect(page.locator(".question", has_text="number=40")).to_have_count(0)

    card.get_by_label("total").fill("")
    find_button(card, "Approve").click()
    expect(card.get_by_role("alert")).to_contain_text("must be a number")
    expect(page.locator("#calls")).not_to_have_attribute("inert", "")
    card.get_by_label("total").clear()
    card.get_by_label("total").press_sequentially("48.5")
    card.get_by_label("Comment").fill("<b>Misread</b>")
    expect(card).to_contain_text("changes order.total from 480 to 48.5")
    find_button(card, "Approve").click()
    expect(card).to_have_count(0)

    page.goto(f"/#invoice/{run_id}")
    expect(find_step(page, "review")).to_contain_text(
        re.compile("maria approved it.*<b>Misread</b>.*480 to 48.5")
    )
    find_step(page, "send").get_by_role("link", name="transfer").click()
    expect(page.locator("#timeline > li").last).to_contain_text('"total": 48.5, "account": "DE-1"')
    expect(find_button(page, "New run")).to_be_hidden()
    page.locator("#heading").get_by_role("link", name=f"invoice {run_id[:8]}").click()
    find_button(page, "Send settled…").click()
    page.get_by_role("dialog").get_by_label("date").fill("Monday")
    find_button(page, "Send").click()
    expect(find_status_badge(page)).to_have_text("completed")
    expect(find_step(page, "bank")).to_contain_text('Got the signal settled { "date": "Monday" }')

    page.goto(f"/#invoice/{other_run_id}")
    expect(page.locator(".question")).to_contain_text("Only somebody may answer.")
    expect(find_button(page, "Approve")).to_have_count(0)


def test_parent_of_denied_child_is_not_styled_as_success(page, server):
    run_id = start_and_open_run(page, server, "delegate", {"amount": 2**60 + 1})
    page.locator("#calls").get_by_role("link").click()
    expect(page.locator(".question dd")).to_have_text(str(2**60 + 1))
    page.get_by_label("Your name").fill("Kim")
    find_button(page, "Deny").click()
    expect(find_step(page, "pay")).to_contain_text("Kim (as stated, not checked) denied it")
    page.go_back()
    expect(page.locator("#calls")).to_contain_text("hand ran a child that met “denied”")
    expect(page.get_by_role("link", name=run_id[:8]).locator(".badge")).to_have_text("denied")
    expect(page.locator("main .completed")).to_have_text(["start"])


def test_operator_sees_fleet_notices_and_discards_signal(page, server):
    path, key, redis = "/api/workflows/invoice/signals/settled", "<b>A&4", server.fleet.server.client
    server.post(path, params={"key": key}, json={"date": "today"})
    assert server.post(f"{path}/discard").status_code == 422
    redis.hset("synapse:missed", "invoice", '{"count": 3, "last_due": 1800000000, "reason": "No worker."}')
    redis.hset(
        "synapse:expired:signals", "invoice", '{"count": 1, "last_name": "settled", "last_expired": 1}'
    )
    page.goto("/#invoice")
    expect(page.locator("#notices")).to_contain_text(
        re.compile("3 missed ticks.*No worker.*1 expired signal")
    )
    expect(page.locator("#fleet")).to_contain_text(re.compile(r"Redis \d+% used"))
    redis.delete("synapse:missed", "synapse:expired:signals")
    find_button(page.locator("#notices p", has_text=key), "Discard…").click()
    find_button(page, "Discard").click()
    expect(page.locator("#notices")).not_to_contain_text(key)
    assert key not in [signal["key"] for signal in server.get("/api/status").json()["signals"]]
