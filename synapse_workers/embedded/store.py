"""A `LedgerStore` for the embedded Redis. No operator monitors that server, so its failures raise at once."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from synapse_workers.embedded import diagnostics
from synapse_workers.embedded.server import get_redis_directory, is_server_running, open_embedded_redis
from synapse_workers.errors import RedisUnavailable
from synapse_workers.ledger.store import LedgerStore


@contextlib.contextmanager
def open_embedded_store(data_directory: Path, outage_timeout_seconds: float) -> Iterator[LedgerStore]:
    """Yield a store on the embedded Redis, and on exit wait for its writes to reach the append-only file.

    Args:
        data_directory: The value of `SYNAPSE_HOME`.
        outage_timeout_seconds: How long a call keeps retrying while the server restarts.

    Raises:
        UsageError: The directory is not writable.
        RedisUnavailable: The server has stopped, or cannot write to its disk.
    """
    with open_embedded_redis(data_directory) as url:
        store = _EmbeddedStore(url, outage_timeout_seconds, get_redis_directory(data_directory))
        yield store
        store.wait_for_aof_flush()


class _EmbeddedStore(LedgerStore):
    def __init__(self, url: str, outage_timeout_seconds: float, directory: Path) -> None:
        self._directory = directory
        super().__init__(url, outage_timeout_seconds)

    def call_with_retry[T](
        self, operation: Callable[[], T], outage_timeout_seconds: float | None = None
    ) -> T:
        result = super().call_with_retry(operation, outage_timeout_seconds)
        # Redis replies even if the write to its append-only file fails, and reports that to the next PING.
        super().call_with_retry(
            lambda: self._send_command(b"PING", wait_for_replica=False), outage_timeout_seconds
        )
        return result

    def wait_for_aof_flush(self) -> None:
        """Wait for buffered writes, which Redis postpones for up to 2 s on a busy disk, and may then fail."""
        deadline = time.monotonic() + 2.5
        while self.supports_info and time.monotonic() < deadline:
            if not self.call_with_retry(lambda: self.redis.info("persistence"), 2).get("aof_buffer_length"):
                return
            time.sleep(0.01)

    def should_stop_retrying(
        self, error: Exception, elapsed_seconds: float, outage_timeout_seconds: float | None
    ) -> bool:
        # MISCONF is Redis's error code for a failed write to disk.
        is_permanent = str(error).startswith("MISCONF") or not is_server_running(self._directory)
        return is_permanent or super().should_stop_retrying(error, elapsed_seconds, outage_timeout_seconds)

    def build_unavailable_error(self, error: Exception) -> RedisUnavailable:
        if str(error).startswith("MISCONF"):
            cause = str(error).partition(" script: ")[0].rpartition(": ")[2]
            return diagnostics.build_write_error(self._directory, f"its disk is full or failing ({cause})")
        if is_server_running(self._directory):
            return super().build_unavailable_error(error)
        return diagnostics.diagnose_stopped_server(self._directory)
