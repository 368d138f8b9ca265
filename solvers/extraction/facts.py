"""The input and output types of extraction: a fact's declaration, and its value with the evidence for it."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from neuron_core.schema.schema_view import get_schema_types
from neuron_core.schema.validation import find_violation
from neuron_core.serialization.dates import are_dates_text

type Schema = dict[str, Any]

Span = tuple[int, int]
"""The start and end offsets of a part of a text, in characters."""


@dataclass(frozen=True)
class Fact:
    """The declaration of a fact, or of a field or item of one.

    Attributes:
        name: Its name.
        schema: Its JSON Schema. A rulebook's `ask`, `unit`, `given` and `judged` keys are stored in it as
            `x-ask`, `x-unit`, `x-given` and `x-judged`.
    """

    name: str
    schema: Schema

    @property
    def must_be_given(self) -> bool:
        """Whether only the caller may supply the value, so that it is never extracted from text."""
        return bool(self.schema.get("x-given"))

    @property
    def question(self) -> str:
        """The question that asks a model or a person for the value."""
        words = self.name.replace("_", " ")
        default_question = f"Is this true: {words}?" if self.type == "boolean" else f"What is the {words}?"
        return str(self.schema.get("x-ask") or self.schema.get("description") or default_question)

    @property
    def type(self) -> str | None:
        """Its JSON type other than null, or None if it has several. "integer" counts as "number"."""
        types = {name.replace("integer", "number") for name in get_schema_types(self.schema)} - {"null"}
        return types.pop() if len(types) == 1 else None

    @property
    def options(self) -> list[Any]:
        """The values of its `enum`, without null."""
        return [option for option in self.schema.get("enum", ()) if option is not None]

    @property
    def is_list(self) -> bool:
        return self.type == "array"

    @property
    def is_date(self) -> bool:
        return self.type == "string" and self.schema.get("format") == "date"

    @property
    def is_free_text(self) -> bool:
        """Whether it is a string that is neither a date nor an enum."""
        return self.type == "string" and not (self.is_date or self.options)

    @property
    def extraction_method(self) -> Literal["copied", "judged"] | None:
        """How the value is extracted from text, or None if it cannot be.

        A boolean is judged. So by default is an enum with a lowercase option, which is a category. Options
        with capital letters are proper names, which are copied.
        """
        if self.must_be_given or self.type is None:
            return None
        if self.type in ("array", "object"):
            fields = self.item.fields or [self.item]
            is_flat = all(field.type not in ("array", "object") for field in fields)
            has_copied_field = is_flat and any(field.extraction_method == "copied" for field in fields)
            return "copied" if has_copied_field else None
        is_category = self.type == "string" and any(option.islower() for option in self.options)
        is_judged = self.type == "boolean" or (self.options and self.schema.get("x-judged", is_category))
        return "judged" if is_judged else "copied"

    @property
    def item(self) -> Fact:
        """The declaration of one item if this is a list, and otherwise this fact itself."""
        if not self.is_list:
            return self
        inherited = {key: value for key, value in self.schema.items() if key in ("x-unit", "x-judged")}
        item_schema = self.schema.get("items")
        return Fact(self.name, inherited | (item_schema if isinstance(item_schema, dict) else {}))

    @property
    def fields(self) -> list[Fact]:
        """The declarations of its `properties`."""
        properties = self.schema.get("properties", {})
        return [Fact(name, schema) for name, schema in properties.items() if isinstance(schema, dict)]


class KnownFact(BaseModel):
    """The value of a fact, and where it came from.

    Attributes:
        value: The value, as JSON data.
        quote: The passage of the text that it was extracted from.
        source: "given" by the caller, "copied" from `quote`, or "judged" by prompts that agreed.
        span: The start and end offsets of `quote` in the text, in characters.
    """

    model_config = ConfigDict(frozen=True)

    value: Any
    quote: str | None = None
    source: Literal["given", "copied", "judged"] = "given"
    span: Span | None = None


def find_value_error(fact: Fact, value: Any) -> str | None:
    """Return why `value` violates the schema or date format of `fact`, or None if it is valid."""
    with are_dates_text.set(False):  # A fact's date is validated in a run of any age.
        if not (violation := find_violation(fact.schema, value)):
            return None
    if violation.startswith("the value"):
        return violation.replace("the value", f'"{fact.name}"')
    return f'in "{fact.name}", {violation}'
