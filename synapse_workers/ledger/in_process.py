"""An in-memory ledger for `TestClient`: the same Lua scripts, run by fakeredis on a virtual clock."""

import json
from collections import defaultdict
from typing import Any

import redis
from fakeredis import FakeRedisConnection, FakeServer
from fakeredis._core import Database
from fakeredis._socket import FakeSocket

from synapse_workers.ledger.store import LedgerStore


class InProcessServer(FakeServer):
    """A fakeredis server whose TIME command and key expiry use a virtual clock.

    Args:
        now: The clock's initial Unix time.

    Attributes:
        microseconds: The virtual clock.
        lua_functions: For each script's source, the name of the Lua function that it was compiled to.
    """

    def __init__(self, now: float) -> None:
        super().__init__(version=(7,))
        self.microseconds = round(now * 1000) * 1000
        self.dbs = defaultdict(lambda: _VirtualClockDatabase(self))
        self.lua_functions: dict[bytes, bytes] = {}

    @property
    def now(self) -> float:
        """The virtual Unix time in seconds."""
        return self.microseconds / 1e6

    def advance_clock_to(self, timestamp: float) -> None:
        """Set the clock to the Unix time `timestamp`, unless that is in the past."""
        self.microseconds = max(self.microseconds, round(timestamp * 1e6))

    def peek_value(self, key: str) -> Any:
        """Return fakeredis's internal value of `key`, or {} if it does not exist.

        As Redis commands, the reads between two steps would take a tenth of a test's time.
        """
        with self.lock:
            item = self.dbs[0].get(key.encode())
        return item.value if item else {}

    def get_lowest_score(self, key: str) -> float | None:
        """Return the lowest score in the sorted set `key`, or None if it is empty."""
        scores = self.peek_value(key)
        return next((scores[member] for member in scores), None)


class InProcessStore(LedgerStore):
    """A `LedgerStore` on an `InProcessServer`, with the reads that a simulated worker needs."""

    def __init__(self, server: InProcessServer) -> None:
        self.server = server
        super().__init__("unix:///in-process", outage_timeout_seconds=0)

    def pop_oldest_message(self) -> tuple[str, str] | None:
        """Remove the oldest message in any queue, and return its id and its queue; None if there is none."""
        queue_heads = [
            (sent_at_ms, queue.decode())
            for queue, _ in self.server.peek_value("synapse:queues").items()
            if (sent_at_ms := self.server.get_lowest_score(f"synapse:sent:{queue.decode()}")) is not None
        ]
        for _, queue in sorted(queue_heads):
            if message := self.redis.rpop(queue):
                return json.loads(message)["headers"]["id"], queue
        return None

    def get_next_timer_deadline(self) -> float | None:
        """Return the Unix time of the ledger's earliest timer, or None if it has none."""
        deadline_ms = self.server.get_lowest_score("synapse:timers")
        return None if deadline_ms is None else deadline_ms / 1000

    def _create_client(self, socket_timeout_seconds: float) -> Any:
        pool = redis.ConnectionPool(
            _InProcessConnection, server=self.server, decode_responses=True, protocol=2, driver_info=None
        )
        return redis.Redis.from_pool(pool)


class _VirtualClockDatabase(Database):
    """Expires keys by the server's clock, and ignores the real time that fakeredis sets for each command."""

    def __init__(self, server: InProcessServer) -> None:
        self._server = server
        super().__init__(server.lock)

    time = property(lambda self: self._server.now, lambda self, _: None)


class _InProcessSocket(FakeSocket):
    """Overrides fakeredis's EVAL and TIME commands."""

    _server: InProcessServer

    def eval(self, script: bytes, numkeys: int, *keys_and_args: bytes) -> Any:
        """Define each script as a Lua function once, since fakeredis compiles its argument at every call."""
        if (function_name := self._server.lua_functions.get(script)) is None:
            function_name = b"redis.script_%d" % len(self._server.lua_functions)
            super().eval(b"%s = function() %s\nend" % (function_name, script), 0)
            self._server.lua_functions[script] = function_name
        return super().eval(b"return %s()" % function_name, numkeys, *keys_and_args)

    def time(self) -> list[bytes]:
        # Runs are ordered by their creation time in microseconds, so no two calls may return the same.
        self._server.microseconds += 1
        return [b"%d" % part for part in divmod(self._server.microseconds, 10**6)]


class _InProcessConnection(FakeRedisConnection):
    _server: InProcessServer

    def _connect(self) -> FakeSocket:
        return _InProcessSocket(
            self._server, self.db, client_class=redis.Redis, client_info=self._client_info
        )
