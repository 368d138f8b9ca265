"""The four results of executing a step. Each becomes one write to the ledger, and holds payloads as JSON."""

from typing import NamedTuple

from synapse_workers.ledger.records import FanOutSeries, StepCommit
from synapse_workers.payloads import Payload
from synapse_workers.step_control import WaitRequest
from synapse_workers.workflow.step_logic import Trail


class StepCompletion(StepCommit):
    """The step ended with an outcome that a route takes, or it is a fan-out item that did not fail."""


class StepFailure(StepCommit):
    """The step failed after its last retry, or no route takes its outcome."""


class StepSuspension(NamedTuple):
    """The step leaves its worker until `wait` is over."""

    wait: WaitRequest


class StepFanOut(NamedTuple):
    """The step starts one step for each item, and waits for them.

    Attributes:
        inputs: The JSON input of each item.
        series: Identifies the items that an earlier fan-out has started.
        trail: The trail that every item starts with.
        flow_controls: Each item's `limit` and conversation. It is empty if the role has neither.
    """

    inputs: list[str]
    series: FanOutSeries
    trail: Trail
    flow_controls: list[Payload]


type StepResult = StepCompletion | StepFailure | StepSuspension | StepFanOut
