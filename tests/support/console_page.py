"""Playwright locators and navigation for tests of the console."""

from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def find_button(page, name):
    """Locate the button whose accessible name is exactly `name`, in `page` or in a locator."""
    return page.get_by_role("button", name=name, exact=True)


def find_step(page, role):
    """Locate the timeline cards of the steps of `role`."""
    return page.locator(f'#timeline > [data-role="{role}"]')


def find_status_badge(page):
    """Locate the status badge in the run header."""
    return page.locator("#heading .badge").first


def start_and_open_run(page, server, workflow, payload=None):
    """Start a run of `workflow` on `server`, display it in `page`, and return its id."""
    run_id = server.start_run(workflow, payload)
    page.goto(f"/#{workflow}/{run_id}")
    expect(page.locator("#heading")).to_contain_text(run_id)
    return run_id
