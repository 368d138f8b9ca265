"""A disk cache of model replies, so that an evaluation can be repeated or resumed without model calls.

Each reply is one JSON file, named by the SHA-256 hash of the model's name, the server's URL and the request.
"""

import hashlib
import json
import time
import uuid
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from neuron_core.errors import UsageError
from neuron_core.models.base import Capabilities, ChatRequest, Model, ModelReply, Usage


class _CacheEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    reply: ModelReply
    seconds: float


class CachedModel(Model):
    """Wraps a model with the reply cache, and meters its usage.

    The totals count a cached reply at its original cost, so a repeated evaluation reports the same numbers.

    Attributes:
        usage: The total tokens of all replies.
        seconds: The total latency of all replies.
        calls: The number of requests, including cache hits.
        cached_calls: The number of cache hits.
    """

    def __init__(self, model: Model, cache_directory: Path | None, *, server_url: str = "") -> None:
        """Wrap `model`.

        Args:
            model: Answers the requests that are not in the cache.
            cache_directory: Where replies are stored, or None to disable caching.
            server_url: Distinguishes servers that use the same model name.
        """
        self.name = model.name
        self.usage = Usage()
        self.seconds = 0.0
        self.calls = 0
        self.cached_calls = 0
        self._model = model
        self._cache_directory = cache_directory
        self._server_url = server_url

    async def capabilities(self) -> Capabilities:
        return await self._model.capabilities()

    async def chat(self, request: ChatRequest) -> ModelReply:
        # Do not sort the keys: the order of a schema's properties determines the order in which the model
        # generates them.
        cache_key = json.dumps([self.name, self._server_url, request.model_dump(mode="json")])
        file_name = f"{hashlib.sha256(cache_key.encode()).hexdigest()}.json"
        entry = self._read_entry(file_name)
        if entry is None:
            start_time = time.monotonic()
            reply = await self._model.chat(request)
            entry = _CacheEntry(reply=reply, seconds=time.monotonic() - start_time)
            self._write_entry(file_name, entry)
        else:
            self.cached_calls += 1
        self.calls += 1
        self.usage += entry.reply.usage
        self.seconds += entry.seconds
        return entry.reply

    def _read_entry(self, file_name: str) -> _CacheEntry | None:
        if self._cache_directory is None:
            return None
        try:
            return _CacheEntry.model_validate_json((self._cache_directory / file_name).read_bytes())
        except OSError, ValidationError:
            return None

    def _write_entry(self, file_name: str, entry: _CacheEntry) -> None:
        if self._cache_directory is None:
            return
        try:
            self._cache_directory.mkdir(parents=True, exist_ok=True)
            # Write and then rename, so that a reader never sees a partial entry.
            temporary_path = self._cache_directory / f"{uuid.uuid4().hex}.partial"
            temporary_path.write_text(entry.model_dump_json(), encoding="utf-8")
            temporary_path.replace(self._cache_directory / file_name)
        except OSError as error:
            raise UsageError(
                f"Cannot write the reply cache in {self._cache_directory}: {error.strerror}. "
                "Specify another directory with --cache, or pass --no-cache."
            ) from None
