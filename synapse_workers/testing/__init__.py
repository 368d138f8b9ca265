"""Runs workflows inside a test, with no Redis server, worker or model."""

from synapse_workers.testing.async_client import AsyncTestClient
from synapse_workers.testing.client import TestClient
from synapse_workers.testing.script import ScriptMismatch

__all__ = ["AsyncTestClient", "ScriptMismatch", "TestClient"]
