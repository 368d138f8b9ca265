"""Encodes expressions of the condition language as SMT terms.

The encoding mirrors `neuron_core.conditions.interpreter`, including its errors, and a property test compares
the two. An operation that Z3 cannot express is uninterpreted, which may prevent a proof but never gives a
false one.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

from neuron_core.conditions.date_functions import DATE_FUNCTIONS
from neuron_core.conditions.interpreter import ORDERING_OPERATORS
from neuron_core.conditions.tree import (
    Aggregation,
    Constant,
    FieldReference,
    LoopVariable,
    Node,
    Operation,
    PresenceTest,
    walk_tree,
)
from solvers.smt import dates
from solvers.smt.containers import (
    ListQuantifier,
    encode_compressed_list,
    encode_equality,
    encode_lookup,
    get_identity_key,
)
from solvers.smt.terms import (
    FALSE,
    TRUE,
    Formula,
    Term,
    all_of,
    any_of,
    as_integer_term,
    encode_number,
    equal_terms,
    if_then_else,
    implies,
    negate,
)
from solvers.smt.values import (
    ABSENT,
    JSON_TYPES,
    NOT_A_DATE,
    SymbolicList,
    SymbolicObject,
    SymbolicValue,
    choose_first,
    encode_constant,
    make_scalar,
)

_FLOOR = "(to_real (to_int (/ {0} {1})))"
_REAL_TEMPLATES = {
    "+": "(+ {0} {1})",
    "-": "(- {0} {1})",
    "*": "(* {0} {1})",
    "/": "(/ {0} {1})",
    "//": _FLOOR,
    "%": f"(- {{0}} (* {{1}} {_FLOOR}))",
    "abs": "(abs {0})",
    "min": "(ite (< {0} {1}) {0} {1})",
    "max": "(ite (> {0} {1}) {0} {1})",
    **{name: f"({name} {{0}} {{1}})" for name in ("<", "<=", ">", ">=")},
}
# SMT-LIB's remainder is never negative, whereas Python's has the sign of the divisor.
_INTEGER_TEMPLATES = {
    **{name: _REAL_TEMPLATES[name] for name in ("+", "-", "*", "abs", "min", "max")},
    "//": "(ite (> {1} 0) (div {0} {1}) (div (- {0}) (- {1})))",
    "%": "(ite (> {1} 0) (mod {0} {1}) (- (mod (- {0}) (- {1}))))",
}
_STRING_TEMPLATES = {
    "+": "(str.++ {0} {1})",
    "lower": "(lower {0})",
    "upper": "(upper {0})",
    "startswith": "(str.prefixof {1} {0})",
    "endswith": "(str.suffixof {1} {0})",
    "<": "(str.< {0} {1})",
    ">": "(str.< {1} {0})",
    "<=": "(not (str.< {1} {0}))",
    ">=": "(not (str.< {0} {1}))",
}
_PREDICATES = {"<", "<=", ">", ">=", "startswith", "endswith"}
_SORTS = {"boolean": "Bool", "number": "Real", "string": "String"}


@dataclass(frozen=True)
class ExpressionEncoder:
    """Encodes syntax trees against one symbolic payload.

    Attributes:
        formula: The formula that receives declarations and axioms.
        payload: The value whose fields the expressions read.
        loop_items: The current item of each enclosing comprehension, outermost first.
    """

    formula: Formula
    payload: SymbolicValue
    loop_items: tuple[SymbolicValue, ...] = ()

    def encode_condition(self, node: Node) -> tuple[Term, Term]:
        """Return two terms: `node` evaluates to a boolean without an error, and that boolean."""
        is_defined, value = self.encode_value(node)
        return self.formula.intern_term(all_of(is_defined, value["boolean"])), value["flag"]

    def encode_value(self, node: Node) -> tuple[Term, SymbolicValue]:
        """Return the term for `node` evaluating without an error, and the value that it then has."""
        match node:
            case Constant(data):
                return TRUE, encode_constant(data)
            case FieldReference(path):
                return self.payload.get_path(path)["present"], self.payload.get_path(path)
            case PresenceTest(path):
                return TRUE, make_scalar("boolean", self.payload.get_path(path)["present"])
            case LoopVariable(level, path):
                return self.loop_items[level].get_path(path)["present"], self.loop_items[level].get_path(path)
            case Aggregation():
                return self._encode_comprehension(node)
            case Operation("has", (item,)):
                return TRUE, make_scalar("boolean", self.encode_value(item)[0])
            case Operation("and" | "or" as name, operands):
                is_defined, is_true = self.encode_condition(operands[-1])
                for is_operand_defined, is_operand_true in map(
                    self.encode_condition, reversed(operands[:-1])
                ):
                    evaluates_next = is_operand_true if name == "and" else negate(is_operand_true)
                    is_defined = self.formula.intern_term(
                        all_of(is_operand_defined, implies(evaluates_next, is_defined))
                    )
                    is_true = self.formula.intern_term(
                        (all_of if name == "and" else any_of)(is_operand_true, is_true)
                    )
                return is_defined, make_scalar("boolean", is_true)
            case Operation("not", (operand,)):
                is_defined, is_true = self.encode_condition(operand)
                return is_defined, self._intern_scalar("boolean", negate(is_true))
            case Operation("if", (test, then, otherwise)):
                is_defined, is_true = self.encode_condition(test)
                (is_then_defined, then_value), (is_else_defined, else_value) = (
                    self.encode_value(then),
                    self.encode_value(otherwise),
                )
                is_defined = all_of(is_defined, if_then_else(is_true, is_then_defined, is_else_defined))
                return is_defined, choose_first(self.formula, [(is_true, then_value)], else_value)
        encoded_operands = [self.encode_value(operand) for operand in node.operands]
        is_defined, value = self._encode_application(node, [value for _, value in encoded_operands])
        return self.formula.intern_term(
            all_of(*(is_part_defined for is_part_defined, _ in encoded_operands), is_defined)
        ), value

    def _encode_comprehension(self, node: Aggregation) -> tuple[Term, SymbolicValue]:
        formula, operator = self.formula, node.operator
        is_list_defined, items = self.encode_value(node.items)

        @cache
        def encode_item(item: SymbolicValue) -> tuple[Term, Term, SymbolicValue]:
            """Return whether `item` evaluates, whether it passes the filter, and its value."""
            inner_encoder = replace(self, loop_items=(*self.loop_items, item))
            (is_filter_defined, is_selected), (is_defined, value) = (
                inner_encoder.encode_condition(node.test),
                inner_encoder.encode_value(node.value),
            )
            expected_type = {"all": "boolean", "any": "boolean", "len": "present"}.get(operator, "number")
            has_expected_type = value[expected_type]
            if operator in ("min", "max"):
                has_expected_type = any_of(has_expected_type, dates.encode_is_date(formula, value))
            return (
                formula.intern_term(
                    all_of(is_filter_defined, implies(is_selected, all_of(is_defined, has_expected_type)))
                ),
                is_selected,
                value,
            )

        def encode_amount(item: SymbolicValue) -> Term:
            return formula.intern_term(
                if_then_else(
                    encode_item(item)[1],
                    "1.0" if operator == "len" else encode_item(item)[2]["amount"],
                    "0.0",
                ),
                "Real",
            )

        # The result for an item depends only on these. `repr` distinguishes 1 from true, and node equality
        # does not.
        read_paths = (
            part.path
            for root in (node.value, node.test)
            for part in walk_tree(root)
            if isinstance(part, FieldReference | PresenceTest)
        )
        cache_key = (
            operator,
            repr((node.value, node.test)),
            self.loop_items,
            *map(self.payload.get_path, read_paths),
        )
        quantifier = ListQuantifier(formula, items, cache_key)
        are_items_defined = ListQuantifier(formula, items, (cache_key, "works")).encode_all(
            lambda item: encode_item(item)[0]
        )
        is_defined = formula.intern_term(all_of(is_list_defined, items["array"], are_items_defined))
        if operator == "all":
            return is_defined, make_scalar(
                "boolean",
                quantifier.encode_all(
                    lambda item: implies(encode_item(item)[1], encode_item(item)[2]["flag"])
                ),
            )
        if operator == "any":
            has_no_match = quantifier.encode_all(
                lambda item: negate(all_of(encode_item(item)[1], encode_item(item)[2]["flag"]))
            )
            return is_defined, make_scalar("boolean", negate(has_no_match))
        if operator in ("sum", "len"):
            return is_defined, make_scalar("number", quantifier.encode_sum(encode_amount))
        extremum = items.evaluate_query(
            (cache_key, "extremum"),
            lambda source: self._encode_extremum(
                operator, source, cache_key, lambda item: encode_item(item)[1:]
            ),
        )
        is_defined = all_of(is_defined, extremum["present"])
        return is_defined, make_scalar("number", extremum["amount"]) if extremum[
            "string"
        ] == FALSE else extremum

    def _encode_extremum(
        self,
        operator: str,
        items: SymbolicValue,
        cache_key: Hashable,
        encode_item: Callable[[SymbolicValue], tuple[Term, SymbolicValue]],
    ) -> SymbolicValue:
        """Return the "min" or "max" of `items`. It is absent unless they are numbers, or dates of one kind.

        `encode_item` gives whether an item is selected, and its value.
        """
        formula, quantifier = self.formula, ListQuantifier(self.formula, items, cache_key)

        def measure(item: SymbolicValue) -> tuple[Term, Term]:
            is_selected, value = encode_item(item)
            amount = value["amount"]
            if (is_date := dates.encode_is_date(formula, value)) != FALSE:
                amount = if_then_else(is_date, dates.encode_position(formula, value), amount)
            return is_selected, amount if operator == "max" else _negate_number(amount)

        def is_comparable(item: SymbolicValue) -> Term:
            is_selected, value = encode_item(item)
            are_numbers = all_of(value["number"], extremum["number"])
            return implies(is_selected, any_of(are_numbers, dates.encode_same_kind(formula, value, extremum)))

        extremum = quantifier.encode_max(measure, lambda item: encode_item(item)[1])
        if extremum["date_kind"] == NOT_A_DATE:
            return extremum
        return choose_first(formula, [(quantifier.encode_all(is_comparable), extremum)], ABSENT)

    def _encode_application(self, node: Operation, values: list[SymbolicValue]) -> tuple[Term, SymbolicValue]:
        match node.operator, values:
            case "list", _:
                return TRUE, SymbolicList(values)
            case "compress", _:
                guards = [value["flag"] for value in values[::2]]
                return TRUE, encode_compressed_list(self.formula, guards, values[1::2])
            case "table", _:
                keys = (str(key.value) for key in node.operands[::2] if isinstance(key, Constant))
                return TRUE, SymbolicObject(dict(zip(keys, values[1::2], strict=True)))
            case "round", [value, _] if isinstance(digits := node.operands[1], Constant):
                return value["number"], self._intern_scalar(
                    "number", _encode_round(value["amount"], int(str(digits.value)))
                )
            case "is_date", [value]:
                return TRUE, self._intern_scalar("boolean", dates.encode_is_date(self.formula, value))
            case name, [value, *_] if name in DATE_FUNCTIONS:
                if DATE_FUNCTIONS[name][-1] == "integer" and not value.is_string_literal:
                    is_ordinary = dates.encode_is_ordinary_date(self.formula, value)
                    self.formula.date_assumptions.setdefault(node, []).append(is_ordinary)
                return dates.encode_date_function(self.formula, name, values)
            case name, [left, right] if name in ORDERING_OPERATORS:
                return self._encode_ordering(node, left, right)
            case "min" | "max" as name, _ if all(value["date_kind"] != NOT_A_DATE for value in values):
                return self._encode_date_choice(name, values)
            case "==", [left, right]:
                is_comparable = any_of(
                    left["null"],
                    right["null"],
                    *(all_of(left[json_type], right[json_type]) for json_type in JSON_TYPES),
                )
                return all_of(
                    is_comparable, self._encode_kinds_match(node, left, right)
                ), self._intern_scalar("boolean", encode_equality(self.formula, left, right, by_time=True))
            case "startswith", [value, prefix]:
                dates.add_prefix_axiom(self.formula, value, prefix)
            case "len", [value]:
                size = if_then_else(value["string"], f"(to_real (str.len {value['text']}))", value["size"])
                return any_of(value["string"], value["array"], value["object"]), self._intern_scalar(
                    "number", size
                )
            case "in", [item, container]:
                return self._encode_membership(node, item, container)
            case "[]", [container, key]:
                if isinstance(index := node.operands[1], Constant) and isinstance(index.value, str):
                    return container.get_child(index.value)["present"], container.get_child(index.value)
                entry = encode_lookup(self.formula, container, key)
                return entry["present"], entry
        return self._encode_scalar_operator(node.operator, values)

    def _encode_ordering(
        self, node: Operation, left: SymbolicValue, right: SymbolicValue
    ) -> tuple[Term, SymbolicValue]:
        formula = self.formula
        is_defined, result = self._encode_scalar_operator(node.operator, [left, right])
        if all_of(left["string"], right["string"]) == FALSE:
            return is_defined, result
        has_date = any_of(dates.encode_is_date(formula, left), dates.encode_is_date(formula, right))
        if has_date == FALSE:
            return is_defined, result
        is_comparable = implies(has_date, dates.encode_same_kind(formula, left, right))
        self._assume_comparable(node, left, right, is_comparable)
        text_order = result["flag"]
        if any(
            value["date_typed"] == TRUE and value["date_kind"] != NOT_A_DATE and not value.is_string_literal
            for value in (left, right)
        ):
            # Z3 is slow to order the unconstrained text of a date, and that order does not apply to it.
            are_strings = all_of(left["string"], right["string"])
            is_before = formula.get_uninterpreted((node.operator, left["text"], right["text"]))
            number_order = f"({node.operator} {left['amount']} {right['amount']})"
            text_order = if_then_else(are_strings, is_before, number_order)
        is_true = if_then_else(has_date, dates.encode_order(formula, node.operator, left, right), text_order)
        return all_of(is_defined, is_comparable), self._intern_scalar("boolean", is_true)

    def _encode_date_choice(self, operator: str, values: list[SymbolicValue]) -> tuple[Term, SymbolicValue]:
        """Encode "min" or "max" of `values`, which may be dates."""
        formula, (chosen, *others) = self.formula, values
        are_dates = all_of(*(dates.encode_same_kind(formula, chosen, other) for other in others))
        for other in others:
            is_better = dates.encode_order(formula, "<" if operator == "min" else ">", other, chosen)
            chosen = choose_first(formula, [(is_better, other)], chosen)
        are_numbers, number = self._encode_scalar_operator(operator, values)
        return any_of(are_numbers, are_dates), choose_first(formula, [(are_numbers, number)], chosen)

    def _encode_kinds_match(self, node: Operation, left: SymbolicValue, right: SymbolicValue) -> Term:
        """Return the term for: `left` and `right` are not dates of different kinds."""
        is_comparable = negate(dates.encode_kind_mismatch(self.formula, left, right))
        self._assume_comparable(node, left, right, is_comparable)
        return is_comparable

    def _assume_comparable(
        self, node: Operation, left: SymbolicValue, right: SymbolicValue, is_comparable: Term
    ) -> None:
        if is_comparable == TRUE or (is_typed := all_of(left["date_typed"], right["date_typed"])) == TRUE:
            return
        is_untyped = all_of(left["string"], right["string"], negate(is_typed))
        self.formula.date_assumptions.setdefault(node, []).append(implies(is_untyped, is_comparable))
        self.formula.soft_constraints += [
            any_of(value["date_typed"], negate(dates.encode_is_date(self.formula, value)))
            for value in (left, right)
        ]

    def _encode_scalar_operator(
        self, operator: str, values: list[SymbolicValue]
    ) -> tuple[Term, SymbolicValue]:
        cases = []
        for json_type, content, templates in (
            ("number", "amount", _REAL_TEMPLATES),
            ("string", "text", _STRING_TEMPLATES),
        ):
            is_applicable = all_of(*(value[json_type] for value in values))
            if operator not in templates or is_applicable == FALSE:
                continue
            result_type = "boolean" if operator in _PREDICATES else json_type
            first_operand, *other_operands = (value[content] for value in values)
            term = first_operand
            for operand in other_operands or [first_operand]:
                if operator in _INTEGER_TEMPLATES and as_integer_term(term) and as_integer_term(operand):
                    integers = as_integer_term(term), as_integer_term(operand)
                    term = f"(to_real {_INTEGER_TEMPLATES[operator].format(*integers)})"
                elif operator in _PREDICATES and as_integer_term(term) and as_integer_term(operand):
                    term = templates[operator].format(as_integer_term(term), as_integer_term(operand))
                else:
                    term = templates[operator].format(term, operand)
                term = self.formula.intern_term(term, _SORTS[result_type])
            if operator in ("/", "//", "%"):
                is_applicable = all_of(is_applicable, negate(equal_terms(other_operands[0], "0.0")))
            elif result_type == "string" and operator == "+":
                cases.append((is_applicable, dates.encode_concatenation(self.formula, term, values)))
                continue
            elif operator in ("lower", "upper"):
                # Case conversion is uninterpreted, so prefer an example that it leaves unchanged.
                self.formula.soft_constraints.append(equal_terms(term, first_operand))
            cases.append((is_applicable, make_scalar(result_type, term)))
        otherwise = cases[-1][1] if cases else encode_constant(None)
        return any_of(*(is_applicable for is_applicable, _ in cases)), choose_first(
            self.formula, cases[:-1], otherwise
        )

    def _encode_membership(
        self, node: Operation, item: SymbolicValue, container: SymbolicValue
    ) -> tuple[Term, SymbolicValue]:
        formula, item_node = self.formula, node.operands[0]
        if isinstance(container, SymbolicList):
            members = container.items
            comparable_terms = (
                any_of(
                    member["null"], *(all_of(member[json_type], item[json_type]) for json_type in JSON_TYPES)
                )
                for member in members
            )
            is_list_literal = isinstance(node.operands[1], Operation) and node.operands[1].operator == "list"
            is_defined = any_of(item["null"], *comparable_terms) if members and is_list_literal else TRUE
            is_defined = all_of(
                is_defined, *(self._encode_kinds_match(node, item, member) for member in members)
            )
            return is_defined, self._intern_scalar(
                "boolean",
                any_of(*(encode_equality(formula, item, member, by_time=True) for member in members)),
            )
        quantifier = ListQuantifier(formula, container, ("lacks", get_identity_key(item)))
        in_list = negate(
            quantifier.encode_all(lambda member: negate(encode_equality(formula, item, member, by_time=True)))
        )
        do_kinds_match = TRUE
        if item["date_kind"] != NOT_A_DATE:
            do_kinds_match = ListQuantifier(formula, container, (node, get_identity_key(item))).encode_all(
                lambda member: self._encode_kinds_match(node, item, member)
            )
        in_text = f"(str.contains {container['text']} {item['text']})"
        if isinstance(item_node, Constant) and isinstance(item_node.value, str):
            in_keys = container.get_child(item_node.value)["present"]
        else:
            in_keys = (
                FALSE if container["object"] == FALSE else encode_lookup(formula, container, item)["present"]
            )
        is_defined = any_of(
            all_of(container["array"], do_kinds_match),
            all_of(item["string"], any_of(container["string"], container["object"])),
        )
        is_true = if_then_else(
            container["array"], in_list, if_then_else(container["string"], in_text, in_keys)
        )
        return is_defined, self._intern_scalar("boolean", is_true)

    def _intern_scalar(self, json_type: str, term: Term) -> SymbolicValue:
        return make_scalar(json_type, self.formula.intern_term(term, _SORTS[json_type]))


def get_date_assumption(formula: Formula, trees: Iterable[Node]) -> Term:
    """Return the term for: no expression in the encoded `trees` fails on a date that is only theoretical.

    Any two strings without a date `format` could be a date and an instant, which have no order, and any date
    could be too near the year 9999 to add to. A search for failing expressions assumes that they are not. A
    proof about the runs that go on must not assume it.
    """
    assumptions = formula.date_assumptions
    nodes = (node for tree in (trees if assumptions else ()) for node in walk_tree(tree))
    return all_of(*(term for node in nodes for term in assumptions.get(node, ())))


def get_date_range_assumption(formula: Formula, tree: Node) -> Term:
    """Return the part of `get_date_assumption` for: no date in `tree` is too near the year 1 or 9999."""
    calls = (
        node for node in walk_tree(tree) if isinstance(node, Operation) and node.operator in DATE_FUNCTIONS
    )
    return all_of(*(term for node in calls for term in formula.date_assumptions.get(node, ())))


def _negate_number(term: Term) -> Term:
    return f"(to_real (- {as_integer_term(term)}))" if as_integer_term(term) else f"(- {term})"


def _encode_round(amount: Term, digits: int) -> Term:
    if digits >= 0 and as_integer_term(amount):
        return amount
    unit = encode_number(Fraction(10) ** -digits)
    magnitude = f"(to_int (+ (/ (abs {amount}) {unit}) 0.5))"
    unit_count = f"(ite (< {amount} 0.0) (- {magnitude}) {magnitude})"
    return (
        f"(to_real (* {as_integer_term(unit)} {unit_count}))"
        if digits <= 0
        else f"(* {unit} (to_real {unit_count}))"
    )
