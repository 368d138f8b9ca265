"""Browser tests of the console's search, bulk operations and pauses."""

import pytest
from playwright.sync_api import expect

from tests.support.api_server import ApiServer
from tests.support.console_page import find_button, find_status_badge


def find_run_rows(page):
    return page.locator("#runs [data-key]")


def test_search_finds_run_by_label_key_id_or_outcome(page, server):
    target_id = server.post(
        "/api/workflows/shipping/runs", json={"order": "A&B #1042"}, headers={"Idempotency-Key": "a2V5=="}
    ).json()["run_id"]
    other_id = server.start_run("shipping", {"order": "7"})
    server.wait_for_status(other_id, "completed")
    search = page.get_by_label("Search")
    for text in ["A&B #1042", "order=A&B #1042", "a2V5==", target_id[:9]]:
        search.fill("absent")
        expect(page.locator("#runs")).to_contain_text("No run matches.")
        search.fill(text)
        expect(find_run_rows(page)).to_contain_text([f"{target_id[:8]} shipping"])
    find_run_rows(page).click()
    page.get_by_role("link", name="order=A&B #1042", exact=True).click()
    page.reload()
    expect(search).to_have_value("order=A&B #1042")
    expect(find_run_rows(page)).to_have_count(1)

    page.get_by_label("Outcome").select_option("freight")
    page.get_by_role("link", name="Clear the filters").wait_for()
    search.fill("")
    expect(find_run_rows(page)).to_have_count(1)
    expect(find_run_rows(page)).to_contain_text(["order=7"])
    page.goto("/#shipping?since=soon")
    expect(page.locator("#runs")).to_contain_text("'soon' is not a time")


def test_pause_blocks_runs_and_cancel_all_affects_only_counted_runs(page, server):
    page.goto("/#shipping")
    find_button(page, "Pause…").click()
    page.get_by_label("What to pause").select_option("sort")
    find_button(page, "Pause").click()
    expect(page.locator("#notices")).to_contain_text("The role sort is paused")
    counted_ids = [server.start_run("shipping", {"order": "held"}) for _ in range(2)]
    unmatched_id = server.start_run("shipping", {"order": "other"})
    expect(page.locator("#notices")).to_contain_text("3 steps held back")

    page.goto("/#shipping?status=running&q=held")
    find_button(page, "Cancel all…").click()
    expect(page.get_by_role("dialog")).to_contain_text("Cancel 2 runs?")
    later_id = server.start_run("shipping", {"order": "held"})
    find_button(page, "Yes, cancel them").click()
    expect(page.get_by_role("dialog")).to_contain_text("Cancelled 2 runs")
    find_button(page, "Close").click()
    find_button(page, "Resume").click()
    expect(page.locator("#notices")).to_be_hidden()
    statuses = [
        server.fleet.client.wait(run_id, 60).status for run_id in [*counted_ids, unmatched_id, later_id]
    ]
    assert statuses == ["cancelled", "cancelled", "completed", "completed"]


def test_bulk_retry_migrates_compatible_runs_and_explains_skipped_run(browser, fleet):
    text = 'routes = ["sort -> complete"]\nroles.sort.rules = [{ when = "size == 0" }]\n'
    old_workflow = fleet.create_workflow(text)
    worker = fleet.start_worker(old_workflow)
    first_id, second_id, incompatible_id = (
        fleet.run_workflow(old_workflow, {"size": size}).run_id for size in (1, 2, "huge")
    )
    worker.kill()
    new_workflow = fleet.create_workflow(text.replace("== 0", "!= 0") + 'input = { size = "number" }')
    fleet.start_command("worker", new_workflow.path, "--no-check")
    server = ApiServer(fleet, new_workflow.path, "--no-check")
    page = browser.new_page(base_url=server.url)
    page.goto(f"/#token={server.token}")
    expect(find_button(page, "New run")).to_be_visible()
    page.goto(f"/#flow/{first_id}?status=failed")
    expect(page.locator("#fleet")).to_contain_text("1 worker · Redis")
    find_button(page, "Retry on the newest version").click()
    expect(find_status_badge(page)).to_have_text("completed")

    find_button(page, "Retry all…").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("Retry 2 runs?")
    dialog.get_by_label("newest version").check()
    expect(dialog).to_contain_text("Retry 1 run?")
    expect(dialog.get_by_role("listitem")).to_contain_text([f"{incompatible_id[:8]} The run cannot move"])
    find_button(page, "Yes, retry them").click()
    expect(dialog).to_contain_text("Retried 1 run")
    server.wait_for_status(second_id, "completed")


@pytest.mark.parametrize("is_console_open", [False, True])
def test_sign_in_link_unlocks_console_and_leaves_no_token_in_urls(locked_page, server, is_console_open):
    page, requests = locked_page, []
    expect(find_button(page, "Unlock")).to_be_visible()
    if not is_console_open:
        page.goto("about:blank")
    page.on("request", lambda request: requests.append(request))
    page.goto(f"/#token={server.token}")
    expect(find_button(page, "New run")).to_be_visible()
    history_urls = page.evaluate("navigation.entries().map((entry) => entry.url)")
    sent_urls = [f"{request.url} {request.headers.get('referer')}" for request in requests]
    assert history_urls and sent_urls
    assert server.token not in str([page.url, history_urls, sent_urls])
