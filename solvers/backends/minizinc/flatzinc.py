"""Clamps the variable domains of a compiled model (FlatZinc) to the range that the solver can search.

Gecode searches `var int` within 32 bits, and then reports "unsatisfiable" or "optimal" as if it had covered
every integer. The limits are therefore applied explicitly here, and `bounds_check.py` checks whether they
excluded a solution.
"""

import re
from dataclasses import dataclass

# About half of the 32-bit range, because Gecode adds the two bounds of a domain to bisect it.
SEARCH_LIMITS: dict[str, float] = {"int": 1_000_000_000, "float": 1e12}
# A wider domain is searched by bisection, because enumerating its values takes too long.
_BISECTION_THRESHOLD = 10_000

DECLARATION_PATTERN = re.compile(r"^var ([^:\n]+): (\w+)([^=\n]*)(?:= ?([^;\n]+))?;$", re.MULTILINE)
_SOLVE_ITEM_PATTERN = re.compile(r"^(solve .*?)(satisfy|(minimize|maximize) (\S+));$", re.MULTILINE)


@dataclass(frozen=True)
class BoundedFlatZinc:
    """A FlatZinc model before and after its domains were clamped.

    Attributes:
        original_text: The compiler's output.
        text: The model with clamped domains and search annotations.
        narrowed_variables: The type of each variable whose domain was reduced, by name.
        direction: "minimize", "maximize", or None for a satisfaction problem.
        objective: The name of the objective variable, if there is one.
    """

    original_text: str
    text: str
    narrowed_variables: dict[str, str]
    direction: str | None
    objective: str | None


def get_domain_type(domain: str) -> str:
    """Return the type of the FlatZinc `domain`: "int", "float", "bool" or "set"."""
    if domain in ("int", "float", "bool") or domain.startswith("set"):
        return domain.split()[0]
    return "float" if re.search(r"\d\.\d|\de", domain) else "int"


def apply_search_limits(flatzinc: str) -> BoundedFlatZinc:
    """Clamp the domains in `flatzinc` to `SEARCH_LIMITS`, and annotate wide ones for bisection search."""
    narrowed_variables: dict[str, str] = {}
    wide_variables: dict[str, str] = {}

    def narrow_declaration(declaration: re.Match[str]) -> str:
        domain, name = declaration[1], declaration[2]
        domain_type = get_domain_type(domain)
        if domain_type not in SEARCH_LIMITS or not (
            domain == domain_type or re.fullmatch(r"[^{ ]+\.\.[^ ]+", domain)
        ):
            return declaration[0]
        limit, number_type = SEARCH_LIMITS[domain_type], int if domain_type == "int" else float
        bounds = ("-inf", "inf") if domain == domain_type else domain.split("..")
        low, high = (float(bound) for bound in bounds)
        if domain_type == "float" or high - low > _BISECTION_THRESHOLD:
            wide_variables[name] = domain_type
        if (-limit <= low and high <= limit) or low > limit or high < -limit:
            return declaration[0]
        narrowed_variables[name] = domain_type
        return declaration[0].replace(
            domain, f"{number_type(max(low, -limit))}..{number_type(min(high, limit))}", 1
        )

    text = DECLARATION_PATTERN.sub(narrow_declaration, flatzinc)
    solve_item = _SOLVE_ITEM_PATTERN.search(text)
    if solve_item is None:
        return BoundedFlatZinc(flatzinc, text, narrowed_variables, None, None)
    direction, objective = solve_item[3], solve_item[4]
    annotations = [
        _build_bisection_annotation(
            [name for name in wide_variables if wide_variables[name] == domain_type], domain_type
        )
        for domain_type in SEARCH_LIMITS
    ]
    if objective in wide_variables:
        annotations.insert(
            0,
            _build_bisection_annotation(
                [objective], wide_variables[objective], is_descending=direction == "maximize"
            ),
        )
    text = text[: solve_item.end(1)] + "".join(annotations) + text[solve_item.end(1) :]
    return BoundedFlatZinc(flatzinc, text, narrowed_variables, direction, objective)


def _build_bisection_annotation(names: list[str], domain_type: str, is_descending: bool = False) -> str:
    precision = "1e-12," if domain_type == "float" else ""
    choice = "indomain_reverse_split" if is_descending else "indomain_split"
    return (
        f":: {domain_type}_search([{','.join(names)}],{precision}input_order,{choice},complete) "
        if names
        else ""
    )
