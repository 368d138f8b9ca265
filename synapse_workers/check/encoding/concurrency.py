"""Tracks which messages one run can have in flight at the same time, and merges messages into one.

This is a may-happen-in-parallel analysis on the routes alone, without a solver. Mutually exclusive messages
to a role share one visit (state merging), which keeps the formula's size proportional to the number of roles.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations

from solvers.smt.terms import FALSE, Formula, Term, all_of, any_of, negate
from solvers.smt.values import ABSENT, SymbolicValue, choose_first
from synapse_workers.check.encoding.taint import SymbolicTaint
from synapse_workers.check.encoding.visit import SymbolicMessage, SymbolicVisit

# Further concurrent messages to one role share the last visit.
_MAX_CONCURRENT_VISITS = 8


@dataclass(frozen=True)
class RoutedMessage:
    """A message on one route.

    Attributes:
        source: The role that sends it, or "start".
        target: The role that receives it.
        message: The payload, and the condition under which it is sent.
        is_settled: No upstream role has ended the run, and every upstream cycle is encoded to its end. If
            the message is not sent in such a run, it never will be.
        sender: The visit that sends it, if there is one.
        identity: Identifies it in `ConcurrencyTracker`. Copies made by `dataclasses.replace` share it.
    """

    source: str
    target: str
    message: SymbolicMessage
    is_settled: Term
    sender: SymbolicVisit | None = None
    identity: object = field(default_factory=object)

    @property
    def is_sent(self) -> Term:
        """The condition under which the message is sent."""
        return self.message.is_sent


class ConcurrencyTracker:
    """Records which pairs of messages are concurrent, meaning that the routes let one run send both."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._concurrent_ids: dict[object, set[object]] = defaultdict(set)

    def are_concurrent(self, first: RoutedMessage, second: RoutedMessage) -> bool:
        """Return whether one run may send both `first` and `second`."""
        return second.identity in self._concurrent_ids[first.identity]

    def get_concurrent_ids(
        self, messages: Iterable[RoutedMessage], consumed: Iterable[RoutedMessage] = ()
    ) -> set[object]:
        """Return the identities of the messages concurrent with any of `messages`, except `consumed`."""
        identities = set[object]().union(*(self._concurrent_ids[routed.identity] for routed in messages))
        return identities - {routed.identity for routed in consumed}

    def register_fork(self, messages: list[RoutedMessage], in_flight_ids: set[object]) -> list[RoutedMessage]:
        """Record that `messages` are concurrent with each other and with `in_flight_ids`, and return them."""
        live_ids = {routed.identity for routed in messages if routed.is_sent != FALSE}
        for identity in live_ids:
            self._concurrent_ids[identity] = (live_ids | in_flight_ids) - {identity}
        for identity in in_flight_ids:
            self._concurrent_ids[identity] |= live_ids
        return messages

    def choose_route(
        self, routes: list[tuple[str, str]], message: SymbolicMessage, replaced: list[RoutedMessage]
    ) -> list[RoutedMessage]:
        """Send `message` on at most one of `routes`, which the solver chooses.

        Args:
            routes: The source and the target of each route.
            message: The message to send.
            replaced: The messages that it replaces. It is concurrent with whatever they are.

        Returns:
            One mutually exclusive message for each route.
        """
        is_unrouted, in_flight_ids = message.is_sent, self.get_concurrent_ids(replaced, replaced)
        is_settled = self._formula.intern_term(all_of(*(routed.is_settled for routed in replaced)))
        alternatives = []
        for route in routes:
            is_chosen = self._formula.declare_variable()
            alternative = message._replace(is_sent=all_of(is_unrouted, is_chosen))
            alternatives += self.register_fork(
                [RoutedMessage(*route, alternative, is_settled)], in_flight_ids
            )
            is_unrouted = self._formula.intern_term(all_of(is_unrouted, negate(is_chosen)))
        return alternatives

    def group_exclusive(self, messages: list[RoutedMessage]) -> list[list[RoutedMessage]]:
        """Partition `messages` greedily into groups of mutually exclusive messages.

        Once there are `_MAX_CONCURRENT_VISITS` groups, a message that fits none is added to the last.
        """
        groups: list[list[RoutedMessage]] = []
        for routed in messages:
            compatible_groups = (
                group for group in groups if not any(self.are_concurrent(routed, other) for other in group)
            )
            if (group := next(compatible_groups, None)) is None and len(groups) < _MAX_CONCURRENT_VISITS:
                groups.append([])
            (group or groups[-1]).append(routed)
        return groups

    def merge_messages(self, messages: list[RoutedMessage], empty_taint: SymbolicTaint) -> SymbolicMessage:
        """Return one message that equals whichever of `messages` is sent.

        If several are sent, the solver chooses one, and the result's `is_one_of_many` is true. The result's
        taint is a copy of `empty_taint` with the labels of the chosen message.
        """
        live = [routed for routed in messages if routed.is_sent != FALSE]
        candidates = [routed.message for routed in live]
        if len(live) < 2:
            return self.choose_message(candidates, empty_taint)
        are_several_sent = any_of(
            *(
                all_of(first.is_sent, second.is_sent)
                for first, second in combinations(live, 2)
                if self.are_concurrent(first, second)
            )
        )
        selectors = (
            [candidate.is_sent for candidate in candidates]
            if are_several_sent == FALSE
            else self._create_selectors(candidates)
        )
        return self._build_choice(candidates, selectors, empty_taint, are_several_sent)

    def choose_message(self, messages: list[SymbolicMessage], empty_taint: SymbolicTaint) -> SymbolicMessage:
        """Return any one of the `messages` that are sent, with its labels in a copy of `empty_taint`."""
        live = [message for message in messages if message.is_sent != FALSE]
        if len(live) < 2:
            return live[0] if live else SymbolicMessage(FALSE, ABSENT, empty_taint)
        return self._build_choice(live, self._create_selectors(live), empty_taint, FALSE)

    def _build_choice(
        self,
        messages: list[SymbolicMessage],
        selectors: list[Term],
        empty_taint: SymbolicTaint,
        are_several_sent: Term,
    ) -> SymbolicMessage:
        """Return the message whose selector is true. `selectors` must be mutually exclusive."""
        formula, payload_selectors = self._formula, dict[SymbolicValue, Term]()
        for selector, message in zip(selectors, messages, strict=True):
            payload_selectors[message.payload] = any_of(
                payload_selectors.get(message.payload, FALSE), selector
            )
        *options, (_, default) = ((selector, payload) for payload, selector in payload_selectors.items())

        def select_term(terms: list[Term]) -> Term:
            if len(set(terms)) == 1:
                return terms[0]
            return formula.intern_term(any_of(*map(all_of, selectors, terms, strict=True)))

        labels = {
            label: select_term([message.taint.labels.get(label, FALSE) for message in messages])
            for label in dict.fromkeys(label for message in messages for label in message.taint.labels)
        }
        return SymbolicMessage(
            formula.intern_term(any_of(*(message.is_sent for message in messages))),
            choose_first(formula, options, default),
            replace(empty_taint, labels=labels),
            formula.intern_term(
                any_of(are_several_sent, select_term([message.is_one_of_many for message in messages]))
            ),
        )

    def _create_selectors(self, messages: list[SymbolicMessage]) -> list[Term]:
        """Return a term for each message. Exactly one is true if any is sent, preferably the first."""
        formula, selectors = self._formula, list[Term]()
        for index, message in enumerate(messages):
            formula.soft_constraints.append(is_preferred := formula.declare_variable())
            is_last_sent = negate(any_of(*(later.is_sent for later in messages[index + 1 :])))
            selectors.append(
                formula.intern_term(
                    all_of(message.is_sent, negate(any_of(*selectors)), any_of(is_preferred, is_last_sent))
                )
            )
        return selectors
