"""Isolates the test process from the developer's environment, and defines the process-level fixtures."""

import gc
import os
import signal

import pytest

from tests.support.fleet import Fleet, RedisServer

# Remove the variables with which a test could reach a live model or a real fleet.
for _name in list(os.environ):
    if _name.startswith(("SYNAPSE_", "LANTERN_", "OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "OLLAMA_")):
        del os.environ[_name]

# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Garbage collection is slow once every SDK and solver is imported, so run it less often.
gc.set_threshold(100_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report a skipped test as a failure in CI, where every system program must be installed."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"A skip fails in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def share_check_cache(tmp_path_factory):
    """Give all tests one cache of startup checks, outside the developer's own cache."""
    os.environ["SYNAPSE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fleet(tmp_path):
    """Yield a `Fleet` with its own Redis server and no worker."""
    fleet = Fleet(tmp_path, RedisServer(tmp_path))
    yield fleet
    fleet.stop()


@pytest.fixture
def embedded(tmp_path):
    """Yield a `Fleet` without a Redis server, whose commands therefore run in embedded mode."""
    fleet = Fleet(tmp_path, None)
    yield fleet
    fleet.stop()
