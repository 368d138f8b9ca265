"""The evaluator, which applies an ordered list of rules to each step. The first rejection wins."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from neuron_core.errors import UsageError
from neuron_core.models.base import ChatRequest
from neuron_core.redaction import redact_error_text
from neuron_core.rules.allowed_tools import AllowedToolsRule
from neuron_core.rules.redundant_call import RedundantSuccessfulToolCallRule
from neuron_core.rules.token_budget import PlannerTokenBudgetRule
from neuron_core.rules.tool_schema import ToolSchemaValidationRule
from neuron_core.state import RunState
from neuron_core.steps import Rejection, Step
from neuron_core.tracebacks import append_error_location, extract_traceback

type _NamedCheck = tuple[str, Callable[..., Any]]


class Evaluator:
    """An ordered list of rules. An evaluator is itself a rule, so evaluators can be nested.

    Args:
        rules: Each is a function of `(step, state)`, an object with such a `check` method, or that object's
            class. The default is the four standard rules.

    Raises:
        UsageError: One of `rules` has none of those forms.
    """

    def __init__(self, rules: Iterable[object] | None = None) -> None:
        rule_sources = _get_standard_rules() if rules is None else rules
        self.rules = tuple(rule() if isinstance(rule, type) else rule for rule in rule_sources)
        self._step_checks: list[_NamedCheck] = []
        self._request_checks: list[_NamedCheck] = []
        for rule in self.rules:
            name = getattr(rule, "__name__", type(rule).__name__)
            check = getattr(rule, "check", rule)
            if not callable(check):
                raise UsageError(f"{rule!r} is not a rule. Give it a method check(step, state).")
            self._step_checks.append((name, check))
            if hasattr(rule, "check_request"):
                self._request_checks.append((name, rule.check_request))

    @classmethod
    def standard(cls, extra: Iterable[object] = ()) -> Self:
        """Create an evaluator with the four standard rules and then `extra`, which sees only valid calls."""
        return cls([*_get_standard_rules(), *extra])

    def iter_rules(self) -> Iterator[object]:
        """Yield the rules in order, flattening nested evaluators."""
        for rule in self.rules:
            yield from rule.iter_rules() if isinstance(rule, Evaluator) else [rule]

    def check(self, step: Step, state: RunState) -> Rejection | None:
        """Return the first rejection of `step` in `state`, or None if every rule approves it.

        A rule that raises an exception, or returns an unsupported type, gives a fatal `rule_error` rejection.
        """
        return _find_first_rejection(self._step_checks, step, state)

    def check_request(self, request: ChatRequest, context_tokens: int, state: RunState) -> Rejection | None:
        """Return the first rejection of `request` for a context window of `context_tokens`, or None."""
        return _find_first_rejection(self._request_checks, request, context_tokens, state)


def _get_standard_rules() -> list[object]:
    return [
        AllowedToolsRule,
        ToolSchemaValidationRule,
        RedundantSuccessfulToolCallRule,
        PlannerTokenBudgetRule,
    ]


def _find_first_rejection(checks: list[_NamedCheck], *arguments: object) -> Rejection | None:
    for name, check in checks:
        # Fail closed: a rule that raises an exception rejects the step.
        try:
            verdict = check(*arguments)
        except (Exception, SystemExit) as error:
            reason = append_error_location(
                redact_error_text(f"The rule {name} raised {type(error).__name__}: {error}"),
                extract_traceback(error),
            )
            return Rejection("rule_error", reason, name, fatal=True)
        if verdict is None:
            continue
        if isinstance(verdict, Rejection):
            return dataclasses.replace(verdict, rule=verdict.rule or name)
        if isinstance(verdict, str):
            return Rejection("rule_violation", verdict, name)
        reason = (
            f"The rule {name} returned a {type(verdict).__name__}. A rule is a plain function, not an async "
            "one, that returns None to approve or a reason to reject."
        )
        return Rejection("rule_error", reason, name, fatal=True)
    return None
