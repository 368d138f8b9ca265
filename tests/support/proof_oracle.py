"""Compares the checker's report on a random workflow with what its runs did.

The oracle shares no code with the checker, the monitor or the taint tracking. It evaluates conditions with
Python's `eval`, on the values that the functions recorded and the approvals that the test gave. A model's
text and a hidden value are recognized by their content.
"""

import random
import re
from collections import Counter
from types import SimpleNamespace

from synapse_workers.check import check_workflow
from synapse_workers.runs import OPEN_STATUSES
from tests.support.random_runs import execute_random_runs
from tests.support.random_workflows import generate_files, load_files
from tests.support.recording_functions import INJECTED_ERROR, MODEL_TEXT, SECRET

EXCEPTIONAL_OUTCOMES = {"failed", "denied", "timeout", "exhausted", "unverified"}
# The checker imports no function, so a step fails if its parameter's validator would bypass a guard.
_VALIDATOR_ERROR = "validation changes"
# The errors that the test causes on purpose. A child's error is examined in the child's own run.
_INJECTED_ERROR_PATTERN = re.compile(
    rf"{INJECTED_ERROR}|{_VALIDATOR_ERROR}|a person denied|nobody approved|its child, run|The guarantee "
    r'|\((max_rejections|max_steps|no_progress)\)|ended with the outcome "(denied|timeout|unverified)"'
)
# Any other error needs one of these findings about its role.
_PREDICTING_CODES = {"rule_gap", "failing_expression", "schema_mismatch", "unknown_field", "not_proved"}


def compare_proofs_with_runs(seed, directory, run_count=2):
    """Generate the workflow of `seed` in `directory`, check it, and run it.

    It runs `run_count` times if a guarantee is proved, and otherwise once. Most workflows run with only their
    proved guarantees, so that the others do not stop the run early. The rest test the monitor as well.

    Returns:
        A description of each contradiction, and a counter of what the runs covered.
    """
    rng, coverage = random.Random(seed), Counter(workflows=1)
    files = generate_files(rng)
    workflow = load_files(files, directory)
    report = check_workflow(workflow)
    proved_names = {verdict.name.split()[-1] for verdict in report.guarantees if verdict.status == "proved"}
    coverage.update(f"guarantees {verdict.status}" for verdict in report.guarantees)
    if proved_names:
        coverage["workflows with a proof"] += 1
    if proved_names and rng.random() < 0.8:
        for document in (files[name] for name in workflow.workflow_tree):
            document["guarantees"] = [item for item in document["guarantees"] if item["name"] in proved_names]
        workflow = load_files(files, directory)
    execution, contradictions = execute_random_runs(workflow, rng, run_count if proved_names else 1), []
    for run, run_workflow, links in execution.traces:
        oracle = RunOracle(execution, run, run_workflow, links, coverage)
        contradictions += oracle.find_false_proofs(proved_names)
        contradictions += oracle.find_unpredicted_behaviour(
            [finding for finding in report.findings if finding.file.endswith(f"{run.workflow}.toml")]
        )
        if run.status in OPEN_STATUSES and all(
            finding.code != "self_deadlock" for finding in report.findings
        ):
            contradictions.append(f"a run of {run.workflow} never ended")
        oracle.count_features()
    return list(dict.fromkeys(contradictions)), coverage


class RunOracle:
    """Judges `run`, which is one of the runs of `execution`, and counts what it exercised in `coverage`."""

    def __init__(self, execution, run, workflow, links, coverage):
        self.run, self.workflow, self.coverage = run, workflow, coverage
        self.events, self.model_input = execution.events[run.run_id], execution.model_input
        self.errors = [other.error or "" for other, _, _ in execution.traces]
        self.calls = [call for call in execution.calls if call.run_id == run.run_id]
        self.approvals = [approval for approval in execution.approvals if approval.run_id == run.run_id]
        self.links = {link.number: link for link in links}
        self.steps = {step.number: step for parent in run.steps for step in (parent, *parent.items)}
        self.parent_numbers = {item.number: step.number for step in run.steps for item in step.items}

    def find_false_proofs(self, proved_names):
        """Yield a message for each violated guarantee, and each of `proved_names` that stopped a run."""
        for guarantee in self.workflow.guarantees:
            status = "proved" if guarantee.name in proved_names else "unproved"
            if errors := [error for error in self.errors if f'The guarantee "{guarantee.name}"' in error]:
                self.coverage[f"{status} guarantee stopped a run"] += 1
                if status == "proved" and _VALIDATOR_ERROR not in errors[0]:
                    yield f"{guarantee.name} was proved, and the monitor stopped a run: {errors[0]}"
            results = list(self._evaluate_guarantee(guarantee))
            self.coverage[f"{status} guarantee evaluated"] += len(results)
            if not all(results):
                yield f"{guarantee.name} was {status}, and was violated: {guarantee.statement}"

    def find_unpredicted_behaviour(self, findings):
        """Yield a message for each failure or step that the workflow's `findings` rule out."""
        codes_by_role = {
            name: {finding.code for finding in findings if self._get_subject(finding) in (name, None)}
            for name in self.workflow.roles
        }
        for step in self.steps.values():
            codes = codes_by_role[step.role]
            if "unreachable_role" in codes:
                yield f"{step.role} was reported as unreachable, and ran"
            if required_codes := self._get_required_codes(step):
                self.coverage["predicted failures"] += 1
                if not required_codes & codes:
                    yield f"no finding predicted that {step.role} ends with {step.outcome}: {step.error}"
        for event in self.events:
            claim = f'rule {event.data.get("rule")} of "{event.role}" never'
            if any(finding.message.startswith(claim) for finding in findings):
                yield f"{claim} applies, but did"

    def count_features(self):
        """Count the kinds of role, and the other features, that the run executed."""
        self.coverage["child runs" if self.run.parent else "runs"] += 1
        for step in self.run.steps:
            role = self.workflow.roles[step.role]
            kind = ("signal" if role.wait.signals else "timer") if role.wait else role.kind
            self.coverage[f"{kind} steps"] += 1
            self.coverage["fan-out items"] += len(step.items)
            self.coverage["limited steps"] += bool(role.limit)
            self.coverage["cycle steps"] += step.role in [
                earlier.role for earlier in self._get_causal_path(step.number)[1:]
            ]
        self.coverage["function calls"] += sum("." not in call.at for call in self.calls)
        self.coverage["tool calls"] += sum("." in call.at for call in self.calls)
        self.coverage["corrections"] += sum(approval.is_corrected for approval in self.approvals)

    def _get_subject(self, finding):
        """Return the role that `finding` is about. For a child's finding, only the message names it."""
        if finding.code == "outlasts_window":
            return re.search(r'the window "(\w+)"', finding.message)[1]
        if not self.run.parent:
            return finding.role
        return next(
            (name for name in re.findall(r'"(\w+)"', finding.message) if name in self.workflow.roles), None
        )

    def _get_required_codes(self, step):
        """Return the finding codes of which the checker must report one, given how `step` ended."""
        is_routed = bool(self.links[step.number].targets) or step.number in self.parent_numbers
        if step.outcome == "timeout" and self.workflow.roles[step.role].aggregate:
            # A `timeout` route declares that it handles the exceptional outcomes before a missing source.
            is_handled = is_routed and any(
                other.outcome in EXCEPTIONAL_OUTCOMES and other is not step and other.ended <= step.ended
                for other in self.run.steps
            )
            return set() if is_handled else {"starved_join", "outlasts_window", "not_proved"}
        if step.outcome == "exhausted" and not is_routed:
            # A cycle through a failure is a retry loop, whose exhaustion is that failure's consequence.
            outcomes = {earlier.outcome for earlier in self._get_causal_path(step.number)[1:]}
            return set() if outcomes & {"failed", "timeout"} else {"unrouted_outcome", "not_proved"}
        if not step.error or _INJECTED_ERROR_PATTERN.search(step.error):
            return set()
        return {"unrouted_outcome"} if "ended with the outcome" in step.error else _PREDICTING_CODES

    def _evaluate_guarantee(self, guarantee):
        """Yield whether `guarantee` was satisfied, for each time that it applied."""
        if guarantee.hidden_from_models:
            yield SECRET not in self.model_input
        elif guarantee.at_most is not None:
            if start_count := self._count_starts(guarantee.at):
                yield start_count <= guarantee.at_most
        else:
            for number, values in self._list_starts(guarantee.at):
                yield self._is_satisfied(guarantee, self._get_causal_path(number), values)

    def _has_function(self, at):
        return "." in at or (at != "complete" and self.workflow.roles[at].call)

    def _list_starts(self, at):
        """Return the step number and the values of each start of the work at `at`."""
        if self._has_function(at):
            return [(call.step_number, call.values) for call in self.calls if call.at == at]
        if at == "complete":
            return [
                (step.number, step.output)
                for step in self.run.steps
                if "complete" in self.links[step.number].targets and step.output is not None
            ]
        # This work has no function to record it, so its payload is taken from the run's trace.
        return [
            (step.number, self._get_payload(step))
            for parent in self.run.steps
            for step in (parent.items if self.workflow.roles[at].for_each else [parent])
            if step.role == at and step.outcome and step.outcome not in EXCEPTIONAL_OUTCOMES
        ]

    def _count_starts(self, at):
        """Count the starts at `at`, without the repetitions that have the same key or were approved."""
        if not self._has_function(at):
            return len(self._list_starts(at))
        calls = [call for call in self.calls if call.at == at]
        step_numbers = {call.step_number for call in calls}
        repetition_count = sum(
            approval.is_repetition and approval.step_number in step_numbers for approval in self.approvals
        )
        return len({call.key or index for index, call in enumerate(calls)}) - repetition_count

    def _get_payload(self, step):
        link = self.links[step.number]
        if approvals := [
            approval
            for approval in self.approvals
            if approval.step_number == step.number and not approval.tool
        ]:
            return approvals[-1].values
        if self.workflow.roles[step.role].aggregate:
            # A window's payload is `{source_role: output}`, which it passes on unchanged.
            return step.output
        if link.input is not None:
            return link.input
        return self.steps[link.sources[0]].output if link.sources[0] else self.run.input

    def _get_causal_path(self, number):
        """Return the step `number`, and then its transitive predecessors. An item's parent is one of them."""
        sources = (
            [self.parent_numbers[number]] if number in self.parent_numbers else self.links[number].sources
        )
        return [
            self.steps[number],
            *(step for source in sources if source for step in self._get_causal_path(source)),
        ]

    def _is_satisfied(self, guarantee, path, values):
        if guarantee.after:
            own_step_count = 0 if guarantee.at == "complete" else 1 + (path[0].number in self.parent_numbers)
            return any(
                step.role == guarantee.after[0] and step.outcome not in EXCEPTIONAL_OUTCOMES
                for step in path[own_step_count:]
            )
        scope = vars(_convert_to_namespace(values))
        if guarantee.not_from_model:
            return _evaluate(guarantee.not_from_model[0], scope) != MODEL_TEXT

        def is_approved(name, *x_values):
            approvals = [approval for approval in self.approvals if not approval.is_repetition]
            if "." in name:
                return any(
                    approval.step_number == path[0].number and approval.values == values
                    for approval in approvals
                )
            numbers = {step.number for step in path if step.role == name}
            return any(
                approval.step_number in numbers and all(approval.values.get("x") == x for x in x_values)
                for approval in approvals
            )

        condition = re.sub(r"has\((.*?)\)", r"has('\1')", guarantee.require)
        functions = {"approved": is_approved, "has": lambda field: _evaluate(field, scope) is not None}
        return bool(_evaluate(condition, scope | functions))


def _evaluate(expression, scope):
    """Return the value of `expression` in `scope`, or None if it reads a missing field."""
    try:
        return eval(expression, {"__builtins__": {}}, scope)
    except NameError, AttributeError:
        return None


def _convert_to_namespace(value):
    if isinstance(value, dict):
        return SimpleNamespace(**{name: _convert_to_namespace(item) for name, item in value.items()})
    return value
