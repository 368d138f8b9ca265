"""Embedded mode: without `SYNAPSE_REDIS_URL`, the same worker and ledger run on a private Redis server."""
