"""The data of symbolic execution: a visit to a role, the messages between visits, and proof obligations.

A `Term` is an SMT-LIB expression, so a field such as `is_sent` is a condition on the run and not a Python
bool. A *path condition* is the term that is true in exactly those runs that reach some point of a visit.
Methods that can end a path take the path condition before them and return the one after them. A *soft
constraint* is a preference that makes counterexamples simpler. It never affects whether one exists.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import FieldPath
from neuron_core.schema.schema_view import SchemaView
from neuron_core.serialization.toml.line_index import Location
from solvers.smt.expression_encoder import ExpressionEncoder, get_date_assumption
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import FALSE, Term, all_of, negate
from solvers.smt.values import ABSENT, SymbolicValue
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.environment import SymbolicEnvironment
from synapse_workers.check.encoding.payloads import ValidatedValue
from synapse_workers.check.encoding.taint import SymbolicTaint
from synapse_workers.workflow.definition import ApprovalConfig, Workflow
from synapse_workers.workflow.guarantees import iter_declared_paths
from synapse_workers.workflow.taint import GuaranteeViolation


class SymbolicMessage(NamedTuple):
    """A payload that one role may send to another.

    Attributes:
        is_sent: The run sends this message.
        payload: Its content.
        taint: The payload's taint labels.
        is_one_of_many: It represents several concurrent messages that are not encoded separately.
    """

    is_sent: Term
    payload: SymbolicValue
    taint: SymbolicTaint
    is_one_of_many: Term = FALSE


class SymbolicResult(NamedTuple):
    """One way in which a role's work can end.

    Attributes:
        outcome: The outcome's name.
        condition: The work ends this way.
        value: What the work returns, or None if the payload passes through unchanged.
        carries_all: Whether the whole payload is carried into the output, whatever the role's `carry` says.
        child_taint: The taint labels of `value`, if it is the output of a child run.
    """

    outcome: str
    condition: Term
    value: SymbolicValue | None = None
    carries_all: bool = False
    child_taint: SymbolicTaint | None = None


class ProofObligation(NamedTuple):
    """A requirement on a payload that must be proved, because the step fails if it is violated.

    Attributes:
        location: The key within the role that has the requirement.
        failure_condition: A run reaches the requirement and violates it.
        claim: The requirement as a clause that completes "not proved that ...".
        code: The finding code to report with a counterexample.
        declared_fields: For each field that the requirement reads, whether a schema describes it. A failure
            on an undescribed field is reported as `not_proved` and not as an error.
        hint: How to fix it. It is set only for an obligation that is never reported as an error.
    """

    location: Location
    failure_condition: Term
    claim: str
    code: str = "failing_expression"
    declared_fields: Mapping[FieldPath, Term] = {}
    hint: str = ""


class Incompleteness(NamedTuple):
    """A case in which the formula may omit some runs, so that no guarantee downstream can be proved.

    Attributes:
        condition: The case occurs.
        reason: The explanation for the `not_proved` finding.
        is_taint_only: Whether it affects only guarantees that track fields: `not_from_model` and
            `hidden_from_models`.
    """

    condition: Term
    reason: str
    is_taint_only: bool = False


class WorkStart(NamedTuple):
    """A start of work that some guarantee's `at` names.

    Attributes:
        at: The role, "ROLE.TOOL" or "complete".
        condition: The work starts.
        start_count: How many times it starts.
        values: The fields that the guarantee's `require` can read.
        is_final: Whether the payload takes no other route. The work then starts once, however many
            iterations of a cycle came before.
    """

    at: str
    condition: Term
    start_count: Term
    values: SymbolicValue
    is_final: bool


class SymbolicApproval(NamedTuple):
    """An approval of a role's payload, or of the arguments of a call that a rule makes.

    Attributes:
        config: The role's `approval` table.
        values: The payload or arguments after any correction.
        path_condition: The path condition after `when` and `assignee` are evaluated.
        is_granted: If the step continues, it does so with a person's approval of `values`.
        is_refusable: A request is pending, so the step can end as `denied` or `timeout`.
        is_corrected: The approver submits `correction`.
        correction: The data entered in the approval's form, or None if it has no form.
    """

    config: ApprovalConfig
    values: SymbolicValue
    path_condition: Term
    is_granted: Term
    is_refusable: Term
    is_corrected: Term = FALSE
    correction: SymbolicVariable | None = None


class EncodedWorkflow(Protocol):
    """The part of `WorkflowEncoder`, which imports this module, that a visit needs to inline a child run."""

    visits: dict[str, list[SymbolicVisit]]
    all_visits: dict[str, list[SymbolicVisit]]

    def encode_output(self) -> SymbolicMessage:
        """Return the run's output, which is sent if the run completes."""


type EncodeWorkflow = Callable[
    [Workflow, SymbolicEnvironment, SymbolicMessage, tuple[SymbolicVisit, ...]], EncodedWorkflow
]


@dataclass(eq=False)
class SymbolicVisit:
    """One execution of one role: when it is reached, what can fail, and how it can end.

    `step_encoder.encode_visit` and the role's encoder fill in the fields after `parent_visits`. The analyses
    and the counterexample replay read them.
    """

    environment: SymbolicEnvironment
    workflow: Workflow
    # The role's name.
    name: str
    # Distinguishes the role's visits in different iterations of a cycle or on parallel branches.
    number: int
    message: SymbolicMessage
    # Encodes a child run: the `WorkflowEncoder` class.
    encode_child_workflow: EncodeWorkflow
    # In a child run, the visits that started it and its ancestors, outermost first.
    parent_visits: tuple[SymbolicVisit, ...] = ()

    # The `RoleEncoder` that encoded the work. The replay dispatches on its class.
    role_encoder: object = field(init=False)
    # The approval of the whole payload. Approvals of tool calls are in `ToolCallEncoder`.
    approval: SymbolicApproval | None = None
    # The payload after validation and any correction.
    payload: SymbolicValue = ABSENT
    # The payload that the work gets. In a fan-out it is that of one item, and otherwise it is `payload`.
    item: SymbolicValue = ABSENT
    # The value that the role's rules read: the result of its function if it has one, or else `item`.
    rule_input: SymbolicValue = ABSENT
    # The taint labels at the point being encoded. While the work is encoded, they are those of `item`.
    taint: SymbolicTaint = field(init=False)
    # Each outcome that the visit can end with, and the message that it then sends.
    exits: list[tuple[str, SymbolicMessage]] = field(default_factory=list)
    # Each visit that may have sent `message`, after the condition under which it did.
    senders: list[tuple[Term, SymbolicVisit]] = field(default_factory=list)
    # This visit also represents iterations or branches that are not encoded separately.
    is_repeated: Term = FALSE

    # The condition of each exceptional outcome that does not come from the work itself.
    exceptional_outcomes: dict[str, Term] = field(default_factory=dict)
    # In a recursive workflow, the ancestor runs have already used the role's `max_visits`.
    is_exhausted_by_parents: Term = FALSE
    # The step fails before its approval is requested and before its work starts.
    fails_early: Term = FALSE
    # An approver, if asked, denies the request or lets it time out.
    approver_refuses: Term = FALSE
    # Such a refusal blocks one of the role's tool calls.
    is_call_refused: Term = FALSE

    # How many times the work starts: once, or once for each item of a fan-out.
    start_count: Term = "1.0"
    # The list of the items' outputs in a fan-out.
    fan_out_results: SymbolicVariable | None = None
    # That list if the fan-out ends exceptionally, with null for each unfinished item.
    partial_results: SymbolicVariable | None = None
    # The labels that a finished item's output can have, each with the condition under which it does.
    item_taints: list[tuple[SymbolicTaint, Term]] = field(default_factory=list)

    obligations: list[ProofObligation] = field(default_factory=list)
    incompleteness: list[Incompleteness] = field(default_factory=list)
    # The visits of the child runs that this visit starts, at any depth.
    descendant_visits: list[SymbolicVisit] = field(default_factory=list)
    work_starts: list[WorkStart] = field(default_factory=list)
    violations: list[GuaranteeViolation] = field(default_factory=list)

    # For each rule, it is the first one whose condition is true.
    rule_selected: list[Term] = field(default_factory=list)
    # For each rule, its condition is true, regardless of earlier rules.
    rule_matches: list[Term] = field(default_factory=list)
    no_rule_matches: Term = FALSE

    # For a window, the message from each source role.
    sources: Mapping[str, SymbolicMessage] = field(default_factory=dict)
    # For a window, each source's message arrives before the timeout.
    arrived_in_time: dict[str, Term] = field(default_factory=dict)
    # The window opens, and some source never sends it a message.
    is_starved: Term = FALSE

    def __post_init__(self) -> None:
        self.role, self.formula = self.workflow.roles[self.name], self.environment.formula
        self.is_reached = self.message.is_sent
        self.received_payload = self.message.payload
        self.taint = self.message.taint

    def make_key(self, *purpose: Hashable) -> Hashable:
        """Return the key of this visit's variable for `purpose`.

        Corresponding visits in two versions of a workflow get equal keys, and therefore share variables.
        """
        return (
            *(visit.make_key() for visit in self.parent_visits[-1:]),
            self.workflow.name if self.parent_visits else "",
            self.name,
            self.number,
            *purpose,
        )

    def encode_possible_outcome(self, outcome: str, is_enabled: Term, *purpose: Hashable) -> Term:
        """Return a free choice of whether the environment causes the exceptional `outcome`.

        Args:
            outcome: "failed", "denied" or "timeout".
            is_enabled: The environment's switch that must be true for it to occur.
            purpose: Distinguishes several causes of the same outcome in one visit.

        Returns:
            The condition under which it occurs. That is `FALSE` if it has no route, because it would only
            end the run, unless two versions are being compared.
        """
        has_route = any(route.when == outcome for route in self.workflow.outgoing_routes[self.name])
        if not (has_route or self.environment.is_shared):
            return FALSE
        occurs = self.formula.get_uninterpreted(self.make_key(outcome, *purpose))
        self.formula.soft_constraints.append(negate(occurs))
        return all_of(is_enabled, occurs)

    def create_external_value(
        self, purpose: str, schema: dict[str, Any] | None, path_condition: Term, **attributes: Term
    ) -> tuple[Term, SymbolicVariable]:
        """Declare an object that a function, a model or another system supplies.

        Args:
            purpose: Distinguishes the visit's external values.
            schema: The schema that the object is assumed to match.
            path_condition: The path condition so far.
            attributes: The object's attributes, as `SymbolicValue` defines them.

        Returns:
            The path condition with that assumption, and the object.
        """
        variable = self.environment.get_variable(self.make_key(purpose), schema, **attributes)
        self.formula.soft_constraints.append(is_valid := encode_schema(self.formula, variable, schema))
        return self.formula.intern_term(all_of(path_condition, is_valid)), variable

    def encode_expression(
        self,
        location: Location,
        expression: str,
        payload: SymbolicValue,
        path_condition: Term,
        expected_type: str = "present",
    ) -> tuple[Term, SymbolicValue]:
        """Encode an expression, with a proof obligation that it evaluates without an error.

        Args:
            location: The key within the role that has the expression.
            expression: Its source text.
            payload: The value whose fields it reads.
            path_condition: The path condition so far.
            expected_type: The JSON type that its value must have, or "present" for any type.

        Returns:
            The path condition after a successful evaluation, and the expression's value.
        """
        parsed = parse_expression(expression)
        is_defined, value = ExpressionEncoder(self.formula, payload).encode_value(parsed.tree)
        requirement = all_of(is_defined, value[expected_type])
        claim = f'"{self.name}" can evaluate {expression} for every input'
        is_assumed = all_of(path_condition, get_date_assumption(self.formula, [parsed.tree]))
        self.add_obligation(location, requirement, is_assumed, payload, parsed.field_and_item_paths, claim)
        return self.formula.intern_term(all_of(path_condition, requirement)), value

    def require_schema(
        self, key: str, schema: dict[str, Any] | None, payload: SymbolicValue, path_condition: Term
    ) -> tuple[Term, SymbolicValue]:
        """Add a proof obligation that a payload which the role did not produce matches a schema.

        Args:
            key: The role's key that declares the schema, such as "input".
            schema: The schema, or None if there is no requirement.
            payload: The value to validate.
            path_condition: The path condition so far.

        Returns:
            The path condition after a successful validation, and `payload` marked as validated.
        """
        if schema is None:
            return path_condition, payload
        schema_view = SchemaView.from_schema(schema)
        is_valid, field_paths = encode_schema(self.formula, payload, schema), iter_declared_paths(schema_view)
        claim = f'every payload fits the {key} of "{self.name}"'
        path_condition = self.add_obligation(
            (key,), is_valid, path_condition, payload, field_paths, claim, "schema_mismatch"
        )
        return path_condition, ValidatedValue(payload, schema_view)

    def add_obligation(
        self,
        location: Location,
        requirement: Term,
        path_condition: Term,
        payload: SymbolicValue,
        field_paths: Iterable[FieldPath],
        claim: str,
        code: str = "failing_expression",
    ) -> Term:
        """Record that the step fails unless `requirement` is true.

        Args:
            location: The key within the role that has the requirement.
            requirement: The condition to prove.
            path_condition: The path condition so far.
            payload: The value that `requirement` is about.
            field_paths: The fields of `payload` that it reads.
            claim: The requirement as a clause that completes "not proved that ...".
            code: The finding code to report with a counterexample.

        Returns:
            The path condition of the runs that satisfy `requirement`.
        """
        if (failure_condition := all_of(path_condition, negate(requirement))) != FALSE:
            declared_fields = {path: payload.get_path(path)["declared"] for path in field_paths}
            self.obligations.append(
                ProofObligation(location, failure_condition, claim, code, declared_fields)
            )
        return self.formula.intern_term(all_of(path_condition, requirement))

    def record_start(
        self,
        at: str,
        condition: Term,
        taint: SymbolicTaint,
        values: SymbolicValue,
        start_count: Term = "1.0",
        *,
        is_final: bool = False,
    ) -> None:
        """Record a `WorkStart` and the violations that `taint` implies, if some guarantee names `at`.

        The other parameters are the fields of `WorkStart`.
        """
        if at in self.workflow.guarantee_index.by_target:
            self.work_starts.append(WorkStart(at, condition, start_count, values, is_final))
            self.record_violations(taint.find_violations(at, values), condition)

    def record_violations(self, violations: Iterable[GuaranteeViolation], condition: Term) -> None:
        """Record `violations`, each restricted to the runs in which `condition` is true."""
        self.violations += [
            violation._replace(condition=all_of(condition, violation.condition)) for violation in violations
        ]
