"""Checks whether a Redis server can host the ledger, for `synapse doctor` and for a starting worker.

It adds the ledger's own requirements, ACL permissions and compatible workers, to the general checks of
`redis_client/health_check.py`.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import redis

from synapse_workers.ledger.fleet_status import read_workers
from synapse_workers.ledger.scripts import STORAGE_FORMAT
from synapse_workers.ledger.store import LedgerStore
from synapse_workers.redis_client.health_check import (
    HealthFinding,
    check_durability,
    check_sentinels,
    check_server_role,
    read_fsync_policy,
)

__all__ = ["HealthFinding", "check_ledger_health"]

# The commands that Python code and Celery send. Those of the Lua scripts are extracted from their source.
_CLIENT_COMMANDS = (
    "BRPOP DEL EXISTS GET HDEL HGETALL HSET LLEN LPUSH LRANGE SADD SET SMEMBERS SREM TIME WAIT ZCARD"
)
_RESOURCES_BY_RULE_PREFIX = {"+": "commands", "~": "keys", "&": "channels"}
# Each ARGV is a command line. Returns those that the ACL would deny, without executing any.
_FIND_DENIED_SCRIPT = """
local denied = {}
for _, command_line in ipairs(ARGV) do
  local words = {}
  for word in string.gmatch(command_line, '%S+') do words[#words + 1] = word end
  local is_valid, is_allowed = pcall(redis.acl_check_cmd, unpack(words))
  if is_valid and not is_allowed then denied[#denied + 1] = command_line end
end
return denied
"""


def check_ledger_health(store: LedgerStore, queues: Iterable[str] = ()) -> Iterator[HealthFinding]:
    """Yield findings about the server's role, permissions, workers, durability and Sentinels.

    Cluster mode is never a finding, because `LedgerStore` refuses to connect to a cluster.

    Args:
        store: The server to check.
        queues: Celery queues that the Redis user must be able to read and write.
    """
    info = store.call_with_retry(store.redis.info) if store.supports_info else {}
    yield check_server_role(info, store.display_url)
    if missing_rules := _find_missing_acl_rules(store, queues):
        user = store.redis.get_connection_kwargs().get("username", "default")
        quoted_rules = " ".join(f"'{rule}'" for rule in missing_rules)
        resources = ", ".join(
            resource
            for prefix, resource in _RESOURCES_BY_RULE_PREFIX.items()
            if any(rule[0] == prefix for rule in missing_rules)
        )
        detail = f"Redis's user {user} may not use the {resources} that Synapse needs."
        yield HealthFinding("rights", "broken", f"{detail} Run: redis-cli acl setuser {user} {quoted_rules}")
    elif outdated_workers := [
        worker.name for worker in read_workers(store) if (worker.storage_format or 0) < STORAGE_FORMAT
    ]:
        detail = "Workers of an earlier Synapse would misread this one's runs. Stop or upgrade"
        yield HealthFinding("workers", "broken", f"{detail} {', '.join(outdated_workers)}")
    fsync_policy = store.call_with_retry(lambda: read_fsync_policy(store.redis)) if info else None
    yield from check_durability(info, fsync_policy)
    if monitor := store.endpoint.sentinel_monitor:
        yield check_sentinels(monitor)


def _find_missing_acl_rules(store: LedgerStore, queues: Iterable[str]) -> list[str]:
    """Return the arguments of ACL SETUSER that would grant the permissions which the user lacks."""
    lua_source = "".join(path.read_text("utf-8") for path in Path(__file__).parent.rglob("*.lua"))
    commands = {*_CLIENT_COMMANDS.split(), *re.findall(r"'([A-Z]{3,})'", lua_source)} - {"INFO", "PUBLISH"}
    database = store.redis.get_connection_kwargs().get("db", 0)
    keys = ("synapse:run:0", "_kombu.binding.celery.pidbox", *queues)
    # Each probe maps to the rule that allows it. Redis expects a complete command, so probes are padded.
    command_probes = {f"{name}{' synapse:run:0' * 6}": f"+{name.lower()}" for name in sorted(commands)}
    key_probes = {f"{name} {key} 0 0": "~*" for key in keys for name in ("LPUSH", "LRANGE")}
    channel_probes = dict.fromkeys(
        ("PUBLISH synapse:changed 0", "SUBSCRIBE synapse:changed", f"PSUBSCRIBE /{database}.celery.pidbox"),
        "&*",
    )
    rules_by_probe = command_probes | key_probes | channel_probes

    def find_denied_probes() -> list[str]:
        try:
            return list(store.redis.eval(_FIND_DENIED_SCRIPT, 0, *rules_by_probe))
        except redis.exceptions.NoPermissionError:
            return ["EVAL"]

    missing_rules = dict.fromkeys(
        rules_by_probe.get(probe, "+@scripting") for probe in store.call_with_retry(find_denied_probes)
    )
    # A denial does not say whether the command was denied, or its key or channel.
    if "+get" in missing_rules and "+set" in missing_rules and "~*" in missing_rules:
        return ["~*", "+@all", "-@dangerous", "+info", *(["&*"] if "&*" in missing_rules else [])]
    return [*missing_rules, *(["+@pubsub"] if "&*" in missing_rules else [])]
