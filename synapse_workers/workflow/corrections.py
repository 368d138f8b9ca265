"""Validates and applies corrections: the changes that an approver makes to the values under approval."""

from neuron_core.schema.schema_view import SchemaView
from neuron_core.serialization.json_values import format_excerpt, format_json_path
from synapse_workers.errors import InvalidInput
from synapse_workers.payloads import Payload, validate_payload


def apply_correction(values: Payload, correction: Payload) -> Payload:
    """Return `values` with `correction` merged in. Objects merge recursively; other values are replaced."""
    return values | {
        name: apply_correction(values[name], new_value)
        if _are_both_objects(values.get(name), new_value)
        else new_value
        for name, new_value in correction.items()
    }


def get_replaced_values(values: Payload, correction: Payload) -> Payload:
    """Return the parts of `values` that `correction` overwrites, with None for each field that it adds."""
    return {
        name: get_replaced_values(values[name], new_value)
        if _are_both_objects(values.get(name), new_value)
        else values.get(name)
        for name, new_value in correction.items()
    }


def validate_correction(form: Payload | None, values: Payload, correction: Payload) -> None:
    """Verify that the approval's `form` schema allows `correction` to change `values`.

    Raises:
        InvalidInput: If there is no form, or a corrected field is not listed in it or does not match it.
    """
    if not form:
        raise InvalidInput(
            f"This approval has no form, so {format_excerpt(next(iter(correction)), 80)} cannot be changed."
        )
    _reject_unlisted_fields(SchemaView.from_schema(form), correction, [])
    corrected_values = apply_correction(values, correction)
    validate_payload(
        {name: corrected_values[name] for name in correction}, {**form, "required": []}, "The correction"
    )


def _reject_unlisted_fields(form: SchemaView, correction: Payload, path: list[str | int]) -> None:
    form_names = form.field_set.names
    for name, new_value in correction.items():
        if name not in form_names:
            raise InvalidInput(
                f"{format_excerpt(format_json_path([*path, name]), 80)} cannot be changed. The form lists: "
                f"{', '.join(format_json_path([*path, other]) for other in sorted(form_names))}."
            )
        if isinstance(new_value, dict) and form.get_child(name).field_set.names:
            _reject_unlisted_fields(form.get_child(name), new_value, [*path, name])


def _are_both_objects(old: object, new_value: object) -> bool:
    return isinstance(old, dict) and isinstance(new_value, dict)
