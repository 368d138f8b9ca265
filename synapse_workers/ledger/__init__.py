"""The ledger: the durable state of runs in Redis.

Every change to a run is one atomic, idempotent Lua script in `lua/`, and `lua/prelude.lua` documents the keys
and fields. The modules here are typed wrappers around those scripts, and read-only queries.
"""
