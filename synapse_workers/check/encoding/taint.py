"""Symbolic taint tracking: each label on a payload has a term that says in which runs it is present.

`workflow/taint.py` defines the labels and their propagation rules, which real runs follow too. This module
implements its primitive operations on symbolic values, and adds labels that count visits.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from neuron_core.conditions import Expression
from neuron_core.conditions.tree import FieldPath
from neuron_core.schema.schema_view import ExtraFields
from solvers.smt.containers import choose_any_item, encode_equality
from solvers.smt.expression_encoder import ExpressionEncoder, get_date_range_assumption
from solvers.smt.terms import FALSE, TRUE, Term, all_of, any_of, implies, negate
from solvers.smt.values import ABSENT, SymbolicObject, SymbolicValue, choose_first, make_scalar
from synapse_workers.check.encoding.environment import SymbolicEnvironment
from synapse_workers.check.encoding.payloads import OverlayObject
from synapse_workers.workflow.definition import Role
from synapse_workers.workflow.guarantees import FieldKeys, strip_indexes
from synapse_workers.workflow.taint import FIELD_LABEL_KINDS, MODEL_AUTHORED, TaintLabels

# The label (VISITS, role, n) means that the payload has reached the role at least n times. (MAYBE_VISITED,
# role) means that it may have reached the role in iterations that were not unrolled.
VISITS, MAYBE_VISITED = "visits", "maybe_visited"
# A field is searched for inside at most this many levels of lists.
_MAX_LIST_NESTING = 2
# The presence of a labeled field is encoded for this many keys of its path.
_MAX_SEARCH_DEPTH = 2
# Field labels are widened while there are more than this many, but never to paths shorter than this.
_MAX_FIELD_LABELS, _MIN_WIDENED_DEPTH = 48, 3


@dataclass(frozen=True)
class SymbolicTaint(TaintLabels[SymbolicValue]):
    """The taint labels of a symbolic payload, with terms in the formula of `environment`."""

    environment: SymbolicEnvironment = field(kw_only=True)

    def count_visit(self, role_name: str, max_visits: int) -> tuple[Term, Self]:
        """Count one more visit to `role_name`.

        Returns:
            The condition under which the role has already had `max_visits` visits, and the updated labels.
        """
        counts = {label[2]: term for label, term in self.labels.items() if label[:2] == (VISITS, role_name)}
        incremented = {
            (VISITS, role_name, count + 1): term
            for count, term in {0: TRUE, **counts}.items()
            if count < max_visits
        }
        is_exhausted = self._has_occurred(role_name, counts.get(max_visits, FALSE))
        return is_exhausted, replace(self, labels={**self.labels, **incremented})

    def nest_under(self, key: str) -> Self:
        """Nest the labels under `key`, and widen them if there are more than `_MAX_FIELD_LABELS`.

        Each window on a path multiplies the labels by its number of sources. Widening moves the deepest ones
        to their parent fields, which over-approximates the taint and bounds that growth. A path that a
        cycle nests under `key` for the third time is cut too.
        """

        def cut_repetition(keys: FieldKeys) -> FieldKeys:
            return keys[: keys.index(key) + 1] if keys.count(key) > 1 else keys

        taint = self._remap_fields(lambda keys: [((key, *cut_repetition(keys)), TRUE)])
        while True:
            depths = [len(label[2:]) for label in taint.labels if label[0] in FIELD_LABEL_KINDS]
            if len(depths) <= _MAX_FIELD_LABELS or max(depths) <= _MIN_WIDENED_DEPTH:
                return taint
            taint = taint._truncate_fields(max(depths) - 1)

    def propagate_to_output(
        self,
        role: Role,
        payload: SymbolicValue,
        output: SymbolicValue,
        written_fields: Mapping[str, Term],
        child: Self | None,
    ) -> Self:
        """Also let a function return a model's field unchanged, which depends on its undeclared behaviour.

        A field that the role's `output` declares, and that no model is asked for, is the function's own.
        """
        taint = super().propagate_to_output(role, payload, output, written_fields, child)
        if role.kind != "symbolic" or child:
            return taint
        own_names = self.get_own_field_names(role)
        return taint.add_labels(
            (label, all_of(term, written_fields.get(label[2], FALSE), self.environment.allow_undeclared))
            for label, term in self.labels.items()
            if label[0] == MODEL_AUTHORED and label[2] not in own_names
        )

    def copy_to_aliases(self, names_by_alias: Mapping[str, str]) -> Self:
        """Return a copy in which each alias in `names_by_alias` also has the labels of its field's name."""
        aliases = {name: alias for alias, name in names_by_alias.items()}
        return (
            self._remap_fields(
                lambda keys: [(keys, TRUE), ((aliases.get(keys[0], keys[0]), *keys[1:]), TRUE)]
            )
            if aliases
            else self
        )

    def _truncate_fields(self, depth: int) -> Self:
        return self._remap_fields(lambda keys: [(keys[:depth], TRUE)])

    def _has_occurred(self, name: str, marked: Term) -> Term:
        maybe_visited = self.labels.get((MAYBE_VISITED, name))
        return (
            any_of(marked, all_of(maybe_visited, self.environment.formula.declare_variable()))
            if maybe_visited
            else marked
        )

    def _intern_term(self, term: Term) -> Term:
        return self.environment.formula.intern_term(term)

    def _list_field_names(self, payload: SymbolicValue) -> list[str]:
        """Return the field names that a schema declares, a guarantee tracks, or a label mentions."""
        hidden_paths = (keys for paths in self.guarantee_index.hidden_fields.values() for keys in paths)
        tracked_names = (
            key for keys in (*self.guarantee_index.authorship_fields, *hidden_paths) for key in keys
        )
        return sorted(
            {
                *payload.shape.names,
                *tracked_names,
                *(label[2] for label in self.labels if label[0] in FIELD_LABEL_KINDS),
            }
        )

    def get_written_fields(
        self, result: SymbolicValue, is_from_result: Callable[[str], Term], child_taint: Self | None
    ) -> dict[str, Term]:
        """Return, for each tracked field, the condition under which the work wrote it and did not just carry
        it.

        Args:
            result: The value that the work returns.
            is_from_result: Gives that condition for a field's name.
            child_taint: The labels of `result`, if it is the output of a child run.
        """
        names = (
            [*self._list_field_names(result), *(child_taint._list_field_names(result) if child_taint else ())]
            if self.guarantee_index.tracks_fields
            else []
        )
        return {name: is_from_result(name) for name in names}

    def _has_field(self, payload: SymbolicValue, keys: FieldKeys) -> Term:
        """Over-approximate a deep field by its ancestor, because each level multiplies the candidates."""
        keys = keys[:_MAX_SEARCH_DEPTH]
        return any_of(*(field_value["present"] for _, field_value in self._find_field(payload, keys, keys)))

    def _supplies_field(self, payload: SymbolicValue, keys: FieldKeys) -> Term:
        """Like `_has_field`, but assume that a result has only the fields that its schema lists."""
        options = []
        for parents, field_value in self._find_field(payload, keys, keys):
            undeclaring_shapes = [
                parent.shape
                for parent, key in zip(parents, keys, strict=True)
                if key not in parent.shape.names
            ]
            allows_extra_field = (
                FALSE
                if undeclaring_shapes and undeclaring_shapes[0].extra_fields == ExtraFields.UNDECLARED
                else self.environment.allow_undeclared
            )
            is_plausible = any_of(field_value["given"], allows_extra_field) if undeclaring_shapes else TRUE
            options.append(all_of(field_value["present"], is_plausible))
        return any_of(*options)

    def _find_field(
        self, value: SymbolicValue, keys: FieldKeys, full_keys: FieldKeys, list_depth: int = 0
    ) -> Iterator[tuple[list[SymbolicValue], SymbolicValue]]:
        """Yield the enclosing objects and the value of each candidate for the field at `keys`.

        A list on the path is represented by one arbitrary item, which is the same for each search for
        `full_keys`.
        """
        child = value.get_child(keys[0])
        if not keys[1:]:
            yield [value], child
        elif child is not ABSENT:
            yield from (
                ([value, *parents], field_value)
                for parents, field_value in self._find_field(child, keys[1:], full_keys)
            )
        if value["array"] != FALSE and list_depth < _MAX_LIST_NESTING:
            yield from self._find_field(
                choose_any_item(self.environment.formula, value, full_keys), keys, full_keys, list_depth + 1
            )

    def _evaluate_condition(self, condition: Expression, payload: SymbolicValue) -> Term:
        return all_of(*ExpressionEncoder(self.environment.formula, payload).encode_condition(condition.tree))

    def _evaluate_violation(
        self, condition: Expression, values: SymbolicValue, facts: dict[str, Term]
    ) -> tuple[Term, str]:
        formula = self.environment.formula
        scope = OverlayObject(
            formula,
            SymbolicObject({key: make_scalar("boolean", term) for key, term in facts.items()}),
            values,
        )
        is_defined, is_true = ExpressionEncoder(formula, scope).encode_condition(condition.tree)
        # A counterexample in which the condition is false is clearer than one in which it raises an error.
        formula.soft_constraints.append(is_defined)
        are_fields_known = (
            any_of(
                field_value["declared"],
                field_value["given"],
                self._encode_has_label((MODEL_AUTHORED, ""), strip_indexes(path), values),
            )
            for path in condition.field_and_item_paths
            for field_value in [scope.get_path(path)]
        )
        return all_of(
            negate(all_of(is_defined, is_true)),
            # An overflow near the year 1 or 9999 is not reported. The monitor still stops such a run.
            any_of(is_defined, get_date_range_assumption(formula, condition.tree)),
            any_of(self.environment.allow_undeclared, all_of(*are_fields_known)),
        ), ""

    def _take_snapshot(
        self, paths_by_field: list[list[FieldPath]], values: SymbolicValue
    ) -> tuple[SymbolicValue, ...]:
        candidates_by_field = ([values.get_path(path) for path in paths] for paths in paths_by_field)
        formula = self.environment.formula
        return tuple(
            choose_first(
                formula, [(candidate["present"], candidate) for candidate in candidates[:-1]], candidates[-1]
            )
            for candidates in candidates_by_field
        )

    def _snapshots_match(
        self, approved_snapshot: tuple[SymbolicValue, ...], current_snapshot: tuple[SymbolicValue, ...]
    ) -> Term:
        return all_of(
            *(
                implies(
                    any_of(approved["present"], current["present"]),
                    encode_equality(self.environment.formula, approved, current),
                )
                for approved, current in zip(approved_snapshot, current_snapshot, strict=True)
            )
        )
