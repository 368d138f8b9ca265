"""Inlines a child workflow's run into its parent's formula, so that values and taint flow in and out."""

from itertools import chain

from neuron_core.schema.pydantic_models import BoundSchema, to_normalized_schema
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import Term, UnprovableError, all_of
from solvers.smt.values import SymbolicValue
from synapse_workers.check.encoding.taint import SymbolicTaint
from synapse_workers.check.encoding.visit import (
    EncodedWorkflow,
    Incompleteness,
    SymbolicMessage,
    SymbolicVisit,
)
from synapse_workers.workflow.structure import find_unknown_roles

# Each role that starts a child inlines a copy of it, so the role count can grow exponentially with depth.
_MAX_INLINED_ROLES = 2_000


class ChildRunEncoder:
    """Encodes one run of a child workflow on construction.

    A child that is recursive, or that exceeds `_MAX_INLINED_ROLES`, is not inlined. Its output is then an
    external value, and the visit gets an `Incompleteness` because taint is not tracked through it.

    Args:
        visit: The parent's visit that starts the child.
        file: The child's file, as the role names it.
        path_condition: The child is started.
        child_input: The child's input.
        taint: The taint labels of `child_input`.

    Attributes:
        workflow: The child workflow.
        output_message: The child's output and its taint labels. It is sent if the child completes.
        inlined_run: The child's encoding, or None if it is not inlined.
        external_output: The variable for the child's output. It is set only if the child is not inlined.
        external_schema: The schema that `external_output` is assumed to match.

    Raises:
        UnprovableError: A route of the child names a role that does not exist.
    """

    def __init__(
        self,
        visit: SymbolicVisit,
        file: str,
        path_condition: Term,
        child_input: SymbolicValue,
        taint: SymbolicTaint,
    ) -> None:
        self.workflow = child = visit.workflow.get_child(file)
        self.inlined_run: EncodedWorkflow | None = None
        environment = visit.environment
        if any(find_unknown_roles(child)):
            raise UnprovableError(f"its child {child.name} names a role that does not exist")
        is_valid = encode_schema(visit.formula, child_input, child.input)
        if visit.role.workflow and isinstance(child.input, BoundSchema):
            visit.formula.soft_constraints.append(is_valid)  # The model may accept more than its schema.
        else:
            path_condition = all_of(path_condition, is_valid)
        environment.inlined_role_count += len(child.roles)
        ancestors = (*visit.parent_visits, visit)
        is_recursive = any(ancestor.workflow.name == child.name for ancestor in ancestors)
        if is_recursive or environment.inlined_role_count > _MAX_INLINED_ROLES:
            schema = visit.role.output if visit.role.workflow and not visit.role.carry else None
            self.external_schema = schema and to_normalized_schema(schema)
            path_condition, self.external_output = visit.create_external_value(
                f"output of {file}", self.external_schema, path_condition
            )
            self.output_message = SymbolicMessage(path_condition, self.external_output, taint.clear_labels())
            cause = "starts itself" if is_recursive else "is one of too many children"
            reason = f"{child.name} {cause}, so no field is followed through it"
            visit.incompleteness.append(Incompleteness(path_condition, reason, is_taint_only=True))
            return
        if isinstance(child.input, BoundSchema):
            # A pydantic model converts values, fills in defaults and runs validators, so fields can change.
            path_condition, child_input = visit.create_external_value(
                f"input of {file}", to_normalized_schema(child.input), path_condition
            )
        guarantee_index = child.guarantee_index.with_inherited_policy(taint.guarantee_index.child_policy)
        start_message = SymbolicMessage(path_condition, child_input, taint.keep_field_labels(guarantee_index))
        self.inlined_run = run = visit.encode_child_workflow(child, environment, start_message, ancestors)
        self.output_message = run.encode_output()
        for child_visit in chain.from_iterable(run.all_visits.values()):
            visit.incompleteness += child_visit.incompleteness
        for child_visit in chain.from_iterable(run.visits.values()):
            visit.descendant_visits += [child_visit, *child_visit.descendant_visits]
            visit.violations += [
                violation for violation in child_visit.violations if violation.depends_on_field_labels
            ]
