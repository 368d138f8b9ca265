"""Parses `SYNAPSE_REDIS_URL`: the redis://, rediss:// and unix:// schemes of redis-py, plus sentinel://."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from neuron_core.redaction import strip_url_credentials

_SENTINEL_URL_PATTERN = re.compile(
    r"sentinel://(?P<login>[^/?#]*@)?(?P<hosts>[^/?#@]+)/(?P<name>[\w.-]+)(/(?P<db>\d*))?"
)
# The caller prefixes this with the name of the setting.
_INVALID_URL_MESSAGE = (
    "not a Redis address. Write redis://[:PASSWORD@]HOST[:PORT][/DB], rediss://..., unix:///PATH or "
    "sentinel://[:PASSWORD@]HOST:PORT,HOST:PORT/PRIMARY/DB, "
    "and percent-encode special characters in the password"
)


class RedisAddress(NamedTuple):
    """A parsed Redis URL.

    Attributes:
        display_url: The URL without credentials, for messages.
        server_url: A URL that redis-py accepts. With Sentinel, the first Sentinel's host and port are
            placeholders for the primary's.
        primary_name: The name under which the Sentinels monitor the primary.
        sentinel_addresses: The host and port of each Sentinel. Empty without Sentinel.
        sentinel_password: The Sentinels' password, if it differs from the server's.
    """

    display_url: str
    server_url: str
    primary_name: str = ""
    sentinel_addresses: tuple[tuple[str, int], ...] = ()
    sentinel_password: str | None = None


def parse_address(url: str) -> RedisAddress:
    """Parse `url` into a `RedisAddress`.

    Raises:
        ValueError: `url` is invalid. The message lists the valid forms, and omits `url`, which may contain a
            password.
    """
    try:
        if url.startswith("sentinel://"):
            return _parse_sentinel_url(url)
        parts = urlsplit(url)
        is_tcp = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
        if (is_tcp and (parts.path.strip("/") or "0").isdecimal()) or (parts.scheme == "unix" and parts.path):
            return RedisAddress(strip_url_credentials(url), url)
    except ValueError:
        pass
    raise ValueError(_INVALID_URL_MESSAGE)


def _parse_sentinel_url(url: str) -> RedisAddress:
    base_url, _, query = url.partition("?")
    if not (match := _SENTINEL_URL_PATTERN.fullmatch(base_url)):
        raise ValueError
    hosts = [urlsplit(f"//{host.strip()}") for host in match["hosts"].split(",")]
    if not all(host.hostname and host.port != 0 for host in hosts):
        raise ValueError
    options = dict(parse_qsl(query))
    password = options.pop("sentinel_password", None)
    scheme = "rediss" if options.pop("ssl", "false").lower() not in ("0", "false", "no") else "redis"
    login = match["login"] or ""
    return RedisAddress(
        display_url=base_url.replace(login, "", 1),
        server_url=f"{scheme}://{login}{hosts[0].netloc}/{match['db'] or 0}?{urlencode(options)}",
        primary_name=match["name"],
        sentinel_addresses=tuple((unquote(str(host.hostname)), host.port or 26379) for host in hosts),
        sentinel_password=password,
    )
