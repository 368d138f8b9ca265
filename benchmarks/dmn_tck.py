"""Runs the level-2 cases of the DMN Technology Compatibility Kit whose models have a decision table.

Usage: python benchmarks/dmn_tck.py CHECKOUT, where CHECKOUT is a clone of https://github.com/dmn-tck/tck.
The exit status is 1 unless every case passes.
"""

import argparse
import asyncio
import sys
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from neuron_core.errors import SynapseError
from solvers import Rulebook

XSI = "{http://www.w3.org/2001/XMLSchema-instance}"


def read_value(element: Element) -> Any:
    """Return the JSON value of an input node, an expected result, a component or a list item."""
    if components := element.findall("{*}component"):
        return {component.get("name"): read_value(component) for component in components}
    if (items := element.find("{*}list")) is not None:
        return [read_value(item) for item in items.findall("{*}item")]
    if (value := element.find("{*}value")) is None or value.get(f"{XSI}nil") == "true":
        return None
    match value.get(f"{XSI}type", "").rpartition(":")[2]:
        case "decimal" | "double" | "integer":
            return float(value.text or "")
        case "boolean":
            return value.text == "true"
    return value.text or ""


def run_case(model_path: Path, case: Element) -> str | None:
    """Decide `case` with the model at `model_path`, and return the mismatch or the error, or None."""
    facts = {node.attrib["name"]: read_value(node) for node in case.findall("{*}inputNode")}
    expected = {
        node.attrib["name"]: read_value(result)
        for node in case.findall("{*}resultNode")
        for result in node.findall("{*}expected")
    }
    try:
        decision = asyncio.run(Rulebook.load(model_path).decide(facts=facts))
    except SynapseError as error:
        return str(error)
    if expected and expected.items() <= decision.values.items():
        return None
    return f"expected {expected}, but the decision is {decision.status} with {decision.values}"


def main() -> int:
    """Print each failing case and the totals, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    directory = parser.parse_args().checkout / "TestCases" / "compliance-level-2"
    model_paths = [
        path for path in sorted(directory.glob("*/*.dmn")) if b"decisionTable" in path.read_bytes()
    ]
    if not model_paths:
        parser.error(f"{directory} has no model with a decision table")
    results = [
        (f"{path.stem} case {case.get('id')}", run_case(path, case))
        for path in model_paths
        for cases_path in sorted(path.parent.glob("*-test-*.xml"))
        for case in ElementTree.parse(cases_path).findall("{*}testCase")
    ]
    failures = [f"{name}: {problem}" for name, problem in results if problem]
    summary = f"{len(results) - len(failures)} of {len(results)} cases pass, in {len(model_paths)} models"
    print(*failures, summary, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
