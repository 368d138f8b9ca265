"""Access control for Flower, whether `synapse flower` or Celery's own command starts it."""

import ipaddress
from typing import Any

from neuron_core.errors import UsageError


def restrict_flower_access(options: Any, password: str | None) -> None:
    """Make Flower require a password, or listen only on loopback.

    Args:
        options: Flower's parsed options, which are modified unless they configure Flower's own login.
        password: The value of `SYNAPSE_FLOWER_PASSWORD`, for the user "synapse".

    Raises:
        UsageError: `options.address` is not a loopback address, and there is no password.
    """
    if options.basic_auth or options.auth:
        return
    options.address = options.address or "127.0.0.1"
    if password:
        options.basic_auth = [f"synapse:{password}"]
    elif not _is_loopback(options.address):
        raise UsageError(
            f"Flower can stop workers, so on {options.address} it needs a password. "
            "Set SYNAPSE_FLOWER_PASSWORD."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
