"""Workflows of many roles on many machines, on Celery and Redis."""

# The imports are lazy so that a command loads only the subsystems that it uses.
lazy from synapse_workers.check import check_workflow
lazy from synapse_workers.cli import run_command
lazy from synapse_workers.client.async_client import AsyncClient
lazy from synapse_workers.client.sync_client import Client
lazy from synapse_workers.durations import parse_duration
lazy from synapse_workers.errors import (
    FleetFull,
    InvalidInput,
    NotAssignee,
    PayloadTooLarge,
    RedisUnavailable,
    UnknownRun,
    WrongState,
)
lazy from synapse_workers.ledger.fleet_status import Status
lazy from synapse_workers.loading import load_workflow
lazy from synapse_workers.runs import Event, Run, Step
lazy from synapse_workers.runtime.current_step import current_run, role_state
lazy from synapse_workers.settings import Settings
lazy from synapse_workers.worker.main import run_worker
lazy from synapse_workers.workflow.definition import Workflow

__all__ = [
    "AsyncClient",
    "Client",
    "Event",
    "FleetFull",
    "InvalidInput",
    "NotAssignee",
    "PayloadTooLarge",
    "RedisUnavailable",
    "Run",
    "Settings",
    "Status",
    "Step",
    "UnknownRun",
    "Workflow",
    "WrongState",
    "check_workflow",
    "current_run",
    "load_workflow",
    "parse_duration",
    "role_state",
    "run_command",
    "run_worker",
]
