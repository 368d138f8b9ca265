"""Taint tracking through a role's functions: a model's value that one returns unchanged is still the model's.

Only a run can see that. The checker assumes that a function computes the fields that its `output` declares.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from neuron_core.tools.copied_fields import COPIED_FIELDS, is_interned, iter_leaves
from solvers.smt.terms import TRUE
from synapse_workers.payloads import Payload
from synapse_workers.workflow.concrete_taint import ConcreteTaintLabels
from synapse_workers.workflow.definition import Role
from synapse_workers.workflow.guarantees import FieldKeys
from synapse_workers.workflow.step_logic import canonicalize_value
from synapse_workers.workflow.taint import MODEL_AUTHORED


def label_copied_values(
    role: Role,
    taint: ConcreteTaintLabels,
    source: Payload,
    output: Payload,
    copied_fields: Collection[FieldKeys],
) -> ConcreteTaintLabels:
    """Return only the labels of the model's values that a function has passed from `source` to `output`.

    Args:
        role: The role that calls the function.
        taint: The labels of `source`.
        source: The payload from which the function got its arguments.
        output: The function's result.
        copied_fields: The fields of `output` that are objects from the arguments. Any other field counts
            only if it has the same path and value in `source`. A field that only the `output` of `role`
            declares must also be interned, since a model may add an undeclared field that equals a lookup.
    """
    model_fields = {label[2:] for label in taint.labels if label[0] == MODEL_AUTHORED}
    if not model_fields:
        return taint.clear_labels()

    def is_from_model(keys: FieldKeys) -> bool:
        return any(keys[:length] in model_fields for length in range(1, len(keys) + 1))

    source_fields: dict[str, set[FieldKeys]] = defaultdict(set)
    for keys, leaf in iter_leaves(source):
        source_fields[repr(canonicalize_value(leaf))].add(keys)
    # A model may repeat a value that the payload also has from a trusted source.
    model_values = {text for text, fields in source_fields.items() if all(map(is_from_model, fields))}

    own_names = taint.get_own_field_names(role)

    def is_copied_from_model(keys: FieldKeys, leaf: object) -> bool:
        text = repr(canonicalize_value(leaf))
        if keys in source_fields.get(text, ()):
            return is_from_model(keys) and (
                keys[0] not in own_names or keys in copied_fields or is_interned(leaf)
            )
        return keys in copied_fields and text in model_values

    return taint.clear_labels().add_labels(
        ((MODEL_AUTHORED, "", *keys), TRUE)
        for keys, leaf in iter_leaves(output)
        if is_copied_from_model(keys, leaf)
    )


def get_copied_fields(tool_results: Iterable[Payload]) -> set[FieldKeys]:
    """Return the payload fields that any of `tool_results`, the data of those events, reports as copied."""
    return {
        tuple(keys) if isinstance(tool_result["output"], dict) else ("result", *keys)
        for tool_result in tool_results
        for keys in tool_result["metadata"].get(COPIED_FIELDS, ())
    }
