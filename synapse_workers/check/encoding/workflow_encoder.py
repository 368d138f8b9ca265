"""Symbolic execution of a workflow's route graph, with state merging and bounded loop unrolling.

Every run becomes part of one formula, whose size depends on the number of roles and not of paths. Roles are
visited in topological order. Mutually exclusive messages share one visit to a role, and concurrent messages
get a visit each.

A cycle is unrolled for a bounded number of iterations. If it can continue after those, one *summary*
iteration represents any later one. The summary is either the next iteration, or follows a *havoc* iteration,
which starts from any payload that the cycle's roles could have produced. This over-approximates the real
runs, so proofs stay sound, and counterexample replay discards the spurious counterexamples.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from neuron_core.schema.pydantic_models import to_normalized_schema
from solvers.smt.schema_encoder import encode_schema
from solvers.smt.terms import FALSE, TRUE, Term, UnprovableError, all_of, any_of, implies, negate
from solvers.smt.values import ABSENT
from synapse_workers.check.encoding.concurrency import ConcurrencyTracker, RoutedMessage
from synapse_workers.check.encoding.environment import SymbolicEnvironment
from synapse_workers.check.encoding.payloads import MixedObject, create_payload_variable
from synapse_workers.check.encoding.step_encoder import encode_visit
from synapse_workers.check.encoding.taint import MAYBE_VISITED, SymbolicTaint
from synapse_workers.check.encoding.visit import Incompleteness, SymbolicMessage, SymbolicVisit
from synapse_workers.workflow.definition import COMPLETE, START, Workflow
from synapse_workers.workflow.routing import get_output_route_index, resolve_targets
from synapse_workers.workflow.step_logic import get_partial_results_field
from synapse_workers.workflow.structure import build_successor_graph, find_cycles, find_strong_components
from synapse_workers.workflow.taint import FIELD_LABEL_KINDS

# The successors of each role.
type _Graph = dict[str, list[str]]

_MAX_CYCLE_NESTING = 3
# Unrolling of a cycle stops at whichever of these limits comes first.
_MAX_UNROLLED_ITERATIONS, _MAX_UNROLLED_VISITS = 12, 72


@dataclass(frozen=True)
class _Iteration:
    """The iteration of the enclosing cycles that is being encoded.

    Attributes:
        depth: The number of enclosing cycles.
        is_repeated: It is a summary that represents several iterations.
        is_havoc: Whether it only computes the input of a summary iteration. The analyses ignore its visits.
    """

    depth: int = 0
    is_repeated: Term = FALSE
    is_havoc: bool = False


class WorkflowEncoder:
    """Encodes all runs of a workflow on construction, and keeps the visits for the analyses.

    Args:
        workflow: The workflow to encode.
        environment: The formula and the external values. Pass one to share it with another encoder.
        start_message: For a child run, the input that its parent gives it.
        parent_visits: For a child run, the visits that started it and its ancestors, outermost first.

    Attributes:
        input: The variable for the top-level run's input.
        is_input_valid: The run starts, which requires an input that matches the workflow's schema.
        visits: Each role's visits in execution order, except those of havoc iterations.
        all_visits: Each role's visits, including those of havoc iterations.
        concurrent_arrivals: For each role, the conditions under which two messages reach it in one iteration.
        guarantee_index: The guarantees to track, including those that a child run inherits.

    Raises:
        UnprovableError: The workflow cannot be encoded, as when its cycles are nested too deeply.
    """

    def __init__(
        self,
        workflow: Workflow,
        environment: SymbolicEnvironment | None = None,
        start_message: SymbolicMessage | None = None,
        parent_visits: tuple[SymbolicVisit, ...] = (),
    ) -> None:
        self.workflow, self.environment = workflow, environment or SymbolicEnvironment(workflow)
        self.guarantee_index = (
            start_message.taint.guarantee_index if start_message else workflow.guarantee_index
        )
        self.formula = formula = self.environment.formula
        self.input = self.environment.input
        self.visits: dict[str, list[SymbolicVisit]] = defaultdict(list)
        self.all_visits: dict[str, list[SymbolicVisit]] = defaultdict(list)
        self.concurrent_arrivals: dict[str, list[Term]] = defaultdict(list)
        self._parent_visits = parent_visits
        self._concurrency, self._visit_counts = ConcurrencyTracker(formula), defaultdict[str, int](int)
        self._empty_taint = SymbolicTaint(self.guarantee_index, environment=self.environment)
        if not start_message:
            schema = workflow.input and to_normalized_schema(workflow.input)
            is_valid = encode_schema(formula, self.input, schema)
            start_message = SymbolicMessage(is_valid, self.input, self._empty_taint)
        self.is_input_valid = start_message.is_sent
        labeled_input = start_message._replace(
            taint=start_message.taint.label_run_input(start_message.payload)
        )
        entry_messages = self._concurrency.register_fork(
            [RoutedMessage(START, name, labeled_input, TRUE) for name in workflow.entry_roles], set()
        )
        self._encode_subgraph(build_successor_graph(workflow), entry_messages, _Iteration())

    def encode_output(self) -> SymbolicMessage:
        """Return the run's output: any one message on the first listed route to `complete` that is taken."""
        messages_by_route: dict[int, list[SymbolicMessage]] = defaultdict(list)
        for name, outcome, message in self.iter_final_messages():
            messages_by_route[get_output_route_index(self.workflow, name, outcome)].append(message)
        candidates, has_output = list[SymbolicMessage](), FALSE
        for _, messages in sorted(messages_by_route.items()):
            candidates += [
                message._replace(is_sent=all_of(message.is_sent, negate(has_output))) for message in messages
            ]
            has_output = self.formula.intern_term(
                any_of(has_output, *(message.is_sent for message in messages))
            )
        return self._concurrency.choose_message(candidates, self._empty_taint)

    def iter_final_messages(self) -> Iterator[tuple[str, str, SymbolicMessage]]:
        """Yield each message that is routed to `complete`, after its role's name and its outcome."""
        for name, visits in self.visits.items():
            for visit in visits:
                for outcome, message in visit.exits:
                    if COMPLETE in resolve_targets(self.workflow, name, outcome):
                        yield name, outcome, message

    def _encode_subgraph(
        self, graph: _Graph, incoming: list[RoutedMessage], iteration: _Iteration
    ) -> list[RoutedMessage]:
        """Encode the roles of `graph`, and return the messages on routes that are not edges of `graph`."""
        inboxes: dict[str, list[RoutedMessage]] = defaultdict(list)
        for routed in incoming:
            inboxes[routed.target].append(routed)
        leaving: list[RoutedMessage] = []
        for component in find_strong_components(graph, list(inboxes)):
            if not (arriving := [routed for name in component for routed in inboxes[name]]):
                continue
            if len(component) > 1 or component[0] in graph[component[0]]:
                cycle = {
                    name: [target for target in graph[name] if target in component] for name in component
                }
                outgoing = self._encode_cycle(cycle, arriving, iteration)
            else:
                outgoing = self._encode_role(component[0], arriving, iteration)
            for routed in outgoing:
                (inboxes[routed.target] if routed.target in graph[routed.source] else leaving).append(routed)
        return leaving

    def _encode_cycle(
        self, graph: _Graph, pending: list[RoutedMessage], outer_iteration: _Iteration
    ) -> list[RoutedMessage]:
        """Encode the strongly connected `graph`, and return the messages that leave it.

        `pending` is what enters the next iteration: first the incoming messages, then those on back edges.
        """
        formula, roles = self.formula, self.workflow.roles
        if outer_iteration.depth == _MAX_CYCLE_NESTING:
            raise UnprovableError(f"cycles around windows are nested more than {_MAX_CYCLE_NESTING} deep")
        # `body` is `graph` without its back edges. A window joins the messages of one iteration, so in a
        # cycle with a window only the edges to the first role are removed. Inner cycles then remain in
        # `body`, and count their own iterations.
        windows = [name for name in graph if roles[name].aggregate]
        ranks = {name: rank for rank, name in enumerate(graph)}
        body = {
            name: [target for target in targets if ranks[target] > (0 if windows else ranks[name])]
            for name, targets in graph.items()
        }
        exits: list[RoutedMessage] = []
        # Whether a message on a back edge is concurrent with another message of its iteration.
        has_fork = False

        def encode_iteration(entering: list[RoutedMessage], iteration: _Iteration) -> list[RoutedMessage]:
            """Add the messages that leave the cycle to `exits`, and return those on back edges."""
            nonlocal has_fork
            outgoing = self._encode_subgraph(body, entering, iteration)
            returning = [routed for routed in outgoing if routed.target in graph[routed.source]]
            has_fork = has_fork or any(
                self._concurrency.are_concurrent(first, second) for first in returning for second in outgoing
            )
            if iteration is not havoc_iteration:
                exits.extend(routed for routed in outgoing if routed.target not in graph[routed.source])
            return returning

        iteration = replace(outer_iteration, depth=outer_iteration.depth + 1)
        havoc_iteration = replace(iteration, is_havoc=True)
        unroll_count = 1
        if any(roles[name].max_visits for name in graph):
            unroll_limit = min(_MAX_UNROLLED_ITERATIONS, _MAX_UNROLLED_VISITS // len(graph))
            unroll_count = max(1, unroll_limit // 3**outer_iteration.depth)
        for _ in range(unroll_count):
            pending = encode_iteration(pending, iteration)
            if all(routed.is_sent == FALSE for routed in pending):
                is_fully_encoded = TRUE
                break
        else:
            # The summary iteration is the next one, unless `skips_iterations` is true. Then its input comes
            # from a havoc iteration.
            skips_iterations, continues = formula.declare_variable(), _encode_any_sent(pending)
            formula.soft_constraints.append(negate(skips_iterations))
            back_edges = [
                (name, target) for name in graph for target in graph[name] if target not in body[name]
            ]
            havoc_message = self._havoc_payload(graph, pending)._replace(
                is_sent=all_of(skips_iterations, continues)
            )
            after_havoc = encode_iteration(
                self._concurrency.choose_route(back_edges, havoc_message, pending), havoc_iteration
            )
            entering = _add_condition(negate(skips_iterations), pending) + after_havoc
            if has_fork:
                entering = _mark_one_of_many(skips_iterations, entering)
            unrolled_exit_count = len(exits)
            pending = encode_iteration(
                entering, replace(iteration, is_repeated=any_of(iteration.is_repeated, skips_iterations))
            )
            # If the summary iteration takes a back edge and no exit, the cycle's exits are still to come.
            is_fully_encoded = all_of(
                implies(continues, _encode_any_sent(entering)),
                implies(_encode_any_sent(pending), _encode_any_sent(exits[unrolled_exit_count:])),
            )
        for window in windows:
            # A payload that completes an iteration without passing the window joins one from an earlier
            # iteration, which the formula does not model.
            bypass_graph = {name: [target for target in graph[name] if target != window] for name in graph}
            if any(next(iter(graph)) in cycle for cycle in find_cycles(bypass_graph)):
                for visit in self.visits[window]:
                    _record_ambiguous_join(visit, TRUE if has_fork else visit.is_starved)
        is_settled = formula.intern_term(
            all_of(is_fully_encoded, *(routed.is_settled for routed in exits + pending))
        )
        return [replace(routed, is_settled=is_settled) for routed in exits]

    def _havoc_payload(self, graph: _Graph, pending: list[RoutedMessage]) -> SymbolicMessage:
        """Return an over-approximation of `pending` after any number of iterations of the cycle `graph`.

        Each field is either unchanged or as some role of the cycle outputs it. Each field label that such a
        role can produce may or may not be present.
        """
        formula, workflow = self.formula, self.workflow
        initial = self._concurrency.merge_messages(pending, self._empty_taint)._replace(is_sent=TRUE)
        havoc_taint = initial.taint.add_labels(((MAYBE_VISITED, name), TRUE) for name in graph)
        role_input = initial._replace(taint=havoc_taint)
        # `container_fields` are those into which a failure, a window or a fan-out can move a labeled value.
        candidates, container_fields = [initial], {"error"}
        for name in graph:
            role = workflow.roles[name]
            sources = workflow.source_roles[name] if role.aggregate else []
            container_fields |= set(sources)
            if role.for_each:
                container_fields |= {role.for_each.into, get_partial_results_field(role.for_each)}
            visit = self._create_visit(name, role_input)
            visit.sources = {
                source: role_input._replace(payload=create_payload_variable(formula, None))
                for source in sources
            }
            with self.environment.unlink_facts():  # A later iteration may decide on other facts.
                encode_visit(visit)
            candidates += [
                message
                for outcome, message in visit.exits
                if set(resolve_targets(workflow, name, outcome)) & set(graph)
            ]
        field_labels = {
            label for message in candidates for label in message.taint.labels if label[0] in FIELD_LABEL_KINDS
        }
        field_labels |= {(*label[:2], field) for label in field_labels for field in container_fields}
        path_labels = {
            label: term for label, term in havoc_taint.labels.items() if label[0] not in FIELD_LABEL_KINDS
        }
        taint = replace(havoc_taint, labels=path_labels).add_labels(
            (label, formula.declare_variable()) for label in sorted(field_labels)
        )
        payloads = list(dict.fromkeys(message.payload for message in candidates))
        payload = MixedObject(formula, payloads) if len(payloads) > 1 else initial.payload
        return SymbolicMessage(TRUE, payload, taint, initial.is_one_of_many)

    def _encode_role(
        self, name: str, incoming: list[RoutedMessage], iteration: _Iteration
    ) -> list[RoutedMessage]:
        """Encode one visit for each group of mutually exclusive messages, and return what the visits send."""
        if self.workflow.roles[name].aggregate:
            return self._encode_window(name, incoming, iteration)
        groups = self._concurrency.group_exclusive(incoming)
        visits = [
            self._create_visit(name, self._concurrency.merge_messages(group, self._empty_taint))
            for group in groups
        ]
        if not iteration.is_havoc:
            self.concurrent_arrivals[name] += [
                all_of(first.is_reached, second.is_reached) for first, second in combinations(visits, 2)
            ]
        return [
            routed
            for visit, group in zip(visits, groups, strict=True)
            for routed in self._encode_and_route(visit, [group], iteration)
        ]

    def _encode_window(
        self, name: str, incoming: list[RoutedMessage], iteration: _Iteration
    ) -> list[RoutedMessage]:
        """Encode the one visit that joins all of `incoming`, and return what it sends."""
        incoming_by_source = {
            source: [routed for routed in incoming if routed.source == source]
            for source in self.workflow.source_roles[name] or [START]
        }
        sources = {
            source: self._concurrency.merge_messages(group, self._empty_taint)
            for source, group in incoming_by_source.items()
        }
        is_opened = self.formula.intern_term(any_of(*(message.is_sent for message in sources.values())))
        visit = self._create_visit(name, SymbolicMessage(is_opened, ABSENT, self._empty_taint))
        visit.sources = sources
        outgoing = self._encode_and_route(visit, list(incoming_by_source.values()), iteration)
        has_merged_input = any_of(
            *(all_of(routed.is_sent, routed.message.is_one_of_many) for routed in incoming)
        )
        _record_ambiguous_join(visit, all_of(visit.is_starved, has_merged_input))
        visit.is_starved = all_of(visit.is_starved, *(routed.is_settled for routed in incoming))
        return outgoing

    def _create_visit(self, name: str, message: SymbolicMessage) -> SymbolicVisit:
        self._visit_counts[name] += 1
        number = self._visit_counts[name]
        return SymbolicVisit(
            self.environment, self.workflow, name, number, message, WorkflowEncoder, self._parent_visits
        )

    def _encode_and_route(
        self, visit: SymbolicVisit, input_groups: list[list[RoutedMessage]], iteration: _Iteration
    ) -> list[RoutedMessage]:
        """Encode `visit`, and return a message for each route that leaves its role.

        `input_groups` has, for each payload that the visit consumes, the messages that can supply it.
        """
        workflow, name = self.workflow, visit.name
        incoming = [routed for group in input_groups for routed in group]
        visit.senders = [(routed.is_sent, routed.sender) for routed in incoming if routed.sender]
        visit.is_repeated = any_of(iteration.is_repeated, visit.message.is_one_of_many)
        self.all_visits[name].append(encode_visit(visit))
        self.visits[name] += [] if iteration.is_havoc else [visit]
        exits = [
            (outcome, message, resolve_targets(workflow, name, outcome)) for outcome, message in visit.exits
        ]
        run_continues = any_of(*(message.is_sent for _, message, targets in exits if targets))
        is_settled = self.formula.intern_term(
            all_of(*(routed.is_settled for routed in incoming), implies(visit.is_reached, run_continues))
        )
        in_flight_ids = [self._concurrency.get_concurrent_ids(group, incoming) for group in input_groups]
        outgoing = []
        for outcome, message, targets in exits:
            forked = [
                RoutedMessage(name, target, message, is_settled, visit)
                for target in targets
                if target != COMPLETE
            ]
            # A window that ends with "done" has consumed a message from every source, so only what is
            # concurrent with all of them can still be in flight.
            combine_ids = set.intersection if outcome == "done" else set.union
            outgoing += self._concurrency.register_fork(forked, combine_ids(*in_flight_ids))
        # A route that is never taken still passes `is_settled` to the roles downstream.
        unused_targets = {route.target for route in workflow.outgoing_routes[name]}
        unused_targets -= {COMPLETE, *(routed.target for routed in outgoing)}
        unsent = SymbolicMessage(FALSE, ABSENT, self._empty_taint)
        return outgoing + [
            RoutedMessage(name, target, unsent, is_settled) for target in sorted(unused_targets)
        ]


def _record_ambiguous_join(window: SymbolicVisit, condition: Term) -> None:
    reason = f'the window "{window.name}" may join payloads of different rounds or branches'
    window.incompleteness.append(Incompleteness(condition, reason))


def _encode_any_sent(messages: list[RoutedMessage]) -> Term:
    return any_of(*(routed.is_sent for routed in messages))


def _add_condition(condition: Term, messages: list[RoutedMessage]) -> list[RoutedMessage]:
    """Return copies of `messages` that are sent only if `condition` is also true."""
    return [
        replace(routed, message=routed.message._replace(is_sent=all_of(routed.is_sent, condition)))
        for routed in messages
    ]


def _mark_one_of_many(condition: Term, messages: list[RoutedMessage]) -> list[RoutedMessage]:
    """Return copies of `messages` whose `is_one_of_many` is also true if `condition` is."""
    return [
        replace(
            routed,
            message=routed.message._replace(is_one_of_many=any_of(routed.message.is_one_of_many, condition)),
        )
        for routed in messages
    ]
