"""The taint labels of a real payload, for the run-time monitor and for counterexample replay.

`taint.py` has the propagation rules. Here every condition is decided on concrete values.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from neuron_core.conditions import EvaluationError, Expression
from neuron_core.conditions.interpreter import follow_path
from neuron_core.conditions.tree import FieldPath
from solvers.smt.terms import FALSE, TRUE, Term, any_of
from synapse_workers.payloads import Payload
from synapse_workers.step_control import WorkResult
from synapse_workers.workflow.definition import Role
from synapse_workers.workflow.guarantees import (
    FieldKeys,
    GuaranteeIndex,
    parse_field_keys,
)
from synapse_workers.workflow.step_logic import (
    Trail,
    canonicalize_value,
    merge_carried_fields,
    select_result_fields,
)
from synapse_workers.workflow.taint import (
    TaintLabels,
)

# If a hidden name matches more fields of one value, their top-level fields are labeled instead.
_MAX_HIDDEN_FIELDS = 100


class ConcreteTaintLabels(TaintLabels[Payload]):
    """The labels of a concrete payload, in a run or a replay.

    They are stored as keys of the step's trail, each as a JSON list. No role's name starts with "[".
    """

    @classmethod
    def from_trail(cls, guarantee_index: GuaranteeIndex, trail: Trail | None) -> Self:
        """Read the labels that are stored in `trail`, for a workflow with `guarantee_index`."""
        return cls(
            guarantee_index, {tuple(json.loads(key)): TRUE for key in trail or () if key.startswith("[")}
        )

    def write_to_trail(self, trail: Trail) -> Trail:
        """Return the visit counts of `trail` plus these labels, which replace any that it had."""
        visits = {key: count for key, count in trail.items() if not key.startswith("[")}
        return visits | {json.dumps(label): 1 for label in self.labels}

    def merge_window_labels(self, arrivals: Mapping[str, Self]) -> Self:
        """Return a window's labels, from `arrivals`: the labels of each source that arrived in time."""
        return self.clear_labels().add_labels(
            label for source, taint in arrivals.items() for label in taint.nest_under(source).labels.items()
        )

    def propagate_to_result(
        self, role: Role, payload: Payload, result: WorkResult, child: Self | None
    ) -> Self:
        """Call `propagate_to_output` for the work's `result`, which has no carried fields yet."""
        written_fields = (
            select_result_fields(role, payload, result.output)
            if result.written_fields is None
            else result.written_fields
        )
        return self.propagate_to_output(
            role,
            payload,
            merge_carried_fields(role, payload, result.output),
            dict.fromkeys(written_fields, TRUE),
            child,
        )

    def label_hidden_fields(self, value: Any) -> Self:
        """Label every hidden field of `value`, the result of a function or a tool."""
        return self.add_labels(self._iter_hidden_labels(value, lambda _: TRUE))

    def _list_field_names(self, payload: Payload) -> Iterable[str]:
        return payload

    def _list_hidden_fields(self, name: str, payload: Payload) -> Iterable[FieldKeys]:
        fields = sorted(set(_iter_fields_with_suffix(payload, parse_field_keys(name))))
        # An object that is keyed by ids has a path for each entry, and every later step would store them all.
        return fields if len(fields) <= _MAX_HIDDEN_FIELDS else sorted({keys[:1] for keys in fields})

    def _has_field(self, payload: Any, keys: FieldKeys) -> Term:
        if not keys:
            return TRUE
        if isinstance(payload, list):
            return any_of(*(self._has_field(item, keys) for item in payload))
        return (
            self._has_field(payload[keys[0]], keys[1:])
            if isinstance(payload, dict) and keys[0] in payload
            else FALSE
        )

    def _evaluate_condition(self, condition: Expression, payload: Payload) -> Term:
        return TRUE if condition.is_satisfied(payload) else FALSE

    def _evaluate_violation(
        self, condition: Expression, values: Payload, facts: dict[str, Term]
    ) -> tuple[Term, str]:
        try:
            is_satisfied = condition.is_satisfied(
                {**values, **{key: term == TRUE for key, term in facts.items()}}
            )
        except EvaluationError as error:
            return TRUE, str(error)
        return FALSE if is_satisfied else TRUE, f"{condition.source} is false"

    def _take_snapshot(self, paths_by_field: list[list[FieldPath]], values: Payload) -> str:
        """Return a digest of some fields of `values`, each read at the first of its paths that exists."""
        candidate_values = [
            [
                canonicalize_value(lookup[0])
                for candidate_path in paths
                if (lookup := follow_path(values, candidate_path))[1] == len(candidate_path)
            ]
            for paths in paths_by_field
        ]
        return hashlib.sha256(repr([candidates[:1] for candidates in candidate_values]).encode()).hexdigest()[
            :32
        ]

    def _snapshots_match(self, approved_snapshot: str, current_snapshot: str) -> Term:
        return TRUE if approved_snapshot == current_snapshot else FALSE


def _iter_fields_with_suffix(value: Any, suffix: FieldKeys, keys: FieldKeys = ()) -> Iterator[FieldKeys]:
    """Yield each outermost field in `value`, which is at `keys`, whose path ends with `suffix`."""
    if keys[-len(suffix) :] == suffix:
        yield keys
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _iter_fields_with_suffix(child, suffix, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_fields_with_suffix(item, suffix, keys)
