"""The named users of the HTTP API, and their bearer tokens. Redis stores only a hash of each token."""

import builtins
import contextlib
import hashlib
import re
import secrets
import unicodedata
from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

from neuron_core.errors import UsageError
from neuron_core.serialization.json_values import format_excerpt
from synapse_workers.ledger.store import LedgerStore

# Not a `type` statement, which would hide the values from `get_args` and add a component to the API's schema.
Permission = Literal["read", "start", "approve", "operate"]
PERMISSIONS: tuple[Permission, ...] = get_args(Permission)
DEFAULT_PERMISSIONS: tuple[Permission, ...] = ("read", "start", "approve")
TOKEN_PREFIX = "syn_"

_USERS_KEY = "synapse:users"
_MAX_NAME_LENGTH = 100


class User(BaseModel):
    """A user of the HTTP API. An approval can be assigned to one of `groups`, and `can` lists permissions."""

    model_config = ConfigDict(frozen=True)

    name: str
    groups: tuple[str, ...] = ()
    can: tuple[Permission, ...] = DEFAULT_PERMISSIONS


class _StoredUser(BaseModel):
    """A user with the `digest` of their token."""

    user: User
    digest: str


class UserRepository:
    """Adds, removes, lists and authenticates users. Applications use it as `client.users`."""

    def __init__(self, store: LedgerStore) -> None:
        self._store = store

    def add(self, name: str, groups: Iterable[str] = (), can: Iterable[str] = DEFAULT_PERMISSIONS) -> str:
        """Add the user `name`, as a member of `groups` and with the permissions `can`.

        Returns:
            The user's token, which cannot be read again.

        Raises:
            UsageError: The user exists, or a name or a permission is invalid.
        """
        user = User(
            name=validate_name(name),
            groups=tuple(map(validate_name, _deduplicate(groups))),
            can=_validate_permissions(can),
        )
        # The token encodes the user's name, so that authentication needs only one read.
        token = f"{TOKEN_PREFIX}{user.name.encode().hex()}_{secrets.token_hex(24)}"
        user_json = _StoredUser(user=user, digest=_hash_token(token)).model_dump_json()
        self._store.run_replicated_command("HSETNX", _USERS_KEY, user.name, user_json)
        # The result of HSETNX is unreliable: resent after a lost reply, it reports that the field exists.
        if self.authenticate(token) is None:
            raise UsageError(f'There is already a user "{user.name}". To change them, remove them first.')
        return token

    def remove(self, name: str) -> None:
        """Remove the user `name`, which revokes their token, or raise `UsageError` if there is none."""
        is_registered = self._read_user(name) is not None
        if name.isprintable():
            # Sent for an absent user too, because an earlier removal may not have reached a replica.
            self._store.run_replicated_command("HDEL", _USERS_KEY, name)
        if not is_registered:
            raise UsageError(
                f"There is no user {format_excerpt(name, _MAX_NAME_LENGTH)}. See: synapse users list"
            )

    def list(self) -> builtins.list[User]:
        """Return all users, sorted by name."""
        texts = self._store.call_with_retry(lambda: self._store.redis.hvals(_USERS_KEY))
        users = (_StoredUser.model_validate_json(text).user for text in texts)
        return sorted(users, key=lambda user: user.name)

    def find(self, name: str) -> User | None:
        """Return the user named `name`, or else the one whose name differs only in case or spacing, or None.

        Raises:
            UsageError: `name` matches several users, and none of them exactly.
        """
        if stored_user := self._read_user(name):
            return stored_user.user
        matches = [user for user in self.list() if normalize_name(user.name) == normalize_name(name)]
        if len(matches) > 1:
            names = " and ".join(repr(user.name) for user in matches)
            raise UsageError(f"The name {name!r} matches the users {names}. Pass one of them exactly.")
        return matches[0] if matches else None

    def has_users(self) -> bool:
        """Return whether at least one user exists."""
        return bool(self._store.call_with_retry(lambda: self._store.redis.exists(_USERS_KEY)))

    def authenticate(self, token: str) -> User | None:
        """Return the user to whom `token` belongs, or None if it is invalid."""
        stored_user = None
        if match := re.fullmatch(rf"{TOKEN_PREFIX}([0-9a-f]+)_[0-9a-f]+", token):
            with contextlib.suppress(ValueError):
                stored_user = self._read_user(bytes.fromhex(match[1]).decode())
        if stored_user and secrets.compare_digest(stored_user.digest, _hash_token(token)):
            return stored_user.user
        return None

    def _read_user(self, name: str) -> _StoredUser | None:
        store = self._store
        text = name.isprintable() and store.call_with_retry(lambda: store.redis.hget(_USERS_KEY, name))
        return _StoredUser.model_validate_json(text) if text else None


def _hash_token(token: str) -> str:
    """A token is long and random, so it needs neither a salt nor a slow hash function."""
    return hashlib.sha256(token.encode()).hexdigest()


def validate_name(name: str) -> str:
    """Return `name`, or raise `UsageError` if it is not a valid name for a user or a group."""
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise UsageError(
            f"{name[: 2 * _MAX_NAME_LENGTH]!r} cannot name a user or a group. "
            f"Use up to {_MAX_NAME_LENGTH} printable characters, with no space at either end."
        )
    return name


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode representation."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _deduplicate(names: Iterable[str]) -> list[str]:
    """A single string counts as one name, not as its characters."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _validate_permissions(permissions: Iterable[str]) -> tuple[Permission, ...]:
    requested = _deduplicate(permissions)
    if unknown := [name for name in requested or [""] if name not in PERMISSIONS]:
        raise UsageError(f"{unknown[0]!r} is not a permission. Choose from: {', '.join(PERMISSIONS)}.")
    return tuple(permission for permission in PERMISSIONS if permission in requested)
