"""The abstract syntax tree of a condition, which the interpreter and the Z3 encoder both traverse."""

from collections.abc import Iterator
from dataclasses import dataclass, field

type FieldPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Constant:
    """A literal boolean, number, string or null."""

    value: bool | int | float | str | None


@dataclass(frozen=True)
class FieldReference:
    """A read of a payload field. `order.items[0].price` has the path `("order", "items", 0, "price")`."""

    path: FieldPath


@dataclass(frozen=True)
class PresenceTest:
    """`has(path)`: whether a payload field is present. It never fails, so it can guard a read."""

    path: FieldPath


@dataclass(frozen=True)
class LoopVariable:
    """A read of the current item of an enclosing `Aggregation`, or of a field inside that item.

    Attributes:
        level: The nesting level of the loop that binds it. The outermost is 0.
        path: The path inside the item, which is empty for the item itself.
        name: The variable's name in the source, for error messages.
    """

    level: int
    path: FieldPath
    name: str = field(compare=False, repr=False)


@dataclass(frozen=True)
class Operation:
    """An operator or a built-in function, applied to its operands.

    Three operators have no such spelling in the source: `list` is a list literal, `table` is a dict literal
    whose operands are keys and values alternately, and `[]` is a subscript with a computed index.
    Decision tables compile to a fourth, `compress`, whose operands are booleans and values alternately. It is
    the list of the values whose boolean is true.
    """

    operator: str
    operands: tuple[Node, ...]


@dataclass(frozen=True)
class Aggregation:
    """`operator(value for ITEM in items if test)`. `operator` is sum, len, all, any, min or max."""

    operator: str
    items: Node
    value: Node
    test: Node


type Node = Constant | FieldReference | PresenceTest | LoopVariable | Operation | Aggregation
# The calls of a function that the caller supplies. Each has the name of the payload field that will contain
# its result, and its operands.
type ExternalCalls = tuple[tuple[str, tuple[Node, ...]], ...]


def walk_tree(node: Node) -> Iterator[Node]:
    """Yield `node` and all of its descendants, in pre-order."""
    yield node
    match node:
        case Operation(_, operands):
            yield from (descendant for child in operands for descendant in walk_tree(child))
        case Aggregation(_, items, value, test):
            yield from (descendant for child in (items, value, test) for descendant in walk_tree(child))


def find_references(
    node: Node, list_paths: tuple[FieldPath | None, ...] = ()
) -> Iterator[FieldReference | PresenceTest]:
    """Yield the payload fields that `node` reads or tests. Index 0 represents every item of a list.

    Args:
        node: The syntax tree to search.
        list_paths: For each enclosing loop, the payload path of its list, or None if the list is computed.
    """
    match node:
        case FieldReference() | PresenceTest():
            yield node
        case LoopVariable(level, path) if (list_path := list_paths[level]) is not None:
            yield FieldReference((*list_path, 0, *path))
        case Operation("has", (item,)):
            yield from (PresenceTest(references.path) for references in find_references(item, list_paths))
        case Operation(_, operands):
            yield from (references for child in operands for references in find_references(child, list_paths))
        case Aggregation(_, items, value, test):
            yield from (references := list(find_references(items, list_paths)))
            list_path = (
                references[0].path
                if references and isinstance(items, FieldReference | LoopVariable)
                else None
            )
            yield from (
                reference
                for child in (value, test)
                for reference in find_references(child, (*list_paths, list_path))
            )


def format_field_path(path: FieldPath) -> str:
    """Format `path` in the syntax of conditions, such as `order.items[0].price`."""
    parts = (
        f"[{key}]" if isinstance(key, int) else f".{key}" if key.isidentifier() else f".`{key}`"
        for key in path
    )
    return "".join(parts).removeprefix(".")
