"""Detects a SymPy program that selects some of its solutions, by index or by size, and discards the others.

`solve(x**2 - 4)[0]` gives one value although the equation has two, so it must fail the check `determined`.
The interpreter reports each operation on a list to `SelectionTracker`, which tracks lists by object identity.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any


@dataclass
class _TrackedList:
    """A list, and the indices that the program has selected from it.

    Attributes:
        items: The program's own list object.
        is_ordered_by_size: Whether selecting an item means selecting by size, as in a sorted list.
        selected_indices: The indices that the program has read.
        is_search: Whether the items passed the program's own filter, which makes them solutions too.
    """

    items: list[Any]
    is_ordered_by_size: bool
    selected_indices: set[int] = field(default_factory=set)
    is_search: bool = False


type ListPosition = tuple[_TrackedList, int]


class SelectionTracker:
    """Records which items a program selects from lists of solutions."""

    def __init__(self) -> None:
        self._tracked_lists: list[_TrackedList] = []
        self._positions_by_name: dict[str, ListPosition | None] = {}

    def track_list(self, items: Any, *, is_ordered_by_size: bool = False, is_search: bool = False) -> None:
        """Track `items` if it is a list that is not tracked yet. The flags are those of `_TrackedList`."""
        if isinstance(items, list) and not self.find_position(items, 0):
            self._tracked_lists.append(_TrackedList(items, is_ordered_by_size, is_search=is_search))

    def track_derived_list(self, derived: Any, *sources: Any) -> Any:
        """Track `derived` if any of the `sources` that it was computed from is tracked, and return it."""
        if source_positions := [
            list_position for source in sources if (list_position := self.find_position(source, 0))
        ]:
            is_search = any(tracked.is_search for tracked, _ in source_positions)
            self.track_list(
                derived,
                is_ordered_by_size=all(tracked.is_ordered_by_size for tracked, _ in source_positions),
                is_search=is_search,
            )
        return derived

    def record_extremum(self, arguments: list[Any], extremum: Any) -> None:
        """Record that a call of max or min selected `extremum` from `arguments`."""
        items = list(arguments[0] if len(arguments) == 1 else arguments)
        if extremum in items:
            self._tracked_lists.append(_TrackedList(items, True, {items.index(extremum)}))

    def find_position(self, container: Any, index: int) -> ListPosition | None:
        """Return the record of `container` paired with `index`, or None if it is not tracked."""
        return next(((tracked, index) for tracked in self._tracked_lists if tracked.items is container), None)

    def record_subscript(self, container: Any, key: Any) -> None:
        """Record that the program read `container[key]`, where `key` is an index or a slice."""
        if list_position := self.find_position(container, 0):
            indices = range(len(container))[key]
            list_position[0].selected_indices.update(indices if isinstance(indices, range) else [indices])

    def record_binding(self, name: str, list_position: ListPosition | None) -> None:
        """Record that `name` was bound to the item at `list_position`. None means an untracked value.

        An unpacked item counts as selected only when its name is read.
        """
        self._positions_by_name[name] = list_position

    def record_read(self, name: str) -> None:
        """Mark the item that `name` is bound to, if any, as selected."""
        if list_position := self._positions_by_name.get(name):
            list_position[0].selected_indices.add(list_position[1])

    def get_partially_selected_length(self) -> int:
        """Return the length of an unsorted list of unequal items from which only some were selected, or 0."""
        partially_selected = (
            tracked.items
            for tracked in self._tracked_lists
            if not tracked.is_ordered_by_size and 0 < len(tracked.selected_indices) < len(tracked.items)
        )
        return next(
            (len(items) for items in partially_selected if any(item != items[0] for item in items)), 0
        )

    def find_discarded_by_size(self, solutions: list[Any]) -> list[Any]:
        """Return the members of `solutions` that the program discarded in favour of a larger or smaller one.

        An extremum of values that are not solutions is an optimum, and discards nothing. If no solution was
        discarded, return at most one item that passed the program's own filter and was not selected.
        """
        selected_lists = [
            entry for entry in self._tracked_lists if entry.is_ordered_by_size and entry.selected_indices
        ]
        selected_items = [entry.items[index] for entry in selected_lists for index in entry.selected_indices]
        solution_lists = [
            entry.items for entry in selected_lists if sum(item in entry.items for item in solutions) > 1
        ]
        discarded = [
            entry
            for entry in solutions
            if entry not in selected_items and any(entry in items for items in solution_lists)
        ]
        # A search may find thousands of items, and one is enough to show that there was a choice.
        discarded_search_items = (
            item
            for entry in selected_lists
            if entry.is_search
            for item in entry.items
            if item not in selected_items
        )
        return discarded or list(islice(discarded_search_items, 1))
