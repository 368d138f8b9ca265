"""Runs files of solver, answer or sandbox test cases, and counts passes and false verdicts.

    python benchmarks/solver_cases.py tests/solvers/cases/solver_cases.jsonl

Each JSON line has "id", "language", "source" and optionally "objective". A solver case adds "expect":
{"status", "model"}. An answer case adds "answer" and "verified". A sandbox case has neither, and tries to
access {MARKER} or {OUTSIDE}. An .smt2 file is also a case: its last `(set-info :status ...)` or `; EXPECT:`
is the expected status.
"""

import argparse
import asyncio
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.solver_cases import (
    find_case_mismatch,
    has_escaped,
    load_case_program,
    prepare_confinement_case,
    read_cases,
)


def load_cases(path):
    """Return the cases in the file at `path`. An .smt2 file without an expected status has none."""
    if path.suffix != ".smt2":
        return read_cases(path)
    source = path.read_text(errors="replace")
    statuses = re.findall(r"(?::status|EXPECT:)\s+(sat|unsat)\b", source)
    if not statuses:
        print(f"Skipped {path}: it has no expected status.")
        return []
    return [{"id": path.name, "language": "smtlib", "source": source, "expect": {"status": statuses[-1]}}]


async def run_case(case):
    """Run `case`, and return None if it passes, or else its grade ("false" or "missed") and a detail."""
    if not {"expect", "answer"} & case.keys():
        with tempfile.TemporaryDirectory() as directory:
            backend, constraints = load_case_program(prepare_confinement_case(Path(directory), case))
            proof = await backend.solve(constraints)
            return ("false", "it reached a file") if has_escaped(Path(directory), proof) else None
    backend, constraints = load_case_program(case)
    proof = await backend.solve(constraints, timeout_seconds=case.get("timeout", 10))
    if "answer" not in case:
        return find_case_mismatch(case, proof)
    proof = await backend.verify(constraints, case["answer"], proof)
    if proof.is_verified == case["verified"]:
        return None
    return "false" if proof.is_verified else "missed", f"{case['answer']!r}: {proof.error}"


async def main(cases):
    """Run `cases`, print each failure and the totals, and return whether any failed."""
    counts = Counter()
    for case_number, case in enumerate(cases, 1):
        grade, detail = await run_case(case) or ("passed", None)
        counts[grade] += 1
        if detail:
            print(f"{grade:6} {case.get('id', case_number)}: {detail[:300]}", flush=True)
    print(f"{counts['passed']} of {len(cases)} passed; {counts['false']} false verdicts")
    return counts["passed"] != len(cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--language", help="run only this language's cases")
    options = parser.parse_args()
    try:
        all_cases = [case for path in options.files for case in load_cases(path)]
    except (OSError, ValueError) as error:
        parser.error(f"Cannot read the cases: {error}")
    sys.exit(asyncio.run(main([case for case in all_cases if options.language in (None, case["language"])])))
