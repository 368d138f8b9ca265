"""Removes API keys and passwords from text that quotes a server, an exception or a URL."""

import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlsplit

from neuron_core.error_text import to_single_line

_MIN_FRAGMENT_LENGTH = 12
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}@")
_SECRET_NAME = re.compile(
    r"(API_?KEY|(ACCESS|SECRET|PRIVATE|SIGNING|ENCRYPTION|MASTER|AUTH|LICENSE|ACCOUNT)_?KEYS?|SECRET_KEY_BASE"
    r"|TOKEN|PASSWORD|PASSWD|PASSPHRASE|_PASS|_PWD|SECRET)$",
    re.IGNORECASE,
)
# A credential inside a value: a URL's password, or a parameter of a query or a connection string.
_EMBEDDED_SECRET = re.compile(
    r"://[^\s:/]*:([^\s,]*)@|(?:^|[?&;\s_])(?:password|pwd|token|secret|(?:api|account)?key|sig)=([^&;\s]+)",
    re.IGNORECASE,
)
# Redacting a shorter value, such as a local server's placeholder key "none", would corrupt ordinary text.
_MIN_SECRET_LENGTH = 7
# Any other *_KEY variable is a secret from this length. A shorter one is a name, as in SORT_KEY=customer_id.
_MIN_KEY_LENGTH = 20
_PLAIN_WORD = re.compile(r"[a-z]{1,15}")
# The environment as it last was, and its secrets.
_cached_secrets: tuple[object, tuple[str, ...]] = (None, ())


def get_environment_secrets() -> tuple[str, ...]:
    """Return the secrets in the environment, longest first, so that one which contains another goes whole."""
    global _cached_secrets
    # `_data` is the dict of undecoded variables, which is cheap to compare with its earlier copy.
    variables = getattr(os.environ, "_data", os.environ)
    if _cached_secrets[0] != variables:
        _cached_secrets = dict(variables), _find_environment_secrets()
    return _cached_secrets[1]


def _find_environment_secrets() -> tuple[str, ...]:
    secrets: set[str] = set()
    for name, value in os.environ.copy().items():
        if _SECRET_NAME.search(name) or (name.upper().endswith("_KEY") and len(value) >= _MIN_KEY_LENGTH):
            secrets |= {value, *map(str.strip, value.splitlines())}
            secrets.update(map(str.strip, value.split(",")) if name.upper().endswith("KEYS") else ())
        for password, parameter in _EMBEDDED_SECRET.findall(value):
            secrets |= {password or parameter, unquote(password or parameter)}
    forms = {
        form
        for secret in secrets
        if len(secret) >= _MIN_SECRET_LENGTH
        for form in (
            secret,
            quote(secret, safe="", errors="replace"),
            repr(secret)[1:-1],
            json.dumps(secret)[1:-1],
        )
    }
    return tuple(sorted(forms, key=len, reverse=True))


def redact_environment_secrets(text: str, *, keep_plain_words: bool = False) -> str:
    """Replace each secret of `get_environment_secrets` in `text` with "[hidden]".

    Args:
        text: The text to redact.
        keep_plain_words: Keep a secret that is one lowercase word, such as the password "postgres". It also
            occurs in ordinary data, which a model must be able to copy into a call's arguments.
    """
    for secret in get_environment_secrets():
        if secret in text and not (keep_plain_words and _PLAIN_WORD.fullmatch(secret)):
            text = text.replace(secret, "[hidden]")
    return text


def redact_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace each of `secrets` in `text` with "[hidden]".

    Servers echo keys truncated or URL-encoded, so URL-encoded forms and substrings of at least
    `_MIN_FRAGMENT_LENGTH` characters are replaced too.
    """
    hidden_offsets: set[int] = set()
    for secret in {
        form for raw_secret in secrets if raw_secret for form in (raw_secret, quote(raw_secret, safe=""))
    }:
        if len(secret) < _MIN_FRAGMENT_LENGTH // 2:
            # A short placeholder key such as "x" is redacted only as a whole word.
            patterns = [rf"(?<!\w){re.escape(secret)}(?!\w)"]
        else:
            starts = range(max(1, len(secret) - _MIN_FRAGMENT_LENGTH + 1))
            fragments = (secret[start : start + _MIN_FRAGMENT_LENGTH] for start in starts)
            patterns = [re.escape(fragment) for fragment in fragments if fragment in text]
        for pattern in patterns:
            for match in re.finditer(pattern, text):
                hidden_offsets.update(range(*match.span()))
    if not hidden_offsets:
        return text
    return "".join(
        character if offset not in hidden_offsets else "" if offset - 1 in hidden_offsets else "[hidden]"
        for offset, character in enumerate(text)
    )


def redact_error_text(text: str) -> str:
    """Replace the environment's secrets in `text`, and the password of any URL that it quotes."""
    # URLs go first, because a secret may equal a URL's scheme, as in postgres://app:postgres@db.
    return redact_environment_secrets(_URL_PASSWORD.sub(r"\1[hidden]@", text))


def sanitize_server_text(text: str, secrets: Iterable[str]) -> str:
    """Return a server's `text` as one short, printable line with `secrets` redacted."""
    return to_single_line(redact_secrets(text[:20_000], secrets))


def strip_url_credentials(url: str) -> str:
    """Return `url` without its user name, password, query and fragment."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
