"""Finds the output columns of a decision table that are probably inputs with a wrong header."""

import re
from collections.abc import Iterable, Iterator

from neuron_core.conditions.tree import FieldPath, FieldReference, find_references, format_field_path
from neuron_core.error_text import find_closest_match
from solvers.extraction.facts import Fact
from solvers.rulebooks.rules import Rules
from solvers.rulebooks.type_inference import TypeInference
from solvers.tabular.sheet import normalize_name

_MIN_NAME_SIMILARITY = 0.75
_INPUT_SYNTAX = re.compile(r"[-–—*]|(?:[<>≤≥≠]|!=).+|\d+\+|\d[\d.]*\s*(?:[-–]|\.\.)\s*\d[\d.]*")


def find_misnamed_inputs(rules: Rules, name: str) -> Iterator[str]:
    """Yield a message for each output of the table `name` whose header nearly names a possible input.

    It is reported if nothing reads that input, or if its cells are tests or that input's options.
    """
    table = rules.decision_tables[name]
    if len(table.outputs) == 1 and table.hit_policy != "count":
        return
    expressions = [*rules.require, *(item for items in rules.source_expressions.values() for item in items)]
    read_paths = {reference.path for item in expressions for reference in find_references(item.tree)}
    read_paths.update((decided,) for decided in rules.decides)
    input_paths = {reference.path for item in table.inputs for reference in find_references(item.tree)}
    derived_paths = [
        (other,)
        for other in (*rules.definitions, *rules.decision_tables)
        if other != name and name not in rules.get_dependencies([other])
    ]
    paths = [
        path for path in (*_iterate_paths(rules.facts.values()), *derived_paths) if path not in input_paths
    ]
    for index, output in enumerate(table.outputs):
        texts = {
            value for row in table.rows if isinstance(value := getattr(row.outputs[index], "value", 0), str)
        }
        items = {item.strip().casefold() for text in texts for item in (text, *text.split(","))}
        for path in paths:
            if not _is_similar_name(output.name, str(path[-1])):
                continue
            options = TypeInference(rules).infer_type(FieldReference(path)).options
            field_name = format_field_path(path)
            if not any(path[: len(other)] == other[: len(path)] for other in read_paths):
                evidence = f'nothing reads "{field_name}"'
            elif any(map(_INPUT_SYNTAX.fullmatch, texts)):
                evidence = "its cells are tests"
            elif not items.isdisjoint(str(option).casefold() for option in options):
                evidence = f'its cells are options of "{field_name}"'
            else:
                continue
            yield (
                f'the column "{output.name}" of {table.source} would be an output, but {evidence}. '
                f'If it is an input, name it "{field_name}". Otherwise give it a name unlike that one.'
            )
            break


def _iterate_paths(facts: Iterable[Fact], prefix: FieldPath = ()) -> Iterator[FieldPath]:
    """Yield the path of each of `facts`, or of its fields if it is an object. A list cannot be an input."""
    for fact in facts:
        if fact.type == "object":
            yield from _iterate_paths(fact.fields, (*prefix, fact.name))
        elif fact.type != "array":
            yield (*prefix, fact.name)


def _is_similar_name(title: str, name: str) -> bool:
    """Return whether `title` is a misspelling of `name`, or one of them has all the words of the other."""
    title_words, name_words = (
        set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()))
        for text in (title, name)
    )
    if title_words and name_words and (title_words <= name_words or name_words <= title_words):
        return True
    spellings = {normalize_name(title), *title_words}
    return normalize_name(name) in spellings or bool(
        find_closest_match(normalize_name(name), spellings, cutoff=_MIN_NAME_SIMILARITY)
    )
