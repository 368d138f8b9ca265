"""The parsed form of a rulebook, and the dependency graph of its names."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from neuron_core.conditions import EvaluationError, Expression
from neuron_core.conditions.tree import (
    Constant,
    FieldReference,
    LoopVariable,
    Node,
    Operation,
    PresenceTest,
    walk_tree,
)
from neuron_core.errors import SynapseError
from solvers.extraction.facts import Fact
from solvers.rulebooks.decision_tables.compiler import CompiledTable
from solvers.rulebooks.decision_tables.model import DecisionTable

type FactValues = Mapping[str, Any]


class RulebookError(SynapseError):
    """A rulebook gives no result for the facts, because a definition or its program fails."""


@dataclass(frozen=True)
class RulebookProgram:
    """A solver program that replaces `[define]`: its `file` name in the rulebook, `language` and `source`."""

    file: str
    language: str
    source: str


@dataclass(frozen=True, eq=False)
class Rules:
    """A parsed rulebook.

    Attributes:
        name: The name to show in messages.
        decides: The names whose values form a decision.
        facts: The inputs, by name.
        tables: The constant data, by name.
        definitions: The expressions of `[define]`, by name. Normalization adds those of the decision tables.
        require: The conditions that valid facts satisfy.
        program: The solver program, if the rulebook has one in place of definitions.
        files: The text of each file that was loaded, by path. The rulebook's own file is first.
        decision_tables: The decision tables, by name.
        compiled_tables: Their compiled forms, which normalization adds.
    """

    name: str
    decides: tuple[str, ...]
    facts: Mapping[str, Fact]
    tables: Mapping[str, Any]
    definitions: Mapping[str, Expression]
    require: tuple[Expression, ...]
    program: RulebookProgram | None
    files: Mapping[str, str]
    decision_tables: Mapping[str, DecisionTable] = field(default_factory=dict)
    compiled_tables: Mapping[str, CompiledTable] = field(default_factory=dict)

    @cached_property
    def source_expressions(self) -> dict[str, tuple[Expression, ...]]:
        """The expressions that were written for each definition and decision table.

        Analyses read these, since a table's compiled expression may have 100,000 nodes.
        """
        return {
            **{name: (expression,) for name, expression in self.definitions.items()},
            **{name: table.expressions for name, table in self.decision_tables.items()},
        }

    @cached_property
    def direct_dependencies(self) -> dict[str, tuple[str, ...]]:
        """The names that each definition and decision table references."""
        return {
            name: find_referenced_names(*(expression.tree for expression in expressions))
            for name, expressions in self.source_expressions.items()
        }

    @cached_property
    def transitive_dependencies(self) -> dict[str, frozenset[str]]:
        """Each name, in topological order, with itself and all its dependencies.

        A cycle raises `CycleError`.
        """
        closures: dict[str, frozenset[str]] = {}
        for name in TopologicalSorter(
            {**dict.fromkeys(self.facts, ()), **self.direct_dependencies}
        ).static_order():
            closures[name] = frozenset([name]).union(
                *(closures[dependency] for dependency in self.direct_dependencies.get(name, ()))
            )
        return closures

    def get_location(self, name: str) -> tuple[str, str]:
        """Return the TOML keys of the definition or decision table `name`."""
        return "decision_tables" if name in self.decision_tables else "define", name

    def get_dependencies(self, names: Iterable[str]) -> frozenset[str]:
        """Return `names` and all the names that they depend on, transitively."""
        return frozenset[str]().union(*(self.transitive_dependencies.get(name, ()) for name in names))

    def get_fact_dependencies(self, names: Iterable[str]) -> list[str]:
        """Return the facts among `names` and their dependencies, in declaration order."""
        return list(filter(self.get_dependencies(names).__contains__, self.facts))

    def find_known_columns(
        self, name: str, values: Mapping[str, Any], known_facts: Collection[str]
    ) -> list[int]:
        """Return the inputs of the table `name` that `known_facts` determine, and that have a value."""
        columns = []
        for column, expression in enumerate(self.compiled_tables[name].table.inputs):
            if all(
                fact in known_facts
                for fact in self.get_fact_dependencies(find_referenced_names(expression.tree))
            ):
                with suppress(EvaluationError):
                    expression.evaluate(values)
                    columns.append(column)
        return columns


def find_field_names(
    name: str, expressions: Mapping[Any, Expression], fact_names: Collection[str]
) -> set[str]:
    """Return the fields that `expressions` may read from the value `name`, directly or through each other."""
    readers = {name}
    references = {key: set(find_referenced_names(expression.tree)) for key, expression in expressions.items()}
    while new_readers := {key for key, names in references.items() if names & readers} - readers:
        readers |= new_readers
    field_names: set[str] = set()
    for node in (node for key in readers & expressions.keys() for node in walk_tree(expressions[key].tree)):
        match node:
            case FieldReference((root, *path)) if root not in fact_names:
                field_names.update(map(str, path))
            case LoopVariable(_, item_path):
                field_names.update(map(str, item_path))
            case Operation("[]", (_, Constant(str(key)))):
                field_names.add(key)
    return field_names


def find_referenced_names(*nodes: Node) -> tuple[str, ...]:
    """Return the top-level names that `nodes` reference, in order of first use."""
    references = (
        descendant
        for node in nodes
        for descendant in walk_tree(node)
        if isinstance(descendant, FieldReference | PresenceTest)
    )
    return tuple(dict.fromkeys(str(descendant.path[0]) for descendant in references))
