"""Fixtures for the HTTP API and console tests: a shared server, a browser and console pages."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api_server import TOKEN, WORKFLOWS, ApiServer, generate_model_reply, write_workflows
from tests.support.console_page import find_button
from tests.support.fleet import Fleet, RedisServer
from tests.support.programs import find_program_or_skip
from tests.support.scripted_model import ScriptedModel


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A server with a shared token, and a worker, for all tests that do not stop or reconfigure them."""
    directory = tmp_path_factory.mktemp("web")
    fleet = Fleet(directory, RedisServer(directory))
    try:
        with ScriptedModel(generate_model_reply) as model:
            paths = write_workflows(fleet, *WORKFLOWS)
            fleet.start_command("worker", "--no-check", *paths, **model.env)
            options = ["--no-check", "--allow-host", "synapse.example"]
            yield ApiServer(fleet, *paths, "lantern", *options, SYNAPSE_API_TOKEN=TOKEN)
    finally:
        fleet.stop()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program_or_skip("chromium"))


@pytest.fixture
def locked_page(browser, server):
    """The console before a token is entered. A script error or an external request fails the test."""
    page, errors = browser.new_page(base_url=server.url, viewport={"width": 1400, "height": 900}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console", lambda message: "Content Security Policy" in message.text and errors.append(message.text)
    )
    page.on("request", lambda request: request.url.startswith(server.url) or errors.append(request.url))
    page.goto("/")
    yield page
    page.close()
    assert not errors


@pytest.fixture
def page(locked_page):
    """The console, unlocked with the shared token."""
    locked_page.get_by_label("Token").fill(TOKEN)
    find_button(locked_page, "Unlock").click()
    expect(find_button(locked_page, "New run")).to_be_visible()
    return locked_page
