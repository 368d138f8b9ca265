"""The Python API with which an application submits, inspects and controls runs.

`sync_client` has `Client`, and `async_client` adapts it to asyncio. `approvals` and `bulk` implement the
operations that need more than one ledger request. Applications import from `synapse_workers` itself.
"""
