"""The nondeterministic environment of a run: its input, what functions and models return, and failures.

Everything that a workflow does not decide itself is a free variable, for which the solver may choose any
value.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from neuron_core.conditions import Expression, parse_expression
from neuron_core.conditions.tree import FieldReference, PresenceTest, walk_tree
from neuron_core.schema.pydantic_models import to_normalized_schema
from solvers.smt.terms import FALSE, TRUE, Formula, Term, negate
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.payloads import create_payload_variable
from synapse_workers.workflow.definition import Workflow
from synapse_workers.workflow.key_validation import collect_expressions


class SymbolicEnvironment:
    """The formula and the free variables of one check.

    Two versions of a workflow that are encoded in one environment share its variables, so they get the same
    input and the same external results.

    Args:
        workflows: The workflow to check, or the two versions to compare.
        use_solver: Whether encoding may call Z3. Without it, a rulebook's rules are not encoded, and the
            values that it decides have only names.

    Attributes:
        input: The variable for the run's input.
        is_shared: Whether two versions are being compared.
        allow_failures: A switch. Negate it in a query to exclude steps that fail or time out.
        allow_refusals: A switch. Negate it to exclude denied approvals and unverified solver results.
        allow_undeclared: A switch. Negate it to exclude runs that depend on data that no schema describes.
        links_facts: A switch. If it is false, each rulebook decides on arbitrary facts instead of the
            payload's.
        decisions: The first `SymbolicDecision` for each visit's key.
        inlined_role_count: The number of roles of child workflows encoded so far.
    """

    def __init__(self, *workflows: Workflow, use_solver: bool = True) -> None:
        self.use_solver = use_solver
        self.formula = formula = Formula(_collect_list_indexes(workflows))
        self.is_shared = len(workflows) > 1
        self.allow_failures = formula.declare_variable()
        self.allow_refusals = formula.declare_variable()
        self.allow_undeclared = formula.declare_variable()
        formula.soft_constraints += [negate(self.allow_failures), negate(self.allow_refusals)]
        members = (member for root in workflows for member in (root, *root.children.values()))
        has_rulebook = any(role.rulebook for member in members for role in member.roles.values())
        self.links_facts = formula.declare_variable() if has_rulebook else TRUE
        self.decisions: dict[Hashable, object] = {}
        self.inlined_role_count = 0
        self._variables: dict[Hashable, SymbolicVariable] = {}
        first, *others = schemas = [
            workflow.input and to_normalized_schema(workflow.input) for workflow in workflows
        ]
        input_schema = (
            first
            if all(other == first for other in others)
            else {"anyOf": [schema or {} for schema in schemas]}
        )
        self.input = create_payload_variable(formula, input_schema, given=TRUE)

    @contextmanager
    def unlink_facts(self) -> Iterator[None]:
        """Let the rulebooks that are encoded in the block decide on arbitrary facts."""
        links_facts, self.links_facts = self.links_facts, FALSE
        try:
            yield
        finally:
            self.links_facts = links_facts

    def get_variable(
        self, key: Hashable, schema: dict[str, Any] | None, **attributes: Term
    ) -> SymbolicVariable:
        """Return the object variable for `key`, and create it from `schema` and `attributes` on first use."""
        if key not in self._variables:
            self._variables[key] = create_payload_variable(self.formula, schema, **attributes)
        return self._variables[key]


def _collect_list_indexes(workflows: Iterable[Workflow]) -> set[int]:
    """Return every constant list index in the expressions of `workflows` and their children."""
    conditions: list[Expression] = []
    for workflow in (member for root in workflows for member in (root, *root.children.values())):
        conditions += [
            parse_expression(text)
            for role in workflow.roles.values()
            for text in collect_expressions(role).values()
        ]
        conditions += [guarantee.condition for guarantee in workflow.guarantees if guarantee.condition]
    paths = (
        node.path
        for condition in conditions
        for node in walk_tree(condition.tree)
        if isinstance(node, FieldReference | PresenceTest)
    )
    return {key for path in paths for key in path if isinstance(key, int)}
