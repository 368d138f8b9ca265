"""Taint tracking: labels that record what has happened on a payload's path, as far as guarantees need it.

A run and the checker share these propagation rules. Each label maps to an SMT term for the condition under
which the payload has it. In a run that term is always `TRUE`, and in the checker it is symbolic.

A window is a join role, whose output is `{source_role: payload}`. An outcome is ordinary unless it is
exceptional, as `failed`, `denied` and `timeout` are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple, Self

from neuron_core.conditions import Expression, parse_expression
from neuron_core.conditions.tree import FieldPath, format_field_path
from neuron_core.schema.schema_view import SchemaView
from neuron_core.tools.naming import get_short_name
from solvers.smt.terms import FALSE, TRUE, Term, all_of, any_of, negate
from synapse_workers.workflow.definition import COMPLETE, ForEachConfig, Role
from synapse_workers.workflow.guarantees import (
    ApprovalPredicate,
    FieldKeys,
    Guarantee,
    GuaranteeIndex,
    parse_field_keys,
    strip_indexes,
)
from synapse_workers.workflow.step_logic import (
    get_list_path,
)
from synapse_workers.workflow.structure import find_reachable

# A label is a tuple in one of five forms. The last two are field labels, which move with their field.
#   (ROLE_COMPLETED, role): the role ended with an ordinary outcome.
#   (APPROVED, target, fields, snapshot): a person approved these fields when they had these values.
#   (RETAINED, role, *field_label): a finished item that a fan-out may reuse has this label. Checker only.
#   (MODEL_AUTHORED, "", *keys): a model wrote the field.
#   (HIDDEN, name, *keys): the field contains data of the hidden field `name`.
type TaintLabel = tuple[Any, ...]
ROLE_COMPLETED, APPROVED, MODEL_AUTHORED, HIDDEN = "passed", "approved", "authored", "hidden"
RETAINED = "retained"
FIELD_LABEL_KINDS = (MODEL_AUTHORED, HIDDEN)


class GuaranteeViolation(NamedTuple):
    """A possible violation of `guarantee`.

    Attributes:
        condition: The term that is true if the violation occurs.
        reason: What is violated, as a clause.
        depends_on_field_labels: Whether it depends on field labels, which a child run inherits.
    """

    guarantee: Guarantee
    condition: Term
    reason: str
    depends_on_field_labels: bool = False


@dataclass(frozen=True)
class TaintLabels[P](ABC):
    """The immutable labels of one payload. `P` is a concrete payload, or a symbolic one in the checker.

    Attributes:
        guarantee_index: The roles and fields that the guarantees reference. Only those get labels.
        labels: The condition under which the payload has each label. An absent label is false.
    """

    guarantee_index: GuaranteeIndex
    labels: Mapping[TaintLabel, Term] = field(default_factory=dict)

    def add_labels(self, labels: Iterable[tuple[TaintLabel, Term]]) -> Self:
        """Return a copy that also has `labels`. The conditions of a repeated label are joined by OR."""
        if not (added := [(label, term) for label, term in labels if term != FALSE]):
            return self
        merged = dict(self.labels)
        for label, term in added:
            merged[label] = self._intern_term(any_of(merged.get(label, FALSE), term))
        return replace(self, labels=merged)

    def label_run_input(self, payload: P) -> Self:
        """Label the hidden fields of `payload`, a run's input. Inherited ones are labeled already."""
        hidden_labels = self._iter_hidden_labels(payload, lambda _: TRUE)
        return self.add_labels(
            (label, term)
            for label, term in hidden_labels
            if label[1] in self.guarantee_index.own_hidden_names
        )

    def label_external_fields(self, payload: P, names: Collection[str]) -> Self:
        """Label the hidden fields under `names`: top-level fields from a form or a tool's result."""
        return self.add_labels(self._iter_hidden_labels(payload, lambda key: TRUE if key in names else FALSE))

    def label_form_fields(self, role: Role, payload: P) -> Self:
        """Label the hidden fields of `payload` that an approver can fill in through the form of `role`."""
        form = role.approval.form if role.approval and not role.approval.tools else None
        return (
            self.label_external_fields(payload, SchemaView.from_schema(form).field_set.names)
            if form and self.guarantee_index.hidden_fields
            else self
        )

    def keep_field_labels(self, guarantee_index: GuaranteeIndex) -> Self:
        """Return only the field labels, for a payload that enters or leaves a child run.

        `guarantee_index` is that of the receiving run, in which the other labels' role names have no meaning.
        """
        return replace(
            self,
            guarantee_index=guarantee_index,
            labels={label: term for label, term in self.labels.items() if label[0] in FIELD_LABEL_KINDS},
        )

    def clear_labels(self) -> Self:
        """Return a copy with no labels."""
        return replace(self, labels={})

    def nest_under(self, key: str) -> Self:
        """Return the labels for when the payload becomes the field `key` of another, as in a window."""
        return self._remap_fields(lambda keys: [((key, *keys), TRUE)])

    def label_approval(self, target: str, values: P, granted: Term = TRUE) -> Self:
        """Record that a person approved `values` at `target`, a role or `ROLE.TOOL`, if `granted` is true."""
        predicates = self.guarantee_index.approval_predicates.get(target, ())
        return self.add_labels(
            ((APPROVED, target, _format_fields(predicate), self._take_snapshot(paths, values)), granted)
            for predicate in predicates
            for paths in [[self._list_approved_paths(predicate, path) for path in predicate.fields]]
        )

    def propagate_to_item(self, for_each: ForEachConfig) -> Self:
        """Return the labels of one item's input in the fan-out `for_each`."""
        list_keys, read_fields = (
            strip_indexes(get_list_path(for_each)),
            [strip_indexes(path) for path in parse_expression(for_each.list).field_paths],
        )

        def remap_field(keys: FieldKeys) -> Iterator[tuple[FieldKeys, Term]]:
            if list_keys and keys[: len(list_keys)] == list_keys:
                yield (for_each.item, *keys[len(list_keys) :]), TRUE
                return
            yield keys, FALSE if keys[0] == for_each.item else TRUE
            yield (
                (for_each.item,),
                TRUE if any(_get_nested_path(keys, other) for other in read_fields) else FALSE,
            )

        return self._remap_fields(remap_field)

    def merge_item_labels(self, results_field: str, items: Iterable[tuple[Self, Term]]) -> Self:
        """Return the labels of a fan-out's output, which has the items' outputs in `results_field`.

        `items` pairs the labels of each item's output with the condition under which that output is included.
        """
        remaining = self._remap_fields(lambda keys: [] if keys[0] == results_field else [(keys, TRUE)])
        return remaining.add_labels(
            (label, all_of(is_included, term))
            for item, is_included in items
            for label, term in item.nest_under(results_field).labels.items()
            if label[0] in FIELD_LABEL_KINDS
        )

    def retain_item_labels(self, role_name: str, results_field: str) -> Self:
        """Record the labels of `results_field`, whose outputs a later fan-out of `role_name` may reuse."""
        return self.add_labels(
            ((RETAINED, role_name, *label[:2], *label[3:]), term)
            for label, term in self.labels.items()
            if label[0] in FIELD_LABEL_KINDS and label[2] == results_field
        )

    def get_retained_item_labels(self, role_name: str) -> Self:
        """Return the labels of an item's output that `retain_item_labels` recorded for `role_name`."""
        return self.clear_labels().add_labels(
            (label[2:], term) for label, term in self.labels.items() if label[:2] == (RETAINED, role_name)
        )

    def propagate_to_output(
        self, role: Role, payload: P, output: P, written_fields: Mapping[str, Term], child: Self | None
    ) -> Self:
        """Return the labels of a step's output, given that these are the labels of its input.

        Args:
            role: The step's role.
            payload: The step's input.
            output: The step's output, including carried fields.
            written_fields: For each output field, the condition that the work wrote it itself.
            child: If the result is a child run's output, its labels, which the written fields keep.
        """
        if not self.guarantee_index.tracks_fields:
            return self
        taint = self._remap_fields(
            lambda keys: [
                (keys, all_of(self._has_field(output, keys[:1]), negate(written_fields.get(keys[0], FALSE))))
            ]
        )
        if child:
            child_labels = child.keep_field_labels(self.guarantee_index).labels.items()
            taint = taint.add_labels(
                (label, all_of(term, written_fields.get(label[2], FALSE))) for label, term in child_labels
            )
        if (
            self.guarantee_index.authorship_fields
            and (calls_model := self._calls_model(role, payload)) != FALSE
        ):
            taint = taint.add_labels(
                ((MODEL_AUTHORED, "", key), all_of(calls_model, term)) for key, term in written_fields.items()
            )
        if sources := [strip_indexes(path) for path in role.spec.get_source_fields(role)]:
            echoed_fields = role.spec.get_echoed_fields(role)
            taint = taint.add_labels(
                (
                    (*prefix, key),
                    all_of(
                        term, any_of(*(self._encode_has_label(prefix, source, payload) for source in sources))
                    ),
                )
                for prefix in dict.fromkeys(
                    label[:2] for label in self.labels if label[0] in FIELD_LABEL_KINDS
                )
                for key, term in written_fields.items()
                if prefix[0] == MODEL_AUTHORED or key in echoed_fields
            )
        # A value that a model invents under a hidden field's name is not secret, unless its schema declares
        # that field.
        overriding_fields = role.spec.get_overriding_fields(role)
        return taint.add_labels(
            self._iter_hidden_labels(
                output,
                lambda key: (
                    written_fields.get(key, FALSE)
                    if overriding_fields is None or key in overriding_fields
                    else FALSE
                ),
            )
        )

    def get_own_field_names(self, role: Role) -> Collection[str]:
        """Return the fields that the `output` of `role` declares, and that no model's `output` does."""
        roles = self.guarantee_index.workflow.roles.values()
        return SchemaView.from_schema(role.output).field_set.names.difference(
            *(other.spec.get_overriding_fields(other) or () for other in roles)
        )

    def propagate_to_failure(self, role: Role) -> Self:
        """Return the labels of the `failed` output of `role`, whose `error` may quote any payload it saw."""
        taint = self._remap_fields(lambda keys: [(keys, TRUE), (("error",), TRUE)])
        return taint.add_labels(
            ((HIDDEN, name, "error"), TRUE) for name in self.guarantee_index.get_child_hidden_names(role)
        )

    def label_outcome(self, role_name: str, outcome: str) -> Self:
        """Record that `role_name` has passed, if `outcome` is ordinary and some `after` lists the role."""
        has_passed = (
            role_name in self.guarantee_index.prerequisite_roles
            and outcome not in self.guarantee_index.workflow.roles[role_name].exceptional_outcomes
        )
        return self.add_labels([((ROLE_COMPLETED, role_name), TRUE)]) if has_passed else self

    def propagate_to_call(
        self, role_name: str, tool_name: str, arguments: P, approved: Term, function_taint: Self | None = None
    ) -> Self:
        """Return the labels on the arguments of one tool call.

        Args:
            role_name: The role that makes the call.
            tool_name: The tool's short name.
            arguments: The call's arguments.
            approved: The condition that a person approved the call.
            function_taint: The field labels of the result of the role's function, which its rules read.
        """
        role = self.guarantee_index.workflow.roles[role_name]
        rules = [rule for rule in role.rules if rule.tool and get_short_name(rule.tool) == tool_name]

        def remap_field(keys: FieldKeys) -> Iterator[tuple[FieldKeys, Term]]:
            # If the role has a function, its rules read only that function's result and not the payload.
            if role.call and not (rules and function_taint):
                yield keys, FALSE if rules else TRUE
                return
            for rule in rules:
                yield keys, TRUE if rule.arguments is None else FALSE
                for argument, text in (rule.arguments or {}).items():
                    for path in map(
                        strip_indexes,
                        parse_expression(text).field_and_item_paths if isinstance(text, str) else (),
                    ):
                        yield (argument,), TRUE if _get_nested_path(keys, path) else FALSE

        model_arguments = (
            self._list_field_names(arguments)
            if self.guarantee_index.authorship_fields and role.spec.get_model_condition(role)
            else ()
        )
        source = self
        if rules and function_taint:
            source = self._remap_fields(lambda _: []).add_labels(function_taint.labels.items())
        taint = source._remap_fields(remap_field).add_labels(
            ((MODEL_AUTHORED, "", key), TRUE) for key in model_arguments
        )
        return taint.label_approval(role_name, arguments, approved).label_approval(
            f"{role_name}.{tool_name}", arguments, approved
        )

    def find_violations(self, target: str, values: P) -> Iterator[GuaranteeViolation]:
        """Yield the possible violations of the guarantees at `target` by `values`, a payload or a call.

        `at_most` is not included, since it is about the whole run and not about one path.
        """
        for guarantee in self.guarantee_index.by_target.get(target, ()):
            if guarantee.condition:
                approval_terms = {
                    key: self._encode_is_approved(predicate, values)
                    for key, predicate in guarantee.approval_predicates.items()
                }
                yield GuaranteeViolation(
                    guarantee, *self._evaluate_violation(guarantee.condition, values, approval_terms)
                )
            for name in guarantee.after:
                is_missing = negate(self._has_occurred(name, self.labels.get((ROLE_COMPLETED, name), FALSE)))
                yield GuaranteeViolation(
                    guarantee, is_missing, f'"{name}" has not ended with an ordinary outcome before'
                )
            for name in guarantee.not_from_model:
                is_model_authored = self._encode_has_label(
                    (MODEL_AUTHORED, ""), parse_field_keys(name), values
                )
                yield GuaranteeViolation(guarantee, is_model_authored, f'a model wrote "{name}"', True)

    def find_leaks(self, role: Role, payload: P) -> Iterator[GuaranteeViolation]:
        """Yield the possible violations of `hidden_from_models` when `role` sends `payload` to its model."""
        if self.guarantee_index.hidden_fields and (calls_model := self._calls_model(role, payload)) != FALSE:
            yield from self.find_exposed_fields(
                [strip_indexes(path) for path in role.spec.get_model_visible_fields(role)],
                payload,
                calls_model,
            )

    def find_exposed_fields(
        self, fields: list[FieldKeys], payload: P, calls_model: Term = TRUE
    ) -> Iterator[GuaranteeViolation]:
        """Yield the possible violations of `hidden_from_models` when a model reads `fields` of `payload`.

        `calls_model` is the condition under which the model is called.
        """
        for guarantee in self.guarantee_index.by_target.get(None, ()):
            for name in guarantee.hidden_from_models:
                is_exposed = any_of(
                    *(self._encode_has_label((HIDDEN, name), keys, payload) for keys in fields)
                )
                yield GuaranteeViolation(
                    guarantee, all_of(calls_model, is_exposed), f'a model is shown "{name}"', True
                )

    def _remap_fields(self, remap_field: Callable[[FieldKeys], Iterable[tuple[FieldKeys, Term]]]) -> Self:
        """Move each field label to the fields that `remap_field` gives, each under its condition."""
        if not self.guarantee_index.tracks_fields:
            return self
        path_labels = {
            label: term for label, term in self.labels.items() if label[0] not in FIELD_LABEL_KINDS
        }
        return replace(self, labels=path_labels).add_labels(
            ((*label[:2], *keys), all_of(term, condition))
            for label, term in self.labels.items()
            if label[0] in FIELD_LABEL_KINDS
            for keys, condition in remap_field(label[2:])
        )

    def _iter_hidden_labels(
        self, payload: P, is_new: Callable[[str], Term]
    ) -> Iterator[tuple[TaintLabel, Term]]:
        """Yield a label for each hidden field of `payload` whose top-level key satisfies `is_new`."""
        for name in self.guarantee_index.hidden_fields:
            for keys in self._list_hidden_fields(name, payload):
                if (condition := is_new(keys[0])) != FALSE:
                    yield (HIDDEN, name, *keys), all_of(condition, self._supplies_field(payload, keys))

    def _list_hidden_fields(self, name: str, payload: P) -> Iterable[FieldKeys]:
        """Return the fields that the hidden `name` may match in `payload`. The checker has only schemas."""
        return self.guarantee_index.hidden_fields[name]

    def _encode_has_label(self, prefix: TaintLabel, keys: FieldKeys, payload: P) -> Term:
        """Return whether the field `keys`, a descendant or an ancestor has a label with `prefix`."""
        return any_of(
            *(
                all_of(term, self._has_field(payload, nested_keys))
                for label, term in self.labels.items()
                if label[:2] == prefix and (nested_keys := _get_nested_path(label[2:], keys))
            )
        )

    def _encode_is_approved(self, predicate: ApprovalPredicate, values: P) -> Term:
        current_snapshot = self._take_snapshot(
            [self._list_candidate_paths(path) for path in predicate.fields], values
        )
        matching = (
            all_of(term, self._snapshots_match(label[3], current_snapshot))
            for label, term in self.labels.items()
            if label[:3] == (APPROVED, predicate.role, _format_fields(predicate))
        )
        return self._has_occurred(predicate.role, any_of(*matching))

    def _list_candidate_paths(self, path: FieldPath) -> list[FieldPath]:
        """Return `path`, and the path that the field had before each window that it may have passed."""
        return (
            [path, *self._list_candidate_paths(path[1:])]
            if path[1:] and path[0] in self.guarantee_index.window_sources
            else [path]
        )

    def _list_approved_paths(self, predicate: ApprovalPredicate, path: FieldPath) -> list[FieldPath]:
        """Return the candidate paths of the field `path` at the approving role, in order of preference.

        A window that lies on every route from that role to the guarantee adds its source's name only later,
        so a field of that name in the approved payload is a different field.
        """
        index, paths = self.guarantee_index, self._list_candidate_paths(path)
        targets = [
            guarantee.role
            for guarantee in index.workflow.guarantees
            if predicate in guarantee.approval_predicates.values()
        ]

        def has_later_prefix(candidate: FieldPath) -> bool:
            keys = strip_indexes(candidate)
            if keys in index.declared_fields and keys[1:] not in index.declared_fields:
                return False
            sources_without_window = {
                name: sources
                for name, sources in index.workflow.source_roles.items()
                if not (keys[0] in sources and name != COMPLETE and index.workflow.roles[name].aggregate)
            }
            return predicate.role.partition(".")[0] not in find_reachable(sources_without_window, targets)

        skipped_count = len(list(takewhile(has_later_prefix, paths[:-1])))
        return paths[skipped_count:] + paths[:skipped_count]

    def _calls_model(self, role: Role, payload: P) -> Term:
        condition = role.spec.get_model_condition(role)
        return self._evaluate_condition(parse_expression(condition), payload) if condition else FALSE

    def _supplies_field(self, payload: P, keys: FieldKeys) -> Term:
        """Return whether `payload`, which comes from outside, counts as supplying the field `keys`."""
        return self._has_field(payload, keys)

    def _has_occurred(self, name: str, condition: Term) -> Term:
        """Return the term for a label about the role `name`. The checker widens `condition` in cycles."""
        return condition

    def _intern_term(self, term: Term) -> Term:
        """Return an equivalent of `term`. The checker returns a short name for it."""
        return term

    @abstractmethod
    def _list_field_names(self, payload: P) -> Iterable[str]: ...

    @abstractmethod
    def _has_field(self, payload: P, keys: FieldKeys) -> Term: ...

    @abstractmethod
    def _evaluate_condition(self, condition: Expression, payload: P) -> Term: ...

    @abstractmethod
    def _evaluate_violation(
        self, condition: Expression, values: P, facts: dict[str, Term]
    ) -> tuple[Term, str]: ...

    @abstractmethod
    def _take_snapshot(self, paths_by_field: list[list[FieldPath]], values: P) -> Hashable: ...

    @abstractmethod
    def _snapshots_match(self, approved_snapshot: Any, current_snapshot: Any) -> Term: ...


def _get_nested_path(first: FieldKeys, second: FieldKeys) -> FieldKeys | None:
    """Return the longer of two fields if the shorter one contains it, and otherwise None."""
    shorter, longer = sorted((first, second), key=len)
    return longer if longer[: len(shorter)] == shorter else None


def _format_fields(predicate: ApprovalPredicate) -> str:
    return ", ".join(map(format_field_path, predicate.fields))
