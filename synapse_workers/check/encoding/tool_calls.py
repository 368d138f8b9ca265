"""Encodes a role's tool calls: those that its rules make, and those that its model may make.

A tool is modeled only if a guarantee, an approval or `finish` mentions it, or if it is a child workflow
through which taint is tracked. Other calls cannot affect a finding.
"""

from functools import cached_property
from typing import NamedTuple

from neuron_core.conditions import parse_expression
from neuron_core.tools.naming import get_short_name
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import (
    FALSE,
    TRUE,
    Term,
    all_of,
    any_of,
    encode_number,
    equal_terms,
    if_then_else,
    negate,
)
from solvers.smt.values import SymbolicObject, SymbolicValue, make_scalar
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.approvals import encode_approval, encode_assignee
from synapse_workers.check.encoding.child_runs import ChildRunEncoder
from synapse_workers.check.encoding.payloads import OverlayObject
from synapse_workers.check.encoding.policies import (
    encode_any_missing,
    encode_policies,
    encode_reads_omitted_argument,
    find_referenced_tools,
)
from synapse_workers.check.encoding.visit import SymbolicApproval, SymbolicMessage, SymbolicVisit
from synapse_workers.workflow.definition import PolicyConfig
from synapse_workers.workflow.guarantees import build_call_scope

# A counterexample with more calls of one tool than this is not replayed.
MAX_REPLAYED_CALLS = 200


class SymbolicToolCall(NamedTuple):
    """The last call that a model makes of one tool.

    Attributes:
        is_made: The model calls the tool, and the policies allow it.
        arguments: The call's arguments.
        previous_counts: How many calls came before it, of this tool and of each tool that policies count.
    """

    is_made: Term
    arguments: SymbolicVariable
    previous_counts: dict[str, Term]


class ToolCallEncoder:
    """Encodes the tool calls of one visit, and keeps their terms for the replay.

    Attributes:
        modeled_tools: The names of the tools whose calls are encoded.
        child_files: The file of each tool that is a child workflow.
        approvals: The approval of each rule's call, by the rule's index.
        child_runs: Each child run, by the index of the rule or the name of the model's tool that starts it.
        refusal_conditions: For each tool, the condition under which an approver refuses a call.
        model_calls: The model's last call of each tool.
        final_state: The tools' results and call counts that `finish` reads. `encode_finish_condition` sets
            it.
    """

    def __init__(self, visit: SymbolicVisit) -> None:
        self._visit, self._role, self._formula = visit, visit.role, visit.formula
        monitored_tools = visit.workflow.guarantee_index.monitored_tools[visit.name]
        approval, finish = self._role.approval, self._role.finish
        finish_tools = [*finish.after, *find_referenced_tools([finish], "calls", "results")] if finish else []
        self.child_files = {get_short_name(tool): file for tool, file in self._role.child_tools.items()}
        child_tools = self.child_files if visit.taint.guarantee_index.tracks_fields else ()
        self.modeled_tools = list(
            dict.fromkeys(
                [*monitored_tools, *(approval.tools if approval else ()), *finish_tools, *child_tools]
            )
        )
        self.approvals: dict[int, SymbolicApproval] = {}
        self.child_runs: dict[int | str, ChildRunEncoder] = {}
        self.refusal_conditions: dict[str, Term] = {}
        self.model_calls: dict[str, SymbolicToolCall] = {}

    def encode_rule_call(
        self, rule_index: int, tool_reference: str, arguments: SymbolicValue, path_condition: Term
    ) -> tuple[Term, SymbolicMessage | None]:
        """Encode a call that a rule makes, or the call of the role's own function.

        Args:
            rule_index: The rule's index, or `ROLE_FUNCTION_INDEX`.
            tool_reference: The tool as the workflow names it, such as "billing:refund".
            arguments: The call's arguments.
            path_condition: The rule is selected.

        Returns:
            The path condition after the call, and the tool's output if it is a child workflow, or else None.
        """
        visit, tool, config = self._visit, get_short_name(tool_reference), self._role.approval
        if tool not in self.modeled_tools and tool not in self.child_files:
            return path_condition, None
        is_granted = is_refusable = FALSE
        if config and tool in config.tools:
            self.approvals[rule_index] = approval = encode_approval(visit, config, arguments, path_condition)
            path_condition, arguments = approval.path_condition, approval.values
            is_granted, is_refusable = approval.is_granted, approval.is_refusable
            # The tool's default for an omitted argument may also make `when` true.
            is_argument_omitted = encode_any_missing(
                arguments, parse_expression(config.when or "true").field_paths
            )
            is_refusable = any_of(
                is_refusable, all_of(visit.environment.allow_undeclared, is_argument_omitted)
            )
        # A policy that rejects the call fails the step, so the call starts only if every policy allows it.
        call_counts = {
            name: encode_number(count) for name, count in self.count_calls_before_rule(tool).items()
        }
        reads_default = all_of(
            visit.environment.allow_undeclared,
            encode_reads_omitted_argument(self.get_policies(tool), arguments),
        )
        is_made = all_of(
            path_condition, any_of(self._encode_allowed(tool, arguments, call_counts), reads_default)
        )
        self._encode_call(tool, is_made, arguments, is_granted, is_refusable, call_counts, "1.0")
        if tool not in self.child_files:
            return path_condition, None
        schema = visit.workflow.get_child(self.child_files[tool]).input
        is_made, arguments = visit.require_schema("workflow", schema, arguments, is_made)
        return path_condition, self._encode_child_run(rule_index, tool, is_made, arguments)

    def encode_model_calls(self, path_condition: Term) -> None:
        """Encode the calls that the model may make in the runs where `path_condition` is true.

        The last call of each tool represents all of them: its arguments and the number of earlier calls are
        arbitrary.
        """
        visit, formula, approval = self._visit, self._formula, self._role.approval
        for tool in self.modeled_tools:
            schema = (
                visit.workflow.get_child(self.child_files[tool]).input if tool in self.child_files else None
            )
            arguments = visit.environment.get_variable(visit.make_key("arguments", tool), schema, given=TRUE)
            call_counts = self._create_call_counts(tool)
            is_when_defined, is_requested = TRUE, FALSE
            if approval and tool in approval.tools:
                is_when_defined, is_requested = ExpressionEncoder(formula, arguments).encode_condition(
                    parse_expression(approval.when or "true").tree
                )
            # A custom evaluator may reject any call, so a counterexample cannot rely on one.
            is_proposed = all_of(
                formula.get_uninterpreted(visit.make_key("calls", tool)),
                visit.environment.allow_undeclared if self._role.evaluator else TRUE,
            )
            is_allowed = all_of(
                encode_schema(formula, arguments, schema),
                self._encode_allowed(tool, arguments, call_counts),
                self._encode_earlier_calls(tool, call_counts),
            )
            is_made = formula.intern_term(all_of(path_condition, is_proposed, is_allowed, is_when_defined))
            if approval and tool in approval.tools:
                encode_assignee(visit, approval, all_of(is_made, is_requested), arguments)
            formula.soft_constraints += [
                negate(is_made),
                *(f"(<= {call_counts[tool]} {limit}.0)" for limit in (MAX_REPLAYED_CALLS - 1, 3, 1, 0)),
                *(equal_terms(count, "0.0") for count in call_counts.values()),
            ]
            self.model_calls[tool] = SymbolicToolCall(is_made, arguments, call_counts)
            self._encode_call(
                tool,
                is_made,
                arguments,
                is_requested,
                is_requested,
                call_counts,
                f"(+ {call_counts[tool]} 1.0)",
            )
            if tool in self.child_files and visit.taint.guarantee_index.tracks_fields:
                child_completes, output, taint, _ = self._encode_child_run(tool, tool, is_made, arguments)
                visit.record_violations(
                    taint.keep_field_labels(visit.taint.guarantee_index).find_exposed_fields([()], output),
                    child_completes,
                )

    def encode_finish_condition(self, output: SymbolicValue) -> Term:
        """Return the condition under which `output` satisfies `finish` after the calls in `model_calls`."""
        if not (finish := self._role.finish):
            return TRUE
        final_results = self._visit.environment.get_variable(
            self._visit.make_key("last results"), None, given=TRUE
        )
        final_counts, result_constraints = {}, []
        for tool, (is_made, _, call_counts) in self.model_calls.items():
            final_counts[tool] = if_then_else(is_made, f"(+ {call_counts[tool]} 1.0)", "0.0")
            result_constraints.append(equal_terms(is_made, final_results.get_child(tool)["present"]))
        self.final_state = final_results, final_counts
        return all_of(
            *result_constraints, encode_policies(self._visit, [finish], output, final_results, final_counts)
        )

    @cached_property
    def tool_results(self) -> SymbolicVariable:
        """The variable for the tools' earlier results, which policies and guarantees read as `results`."""
        return self._visit.environment.get_variable(self._visit.make_key("results"), None, given=TRUE)

    @cached_property
    def _counted_tools(self) -> list[str]:
        return [*find_referenced_tools(self._role.policies, "calls"), *self._tools_counted_by_guarantees]

    @cached_property
    def _tools_counted_by_guarantees(self) -> list[str]:
        return self._visit.workflow.guarantee_index.list_counted_tools(self._visit.name)

    def count_calls_before_rule(self, tool: str) -> dict[str, int]:
        """Return the call counts when a rule calls `tool`. Only the role's own function has run before it."""
        return dict.fromkeys(self._counted_tools, 0) | {get_short_name(str(self._role.call)): 1, tool: 0}

    def get_policies(self, tool: str) -> list[PolicyConfig]:
        """Return the role's policies for `tool`."""
        return [policy for policy in self._role.policies if policy.tool == tool]

    def _encode_allowed(self, tool: str, arguments: SymbolicValue, call_counts: dict[str, Term]) -> Term:
        return encode_policies(
            self._visit, self.get_policies(tool), arguments, self.tool_results, call_counts
        )

    def _encode_earlier_calls(self, tool: str, call_counts: dict[str, Term]) -> Term:
        """Return the term for: the policies allowed the last of the calls that each of `call_counts` counts.

        It bounds the counts that a guarantee on `tool` reads.
        """
        visit, terms = self._visit, []
        for name in filter(self.get_policies, self._tools_counted_by_guarantees):
            earlier_counts = self._create_call_counts(name, "before", tool)
            arguments, results = (
                visit.environment.get_variable(
                    visit.make_key(purpose, name, "before", tool), None, given=TRUE
                )
                for purpose in ("arguments", "results")
            )
            was_allowed = all_of(
                equal_terms(f"(+ {earlier_counts[name]} 1.0)", call_counts[name]),
                *(f"(<= {count} {call_counts[other]})" for other, count in earlier_counts.items()),
                encode_policies(visit, self.get_policies(name), arguments, results, earlier_counts),
            )
            terms.append(any_of(equal_terms(call_counts[name], "0.0"), was_allowed))
        return all_of(*terms)

    def _create_call_counts(self, tool: str, *purpose: str) -> dict[str, Term]:
        """Return the call count of `tool` and of each counted tool before a call of `tool`.

        That is its last call, unless `purpose` identifies another.
        """
        keys = {
            name: self._visit.make_key("calls", tool, name, *purpose) for name in (tool, *self._counted_tools)
        }
        return {
            name: f"(to_real (abs {self._formula.get_uninterpreted(key, 'Int')}))"
            for name, key in keys.items()
        }

    def _encode_call(
        self,
        tool: str,
        is_made: Term,
        arguments: SymbolicValue,
        is_granted: Term,
        is_refusable: Term,
        previous_counts: dict[str, Term],
        call_count: Term,
    ) -> None:
        """Record `call_count` calls of `tool`, the last of which follows the calls in `previous_counts`.

        If `is_refusable` is true, an approver may refuse the last.
        """
        visit, formula, guarantee_index = self._visit, self._formula, self._visit.workflow.guarantee_index
        is_refused = formula.intern_term(
            all_of(
                is_made,
                is_refusable,
                visit.approver_refuses,
                formula.get_uninterpreted(visit.make_key("refused", tool)),
            )
        )
        self.refusal_conditions[tool] = any_of(self.refusal_conditions.get(tool, FALSE), is_refused)
        visit.is_call_refused = any_of(visit.is_call_refused, is_refused)
        if (at := f"{visit.name}.{tool}") not in guarantee_index.by_target:
            return
        taint = visit.taint.propagate_to_call(visit.name, tool, arguments, is_granted)
        calls = SymbolicObject(
            {
                name: make_scalar("number", previous_counts[name])
                for name in (tool, *self._tools_counted_by_guarantees)
            }
        )
        scope = OverlayObject(
            formula,
            SymbolicObject(build_call_scope(arguments, visit.item, self.tool_results, calls)),
            arguments,
        )
        # One item represents all items of a fan-out. The others may make the call that is refused for this
        # one.
        total_count = (
            call_count
            if visit.start_count == "1.0"
            else if_then_else(
                equal_terms(call_count, "1.0"), visit.start_count, f"(* {call_count} {visit.start_count})"
            )
        )
        total_count = if_then_else(is_refused, f"(- {total_count} 1.0)", total_count)
        visit.record_start(at, all_of(is_made, f"(> {total_count} 0.0)"), taint, scope, total_count)

    def _encode_child_run(
        self, key: int | str, tool: str, is_made: Term, arguments: SymbolicValue
    ) -> SymbolicMessage:
        visit = self._visit
        taint = visit.taint.propagate_to_call(visit.name, tool, arguments, FALSE)
        is_started = all_of(is_made, negate(self.refusal_conditions[tool]))
        self.child_runs[key] = child_run = ChildRunEncoder(
            visit, self.child_files[tool], is_started, arguments, taint
        )
        return child_run.output_message
