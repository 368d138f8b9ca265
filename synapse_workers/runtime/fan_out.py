"""The two halves of a `for_each` fan-out: building one input for each item, and collecting the outputs."""

from neuron_core.serialization.json_values import MAX_BYTES
from synapse_workers.ledger.records import Arrival, FanOutSeries, StepRecord
from synapse_workers.payloads import Payload, encode_json
from synapse_workers.step_control import EndStep, StepFailedError
from synapse_workers.workflow.definition import ForEachConfig, Role
from synapse_workers.workflow.step_logic import (
    build_item_keys,
    ends_fan_out,
    split_fan_out,
)

MAX_ITEMS = 10_000
_MAX_TOTAL_INPUT_BYTES = 8 * MAX_BYTES


def encode_item_inputs(for_each: ForEachConfig, payload: Payload, *, has_partial_results: bool) -> list[str]:
    """Return the JSON input of each item of the list that `for_each` selects from `payload`.

    If `has_partial_results`, the inputs omit the field that contains them.

    Raises:
        StepFailedError: If there are too many items, or their inputs are too large in total.
        EvaluationError: If `for_each.list` does not give a list.
    """
    shared_fields, items = split_fan_out(for_each, payload, has_partial_results=has_partial_results)
    if len(items) > MAX_ITEMS or len(items) * len(encode_json(shared_fields)) > _MAX_TOTAL_INPUT_BYTES:
        raise StepFailedError(
            f"for_each takes at most {MAX_ITEMS:,} items, whose inputs may total {_MAX_TOTAL_INPUT_BYTES:,} "
            f"bytes. {for_each.list} has {len(items):,} items; split it across runs."
        )
    return [encode_json({**shared_fields, for_each.item: item}) for item in items]


def get_series_key(role_name: str) -> str:
    """Return the trail's key for the step number of the fan-out that `role_name` continues."""
    return f"#{role_name}"


def build_series(for_each: ForEachConfig, payload: Payload, first_step_number: int) -> FanOutSeries:
    """Return what matches the items of `for_each` in `payload` to those since step `first_step_number`."""
    _, items = split_fan_out(for_each, payload)
    return FanOutSeries(first_step_number, build_item_keys(items))


def is_item_finished(role: Role, step: StepRecord) -> bool:
    """Return whether the item `step` of a fan-out of `role` has an output for the list of results."""
    return step.status != "failed" and not ends_fan_out(role, step.outcome or "done")


def collect_partial_results(role: Role, arrivals: list[Arrival]) -> list[Payload | None]:
    """Return the output of each item of `role` in `arrivals`, in list order, or None if it is unfinished."""
    items = sorted(arrivals, key=lambda arrival: arrival[0].number)
    return [output if is_item_finished(role, step) else None for step, output in items]


def collect_item_outputs(role: Role, arrivals: list[Arrival]) -> list[Payload]:
    """Return the outputs of `arrivals`, the finished item steps of a fan-out of `role`, in list order.

    Raises:
        StepFailedError: If an item failed.
        EndStep: If an item ended with an exceptional outcome that ends the whole fan-out.
    """
    items = sorted(arrivals, key=lambda arrival: arrival[0].number)
    for step, output in items:
        if step.status == "failed":
            raise StepFailedError(f"item {step.item_index} failed: {output['error']}")
        if step.outcome and ends_fan_out(role, step.outcome):
            raise EndStep(step.outcome, f'item {step.item_index} ended with "{step.outcome}"')
    return [output for _, output in items]
