"""Times rulebooks with a table of 10,000 rows, in CPU time: python benchmarks/tables.py [SHAPE...]"""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from solvers import Rulebook
from solvers.rulebooks.checker import check_rulebook
from solvers.rulebooks.loader import load_rules

ROW_COUNT = 10_000
DECISION_TABLE = 'decision_tables.fee = { file = "fees.csv", hit_policy = "%s" }'
LOOKUP_TABLE = 'tables.fees = "fees.csv"\ndefine.fee = "%s"'


@dataclass(frozen=True)
class Shape:
    """A rulebook's `toml` text, the `lines` of its CSV file, and `facts` that decide it."""

    toml: str
    lines: list[str]
    facts: dict[str, Any]


def build_shapes() -> dict[str, Shape]:
    """Return each shape by name."""
    code_lines = ["code,fee", *(f"P{index:05},{index % 977}" for index in range(ROW_COUNT))]
    number_lines = ["zone,fee", *(f"{index},{index % 977}" for index in range(ROW_COUNT))]
    regions = [f"region{index}" for index in range(100)]
    weight = 'facts.kg = { type = "number", minimum = 0, maximum = %d }\n'
    return {
        "intervals": Shape(
            weight % (ROW_COUNT - 1) + DECISION_TABLE % "unique",
            ["kg,fee", *(f"[{index}..{index + 1}),{index % 977}" for index in range(ROW_COUNT))],
            {"kg": 7654.5},
        ),
        "grid": Shape(
            weight % 99 + f"facts.region.enum = {regions}\n" + DECISION_TABLE % "unique",
            [
                "region,kg,fee",
                *(
                    f"{name},[{kg}..{kg + 1}),{kg + index}"
                    for index, name in enumerate(regions)
                    for kg in range(100)
                ),
            ],
            {"kg": 76.5, "region": "region54"},
        ),
        "thresholds": Shape(
            weight % (ROW_COUNT - 1) + DECISION_TABLE % "first",
            ["kg,fee", *(f"<= {index},{index % 977}" for index in range(ROW_COUNT))],
            {"kg": 7654.5},
        ),
        "codes": Shape(
            'facts.code = "string"\n' + DECISION_TABLE % "first", [*code_lines, "-,0"], {"code": "P07654"}
        ),
        "lookup": Shape(
            'facts.code.from_table = "fees"\n' + LOOKUP_TABLE % "fees[code]", code_lines, {"code": "P07654"}
        ),
        "lookup_text": Shape(
            'facts.code = "string"\n' + LOOKUP_TABLE % "fees[code] if code in fees else 0",
            code_lines,
            {"code": "P07654"},
        ),
        "lookup_number": Shape(
            'facts.zone = { from_table = "fees", type = "integer" }\n' + LOOKUP_TABLE % "fees[zone]",
            number_lines,
            {"zone": 7654},
        ),
    }


def measure_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the CPU seconds that `function` takes, and its result."""
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def measure_shape(name: str, shape: Shape) -> None:
    """Print the times to load, decide, find the missing facts and check."""
    files = {"rules.toml": f'decides = ["fee"]\n{shape.toml}', "fees.csv": "\n".join(shape.lines)}
    load_seconds, rules = measure_call(lambda: load_rules("rules.toml", files.__getitem__))
    with asyncio.Runner() as runner:

        def decide(facts: dict[str, Any]) -> Any:
            return runner.run(Rulebook(rules).decide(facts=facts))

        decide_seconds = statistics.median(measure_call(partial(decide, shape.facts))[0] for _ in range(21))
        print(
            f"{name:14} load {load_seconds:.1f} s, decide {decide_seconds * 1000:.1f} ms", end="", flush=True
        )
        ask_seconds, decision = measure_call(partial(decide, {}))
    print(f", ask {ask_seconds:.1f} s {decision.missing}", end="", flush=True)
    rules = load_rules("rules.toml", files.__getitem__)  # Discard the analyses that are cached for the table.
    check_seconds, findings = measure_call(lambda: check_rulebook(rules))
    print(f", check {check_seconds:.1f} s {[finding.code for finding in findings]}")


if __name__ == "__main__":
    shapes = build_shapes()
    for shape_name in sys.argv[1:] or shapes:
        measure_shape(shape_name, shapes[shape_name])
