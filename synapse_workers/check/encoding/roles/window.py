"""Symbolic execution of a window, the role that joins parallel branches."""

from neuron_core.schema.schema_view import SchemaView
from solvers.smt.terms import FALSE, Term, all_of, any_of, negate
from solvers.smt.values import ABSENT, SymbolicObject, SymbolicValue, choose_first
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.visit import SymbolicMessage, SymbolicResult


class WindowEncoder(RoleEncoder):
    """Builds a payload with one field for each source role whose message arrives before the timeout."""

    def encode_arrival(self) -> Term:
        visit, formula, sources = self.visit, self.formula, self.visit.sources
        for name, message in sources.items():
            is_late = (
                visit.encode_possible_outcome("timeout", visit.environment.allow_failures, name)
                if len(sources) > 1
                else FALSE
            )
            visit.arrived_in_time[name] = formula.intern_term(all_of(message.is_sent, negate(is_late)))
        self._received_payloads = {
            name: choose_first(formula, [(visit.arrived_in_time[name], message.payload)], ABSENT)
            for name, message in sources.items()
        }
        visit.received_payload = SymbolicObject(self._received_payloads)
        visit.taint = visit.taint.add_labels(
            (label, all_of(visit.arrived_in_time[name], term))
            for name, message in sources.items()
            for label, term in message.taint.nest_under(name).labels.items()
        )
        visit.is_starved = all_of(
            visit.is_reached, negate(all_of(*(message.is_sent for message in sources.values())))
        )
        return formula.intern_term(any_of(*visit.arrived_in_time.values()))

    def encode_timeout(self, path_condition: Term) -> tuple[Term, SymbolicValue]:
        visit = self.visit
        is_complete = self.formula.intern_term(all_of(*visit.arrived_in_time.values()))
        if len(visit.sources) > 1:
            missing = SymbolicVariable(
                self.formula, SchemaView.from_schema({"type": "array", "items": {"type": "string"}})
            )
            timeout_output = SymbolicObject({**self._received_payloads, "missing": missing})
            visit.exits.append(
                (
                    "timeout",
                    SymbolicMessage(all_of(path_condition, negate(is_complete)), timeout_output, visit.taint),
                )
            )
        return all_of(path_condition, is_complete), SymbolicObject(
            {name: message.payload for name, message in visit.sources.items()}
        )

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        return [SymbolicResult("done", path_condition)]
