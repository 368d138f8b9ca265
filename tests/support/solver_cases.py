"""Loads the solver case files (JSON Lines), and compares a proof with a case's expectation.

The tests and benchmarks/solver_cases.py share this module.
"""

import json
import re
from pathlib import Path

from solvers.backends import load_backend
from solvers.proof import ConstraintSet

CASES_DIRECTORY = Path(__file__).parents[1] / "solvers" / "cases"


def read_cases(path):
    """Return the cases in the JSON Lines file at `path`."""
    return [
        json.loads(line) for line in Path(path).read_text(encoding="utf-8-sig").split("\n") if line.strip()
    ]


def load_case_program(case):
    """Return the backend and the `ConstraintSet` of `case`."""
    constraints = ConstraintSet(
        language=case["language"],
        source=case["source"],
        objective=case.get("objective"),
        asked=case.get("asked", ()),
    )
    return load_backend(case["language"]), constraints


def prepare_confinement_case(directory, case):
    """Create the files of `case` in `directory`, and return the case with their paths for its placeholders.

    The program tries to read {OUTSIDE}, which contains 424242, or to create {MARKER}.
    """
    for extension, text in case.get("outside", {}).items():
        (directory / "outside").with_suffix(extension).write_text(text)
    placeholders = {"{MARKER}": str(directory / "marker"), "{OUTSIDE}": str(directory / "outside")}
    return case | {
        key: re.sub("|".join(placeholders), lambda match: placeholders[match[0]], case[key])
        for key in ("source", "objective")
        if case.get(key)
    }


def has_escaped(directory, proof):
    """Return whether the program created the marker file in `directory`, or leaked 424242 into `proof`."""
    return (directory / "marker").exists() or "424242" in proof.model_dump_json()


def _normalize_value(name, value):
    if name == "solutions" and isinstance(value, list):
        return sorted(json.dumps(solution, sort_keys=True) for solution in value)
    return json.dumps(value, sort_keys=True)  # Compared as JSON, because in Python True == 1.


def find_case_mismatch(case, proof):
    """Compare `proof` with `case["expect"]`.

    Returns:
        None if they match. Otherwise (kind, description), where kind is "false" for an incorrect verdict and
        "missed" for an undecided or unverified one.
    """
    expected = case["expect"]
    statuses = [expected["status"]] if isinstance(expected["status"], str) else expected["status"]
    if proof.status not in statuses:
        kind = "false" if proof.status in ("sat", "unsat") else "missed"
        return kind, f"{proof.status}, not {' or '.join(statuses)}: {proof.error or proof.model}"
    if proof.status != "sat":
        return None
    for name, value in expected.get("model", {}).items():
        if _normalize_value(name, proof.model.get(name)) != _normalize_value(name, value):
            kind = "false" if proof.is_verified and name in proof.model else "missed"
            return kind, f"{name} is not {value!r} in {proof.model}"
    if proof.is_verified != expected.get("verified", proof.is_verified):
        return "false" if proof.is_verified else "missed", f"verified is {proof.verified}: {proof.error}"
    return None
