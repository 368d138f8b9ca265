"""Symbolic execution of a role that waits for a duration, for a time or for signals."""

from typing import Any

from neuron_core.conditions import parse_expression
from neuron_core.schema.pydantic_models import to_normalized_schema
from neuron_core.schema.references import has_references
from neuron_core.schema.schema_view import SchemaView
from solvers.smt.dates import encode_is_date
from solvers.smt.terms import TRUE, Term, all_of, any_of, equal_terms, negate
from solvers.smt.values import ABSENT, SymbolicObject, choose_first
from solvers.smt.variables import SymbolicVariable
from synapse_workers.check.encoding.roles.base import RoleEncoder
from synapse_workers.check.encoding.visit import SymbolicResult
from synapse_workers.workflow.definition import Role


class WaitEncoder(RoleEncoder):
    """Models signals that may or may not arrive, with any data that their schemas allow.

    Attributes:
        signal_received: For each signal, the condition under which it arrives before the timeout.
    """

    @classmethod
    def get_max_wait_seconds(cls, role: Role) -> float:
        assert role.wait
        return role.wait.timeout if role.wait.signals else role.wait.length or 0

    def encode_work(self, path_condition: Term) -> list[SymbolicResult]:
        visit, formula, wait = self.visit, self.formula, self.role.wait
        assert wait
        if wait.until:
            path_condition, deadline = visit.encode_expression(
                ("wait", "until"), wait.until, visit.item, path_condition, "string"
            )
            formula.soft_constraints.append(encode_is_date(formula, deadline))
        # A signal that starts a run supplies its key, even if the workflow has no `input` that declares it.
        if wait.key and not (wait.starts and visit.workflow.input is None):
            path_condition, key = visit.encode_expression(
                ("wait", "key"), wait.key, visit.item, path_condition
            )
            claim = f'the key of "{visit.name}" is text or a number'
            paths = parse_expression(wait.key).field_and_item_paths
            path_condition = visit.add_obligation(
                ("wait", "key"),
                any_of(key["string"], key["number"]),
                path_condition,
                visit.item,
                paths,
                claim,
            )
            formula.soft_constraints.append(negate(equal_terms(key["text"], '""')))
        if not wait.signals:
            return [SymbolicResult("done", path_condition)]
        path_condition, self.result = visit.create_external_value(
            "signals", self.get_signals_schema(), path_condition
        )
        signal_data = {name: self.result.get_child(name) for name in wait.signals}
        times_out = visit.encode_possible_outcome("timeout", visit.environment.allow_failures, "signals")
        self.signal_received, results, is_waiting = {}, [], all_of(path_condition, negate(times_out))
        for name in wait.signals:
            is_last = name == list(wait.signals)[-1]
            arrives = formula.get_uninterpreted(visit.make_key("arrives", name))
            if wait.any:
                self.signal_received[name] = formula.intern_term(
                    all_of(is_waiting, TRUE if is_last else arrives)
                )
                results.append(
                    SymbolicResult(
                        name,
                        self.signal_received[name],
                        SymbolicObject({name: signal_data[name]}),
                        carries_all=True,
                    )
                )
                is_waiting = all_of(is_waiting, negate(arrives))
            else:
                self.signal_received[name] = negate(all_of(times_out, negate(arrives)))
        missing = SymbolicVariable(
            formula, SchemaView.from_schema({"type": "array", "items": {"type": "string"}})
        )
        has_all_signals = all_of(*self.signal_received.values())
        if wait.any or len(signal_data) == 1:
            timeout_output = SymbolicObject({"missing": missing})
        else:
            received_data = {
                name: choose_first(formula, [(self.signal_received[name], signal_data[name])], ABSENT)
                for name in signal_data
            }
            timeout_output = SymbolicObject({**received_data, "missing": missing})
        if not wait.any:
            output = SymbolicObject(signal_data)
            results = [
                SymbolicResult("done", all_of(path_condition, has_all_signals), output, carries_all=True)
            ]
            times_out = negate(has_all_signals)
        return [
            *results,
            SymbolicResult("timeout", all_of(path_condition, times_out), timeout_output, carries_all=True),
        ]

    def get_signals_schema(self) -> dict[str, Any]:
        """Return the schema of an object with each signal's data under the signal's name.

        A schema with a `$ref` cannot be nested in another, so that signal's data is left unconstrained.
        """
        assert self.role.wait
        schemas = {
            name: to_normalized_schema(schema or {}) for name, schema in self.role.wait.signals.items()
        }
        fields = {name: {} if has_references(schema) else schema for name, schema in schemas.items()}
        return {"type": "object", "properties": fields, "required": list(fields)}
