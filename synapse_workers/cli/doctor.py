"""`synapse doctor`: checks the installed packages and programs, Redis and the model.

A finding is "ok", "missing" (an optional dependency) or "broken". Only "broken" gives exit status 1.
"""

import asyncio
import json
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata

import click

from neuron_core.error_text import escape_unprintable
from neuron_core.errors import SynapseError
from neuron_core.models import ChatRequest, UserMessage
from neuron_core.models.registry import BUILT_IN_PROVIDERS, get_traits
from synapse_workers.cli._memory_forecast import format_memory_forecast
from synapse_workers.cli._output import json_option
from synapse_workers.settings import Settings, reveal_secret
lazy from solvers.backends import iter_backends
lazy from solvers.confinement.sandbox import find_bubblewrap
lazy from synapse_workers.embedded import diagnostics
lazy from synapse_workers.embedded.server import find_server_program, get_redis_directory
lazy from synapse_workers.embedded.store import open_embedded_store
lazy from synapse_workers.ledger.health_check import HealthFinding, check_ledger_health
lazy from synapse_workers.ledger.memory_forecast import read_memory_forecast
lazy from synapse_workers.ledger.store import LedgerStore

# Each entry is a program, its purpose, its apt package and its Homebrew package.
_PROGRAMS = (
    ("redis-server", "durable runs in embedded mode", "redis-server", "redis"),
    ("espeak-ng", "Lantern's voice", "espeak-ng", "espeak-ng"),
)


@click.command()
@json_option
def command(as_json: bool) -> int:
    """Check dependencies and connections, and show how to fix each problem."""
    settings = Settings.load()
    findings = [*_check_packages(), *_check_programs(), *_check_redis(settings), _check_model(settings)]
    if as_json:
        is_healthy = all(finding.state != "broken" for finding in findings)
        click.echo(json.dumps({"ok": is_healthy, "findings": [finding._asdict() for finding in findings]}))
    for name, state, detail in () if as_json else findings:
        color = {"ok": "green", "broken": "red"}.get(state, "yellow")
        click.echo(f"{click.style(state.ljust(7), fg=color)}  {name:<13} {escape_unprintable(detail)}")
    return int(any(finding.state == "broken" for finding in findings))


def _check_packages() -> Iterator[HealthFinding]:
    yield HealthFinding("python", "ok", sys.version.split()[0])
    provider_by_package = {
        sdk[1]: provider for provider in BUILT_IN_PROVIDERS if (sdk := get_traits(provider).sdk)
    }
    for name in (
        "celery",
        "flower",
        *(name for backend in iter_backends() for name in backend.packages),
        *provider_by_package,
    ):
        try:
            yield HealthFinding(name, "ok", metadata.version(name))
        except metadata.PackageNotFoundError:
            purpose = f"for {provider_by_package[name]}: models. " if name in provider_by_package else ""
            yield HealthFinding(
                name,
                "missing" if name in provider_by_package else "broken",
                f"{purpose}Run: pip install {name}",
            )


def _check_programs() -> Iterator[HealthFinding]:
    solver_programs = [
        (program, f"the {backend.name} backend", apt_package, brew_package)
        for backend in iter_backends()
        for program, apt_package, brew_package in backend.programs
    ]
    for program, purpose, apt_package, brew_package in (*_PROGRAMS, *solver_programs):
        if path := find_server_program() if program == "redis-server" else shutil.which(program):
            yield HealthFinding(program, "ok", path)
        else:
            hint = (
                f"brew install {brew_package}"
                if sys.platform == "darwin"
                else f"apt-get install {apt_package}"
            )
            yield HealthFinding(program, "missing", f"for {purpose}. Run: {hint}")
    if path := find_bubblewrap():
        yield HealthFinding("bwrap", "ok", path)
    elif sys.platform == "linux":
        hint = (
            "Allow unprivileged user namespaces"
            if shutil.which("bwrap")
            else "Run: apt-get install bubblewrap"
        )
        yield HealthFinding("bwrap", "missing", f"for an additional sandbox around solvers. {hint}")


def _check_redis(settings: Settings) -> Iterator[HealthFinding]:
    try:
        if url := reveal_secret(settings.redis_url):
            store = LedgerStore(url, outage_timeout_seconds=0)
            yield from check_ledger_health(store)
            yield from _check_memory(store)
            return
        if (redis_directory := get_redis_directory(settings.home)).exists():
            with open_embedded_store(settings.home, outage_timeout_seconds=0) as store:
                if diagnostics.is_disk_full(redis_directory):
                    raise diagnostics.build_write_error(redis_directory, "its disk is full")
                yield from _check_memory(store)
        yield HealthFinding(
            "redis", "ok", f"embedded, in {settings.home}. For a fleet, set SYNAPSE_REDIS_URL"
        )
    except SynapseError as error:
        yield HealthFinding("redis", "broken", str(error))


def _check_memory(store: LedgerStore) -> Iterator[HealthFinding]:
    if memory := read_memory_forecast(store):
        state = "missing" if memory.is_nearly_full else "ok"
        yield HealthFinding("memory", state, format_memory_forecast(memory))


def _check_model(settings: Settings) -> HealthFinding:
    try:
        if not (model := settings.load_model()):
            return HealthFinding(
                "model", "missing", "for LLM roles. Run: export SYNAPSE_MODEL=ollama:qwen2.5:7b"
            )
        request = ChatRequest(messages=(UserMessage(text="Say ok."),), max_tokens=16)
        asyncio.run(asyncio.wait_for(model.chat(request), 60))
    except (SynapseError, TimeoutError) as error:
        return HealthFinding("model", "broken", str(error) or f"{settings.model} did not answer within 60 s.")
    return HealthFinding("model", "ok", f"{settings.model} answered")
