"""Encodes the conditions that the engine enforces on an agent: tool policies, and `finish` on its output."""

from collections.abc import Iterable, Sequence

from neuron_core.conditions import parse_expression
from neuron_core.conditions.tree import FieldPath
from neuron_core.rules.facts import FACT_NAMES
from solvers.smt.expression_encoder import ExpressionEncoder
from solvers.smt.terms import TRUE, Term, all_of, any_of, negate
from solvers.smt.values import SymbolicObject, SymbolicValue, make_scalar
from synapse_workers.check.encoding.payloads import OverlayObject
from synapse_workers.check.encoding.visit import SymbolicVisit
from synapse_workers.workflow.definition import FinishConfig, PolicyConfig

type PolicyRules = Sequence[PolicyConfig | FinishConfig]


def encode_policies(
    visit: SymbolicVisit,
    rules: PolicyRules,
    subject: SymbolicValue,
    results: SymbolicValue,
    call_counts: dict[str, Term],
) -> Term:
    """Return the condition under which a tool call or an output satisfies all of `rules`.

    Args:
        visit: The visit, whose payload the rules read as `input`.
        rules: The policies of one tool, or the role's `finish`.
        subject: The call's arguments, or the output.
        results: The latest result of each tool, by tool name.
        call_counts: The number of earlier calls of each tool, by tool name.
    """
    formula = visit.formula
    calls: SymbolicValue = SymbolicObject(
        {tool: make_scalar("number", count) for tool, count in call_counts.items()}
    )
    if ("calls",) in _get_field_paths(rules):
        # An expression such as `calls[verdict]` can read the count of any tool.
        calls = OverlayObject(
            formula, calls, visit.environment.get_variable(visit.make_key("other calls"), None, given=TRUE)
        )
    terms: list[Term] = []
    for rule in rules:
        facts = SymbolicObject(
            {get_subject_name(rule): subject, "input": visit.item, "results": results, "calls": calls}
        )
        terms += [results.get_child(tool)["present"] for tool in rule.after]
        terms += ExpressionEncoder(formula, OverlayObject(formula, facts, subject)).encode_condition(
            parse_expression(rule.require or "true").tree
        )
    return all_of(*terms)


def encode_reads_omitted_argument(rules: PolicyRules, arguments: SymbolicValue) -> Term:
    """Return the condition under which `rules` read a field that `arguments` lacks.

    Only the tool knows whether such an argument has a default.
    """
    paths = (
        path[1:] if path[0] == "arguments" else path
        for path in _get_field_paths(rules)
        if path[0] not in FACT_NAMES
    )
    return encode_any_missing(arguments, paths)


def encode_any_missing(arguments: SymbolicValue, paths: Iterable[FieldPath]) -> Term:
    """Return the condition under which `arguments` lacks at least one of the fields at `paths`."""
    return any_of(*(negate(arguments.get_path(path)["present"]) for path in paths))


def find_referenced_tools(rules: PolicyRules, *fact_names: str) -> list[str]:
    """Return the tools that `rules` mention under one of `fact_names`, such as `pay` in `calls.pay`."""
    return [str(path[1]) for path in _get_field_paths(rules) if path[0] in fact_names and path[1:]]


def _get_field_paths(rules: PolicyRules) -> list[FieldPath]:
    return [path for rule in rules if rule.require for path in parse_expression(rule.require).field_paths]


def get_subject_name(rule: PolicyConfig | FinishConfig) -> str:
    """Return the name under which the condition of `rule` reads the value that it constrains."""
    return "arguments" if isinstance(rule, PolicyConfig) else "output"
