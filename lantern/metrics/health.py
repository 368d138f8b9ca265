"""Runs health checks concurrently: a built-in loopback check, and the user's URLs, ports and processes."""

import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote
lazy from urllib.error import HTTPError
lazy from urllib.request import ProxyHandler, build_opener

from lantern.metrics.probes import describe_probe_error, run_probes
from lantern.metrics.processes import is_running
from lantern.tick import HealthCheck
from neuron_core import to_single_line

_CHECK_TIMEOUT_SECONDS = 3


def read_health(checks: Sequence[HealthCheck] = ()) -> dict[str, Any]:
    """Run the loopback check and `checks`.

    Returns:
        A dict with `ok`, and `results`, which has the `name`, `ok` and `problem` of each check.
    """
    display_names = {"loopback": "loopback"}
    calls: dict[str, Callable[[], None]] = {"loopback": _check_loopback}
    for check in checks:
        display_names[repr(check)] = to_single_line(check.name, 200)
        calls[repr(check)] = partial(_run_check, check)
    results = [
        {
            "name": display_names[key],
            "ok": error is None,
            "problem": error and to_single_line(describe_probe_error(error), 100),
        }
        for key, error in run_probes(calls, _CHECK_TIMEOUT_SECONDS).items()
    ]
    return {"ok": all(result["ok"] for result in results), "results": results}


def _check_loopback() -> None:
    """Verify that the machine can open a socket pair and send a byte through it."""
    sender, receiver = socket.socketpair()
    with sender, receiver:
        sender.sendall(b"?")
        receiver.recv(1)


def _run_check(check: HealthCheck) -> None:
    if check.url:
        _check_url(check.url)
    elif check.port:
        host, _, port = check.port.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CHECK_TIMEOUT_SECONDS).close()
    elif check.process and not is_running(check.process):
        raise OSError("not running")


def _check_url(url: str) -> None:
    # Bypass proxies: the check tests whether this machine can reach `url`.
    opener = build_opener(ProxyHandler({}))
    try:
        opener.open(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=_CHECK_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        error.close()
        raise OSError(f"status {error.code}") from None
