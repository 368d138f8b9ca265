"""`Expression`, the entry point of the condition language: parse once, then evaluate on any payload."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from neuron_core.conditions.interpreter import EvaluationError, evaluate_boolean, evaluate_node
from neuron_core.conditions.parser import parse_tree
from neuron_core.conditions.tree import (
    ExternalCalls,
    FieldPath,
    FieldReference,
    Node,
    find_references,
    walk_tree,
)
from neuron_core.serialization.decimals import fraction_to_number


@dataclass(frozen=True)
class Expression:
    """A parsed expression, such as `amount >= 100 and tier == "gold"`.

    Attributes:
        source: The text that was parsed.
        tree: Its abstract syntax tree.
        calls: Its calls of the `extra_function` that was passed to `parse_expression`.
    """

    source: str
    tree: Node
    calls: ExternalCalls = ()

    @property
    def field_paths(self) -> tuple[FieldPath, ...]:
        """The payload paths that it may read, in order, except those that it only tests with `has`."""
        return tuple(
            dict.fromkeys(node.path for node in walk_tree(self.tree) if isinstance(node, FieldReference))
        )

    @property
    def field_and_item_paths(self) -> tuple[FieldPath, ...]:
        """`field_paths`, plus the paths that loops read in list items. Index 0 represents every item."""
        return tuple(
            dict.fromkeys(
                node.path for node in find_references(self.tree) if isinstance(node, FieldReference)
            )
        )

    def evaluate(self, payload: Mapping[str, Any], *, is_exact: bool = False) -> Any:
        """Return the expression's value on `payload`, as JSON data.

        Args:
            payload: The data that field references read.
            is_exact: Whether a result of arithmetic that a float would round becomes an `ExactFloat`.

        Raises:
            EvaluationError: A field is missing, an operand has the wrong type, or the arithmetic fails.
        """
        convert = fraction_to_number if is_exact else float
        return self._wrap_errors(lambda: _convert_fractions(evaluate_node(self.tree, payload), convert))

    def is_satisfied(self, payload: Mapping[str, Any]) -> bool:
        """Return whether the expression is true of `payload`.

        Raises:
            EvaluationError: It cannot be evaluated, or its value is not a boolean.
        """
        return self._wrap_errors(lambda: evaluate_boolean(self.tree, payload))

    def _wrap_errors[T](self, compute: Callable[[], T]) -> T:
        try:
            return compute()
        except (EvaluationError, OverflowError) as error:
            raise EvaluationError(f"cannot evaluate {self.source!r}: {error}") from None


@lru_cache(maxsize=4096)
def parse_expression(source: str, extra_function: str | None = None) -> Expression:
    """Parse `source` into an `Expression`. Results are cached.

    Args:
        source: The expression's text.
        extra_function: The name of one more function that `source` may call. The caller computes each of the
            expression's `calls`, and adds the results to the payload before evaluating it.

    Raises:
        ConditionError: `source` is not a valid expression. The message has a hint.
    """
    return Expression(source, *parse_tree(source, extra_function))


def _convert_fractions(value: Any, convert: Callable[[Fraction], float]) -> Any:
    if isinstance(value, list):
        return [_convert_fractions(item, convert) for item in value]
    if isinstance(value, dict):
        return {key: _convert_fractions(item, convert) for key, item in value.items()}
    return convert(value) if isinstance(value, Fraction) else value
