"""Posts messages to a webhook, with retries. The URL is often a secret, so no error contains it."""

import base64
import json
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote, unquote, urlsplit

_MAX_ATTEMPTS = 3


def post_message(url: str, message: dict[str, Any], idempotency_key: str) -> str | None:
    """Post `message` as JSON, and retry after a connection error, a 429 or a 5xx status.

    Args:
        url: The webhook. A user and password in it are sent as HTTP Basic authentication.
        message: The request body.
        idempotency_key: The `Idempotency-Key` header of every attempt.

    Returns:
        None on success, or else a description of the last failure.
    """
    url_parts = urlsplit(url)
    headers = {"Content-Type": "application/json", "Idempotency-Key": idempotency_key}
    if url_parts.username is not None:
        credentials = unquote(f"{url_parts.username}:{url_parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    target = quote(url_parts._replace(scheme="", netloc="", fragment="").geturl(), safe="%/:=&?~+!$,;'@()*[]")
    connection_class = HTTPSConnection if url_parts.scheme == "https" else HTTPConnection
    problem = None
    for attempt in range(_MAX_ATTEMPTS):
        time.sleep(attempt / 2)
        connection = connection_class(url_parts.netloc.rpartition("@")[2], timeout=5)
        try:
            connection.request("POST", target or "/", json.dumps(message).encode(), headers)
            status = connection.getresponse().status
        except (OSError, HTTPException, UnicodeError) as error:
            problem = getattr(error, "strerror", None) or type(error).__name__
            continue
        finally:
            connection.close()
        problem = None if status < 300 else f"status {status}"
        if status < 500 and status != 429:
            break
    return problem
