"""Redis connections: URL parsing, Sentinel failover, replication and health checks.

This package knows nothing about runs or workflows. The ledger and the Celery broker both connect through it.
"""
