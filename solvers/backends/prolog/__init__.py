"""The Prolog backend, for deduction and constraint logic programming in SWI-Prolog.

A solve runs `driver.pl` in up to three sandboxed processes. The first finds a solution and backtracks for
another. The second rechecks the solution. The third runs only if the program commits to a choice or depends
on the order of a list, and searches for the alternatives that this hides. Each process writes its reports as
lines of JSON.
"""

import contextlib
import json
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from solvers.answer_text.formatting import format_solutions
from solvers.backends.base import Backend
from solvers.backends.floats import serialize_float
from solvers.backends.prolog import translation
from solvers.confinement import ConfinedProcess, LimitExceededError, find_program
from solvers.parsing.values import parse_solver_number
from solvers.proof import CheckResult, ConstraintSet, ProofTrace

__all__ = ["PrologBackend"]

_INSTALL_COMMAND = "apt-get install swi-prolog-nox (or: brew install swi-prolog)"
_DRIVER_PATH = Path(__file__).resolve().with_name("driver.pl")
_SWIPL_OPTIONS = (
    "--quiet",
    "--no-packs",
    "--no-tty",
    "-f",
    "none",
    "--stack-limit=512m",
    "--table-space=512m",
)


class PrologBackend(Backend):
    """Proves the query in `objective` from the program, and returns the bindings of its variables."""

    name = "prolog"
    language = "prolog"
    aliases = ("swiprolog",)
    endings = (".pl", ".pro", ".prolog")
    example_query = "parent(X, ben)"
    programs = (("swipl", "swi-prolog-nox", "swi-prolog"),)
    guide = (
        'SWI-Prolog clauses, which may load clpfd or clpq. "objective" is the query, such as '
        "solution(Total). Every variable of the query must end up bound."
    )
    write_equations = staticmethod(translation.write_equations)
    read_statements = staticmethod(translation.extract_statements)
    find_numerals = staticmethod(translation.find_numerals)
    restrict = staticmethod(translation.restrict_values)

    def __init__(self, executable: str = "swipl") -> None:
        """Use the SWI-Prolog `executable`, which is a path or a name on PATH."""
        self.executable = executable

    def is_query_missing(self, source: str) -> bool:
        return not re.search(r"(?m)^\s*\?-", source)

    async def search(self, constraints: ConstraintSet, timeout_seconds: float) -> ProofTrace:
        deadline = time.monotonic() + timeout_seconds
        asked_names = ",".join(_quote_text(name, "'") for name in constraints.asked)
        with self._start_job(constraints, f"search([{asked_names}])", timeout_seconds) as search_job:
            solution_report = await search_job.read_report(deadline)
            if solution_report["status"] == "vacuous":
                return ProofTrace(status="error").with_check("not_vacuous", False, solution_report["message"])
            if solution_report["status"] not in ("sat", "unsat"):
                return ProofTrace(status=solution_report["status"], error=solution_report["message"])
            # The recheck has its own process, so that it cannot use the facts or tables that the search
            # created.
            bindings = _quote_text(solution_report.get("bindings", "[]"))
            with self._start_job(constraints, f"recheck({bindings})", timeout_seconds) as recheck_job:
                recheck_report = await recheck_job.read_report(deadline)
            if solution_report["status"] == "unsat":
                refuted = CheckResult(passed=True, detail="The query fails in a fresh process too.")
                checks = {"refuted": refuted} if recheck_report["status"] == "unsat" else {}
                return ProofTrace(status="unsat", error=solution_report["message"], checks=checks)
            # Backtracking often does not terminate, so it gets only half of the remaining time.
            uniqueness_report = await search_job.read_report((time.monotonic() + deadline) / 2)
        if watched_bindings := uniqueness_report.get("watched_bindings"):
            with self._start_job(
                constraints, f"alternatives({_quote_text(watched_bindings)})", timeout_seconds
            ) as alternatives_job:
                uniqueness_report = await alternatives_job.read_report((time.monotonic() + deadline) / 2)
        determined = _build_determined_check(uniqueness_report)
        checks = {"rechecked": _build_rechecked_check(recheck_report), "determined": determined}
        if recheck_report.get("has_division_by_zero"):
            checks["not_vacuous"] = CheckResult(
                passed=False, detail="The proof relies on a division by zero, or on another undefined value."
            )
        elif checks["rechecked"]:
            checks["not_vacuous"] = CheckResult(
                passed=True, detail="The query asks something of a real program."
            )
        undetermined = () if determined else tuple(solution_report["model"])
        # Numbers are often generated in order, so selecting the first may be intended, and the others are
        # reported as passed over. Selecting among atoms is arbitrary.
        alternatives = uniqueness_report.get("alternatives", {}).values()
        passed_over = (
            tuple(map(str, alternatives))
            if all(parse_solver_number(value) is not None for value in alternatives)
            else ()
        )
        return ProofTrace(
            status="sat",
            model=solution_report["model"],
            checks=checks,
            undetermined=undetermined,
            passed_over=passed_over,
        )

    @contextlib.contextmanager
    def _start_job(
        self, constraints: ConstraintSet, task: str, timeout_seconds: float
    ) -> Iterator[_PrologJob]:
        """Start a process for the driver task `task`, and kill it when the context exits."""
        executable = Path(find_program(self.executable, _INSTALL_COMMAND))
        process = ConfinedProcess(
            [str(executable), *_SWIPL_OPTIONS, str(_DRIVER_PATH)],
            readable=[str(_DRIVER_PATH.parent), str(_get_installation_directory(executable))],
            cpu_seconds=math.ceil(timeout_seconds) + 1,
        )
        request = (
            f"job({_quote_text(constraints.source)},{_quote_text(constraints.objective or '')},{task}).\n"
        )
        try:
            yield _PrologJob(process, request.encode(), timeout_seconds)
        finally:
            process.kill()


class _PrologJob:
    """One driver process. Its request is sent when the first report is read."""

    def __init__(self, process: ConfinedProcess, request: bytes, timeout_seconds: float) -> None:
        self._process, self._unsent_request, self._timeout_seconds = process, request, timeout_seconds

    async def read_report(self, deadline: float) -> dict[str, Any]:
        """Return the driver's next report, or an "unknown" report if none arrives by `deadline`."""
        output, request, self._unsent_request = self._process.stdout, self._unsent_request, b""
        try:
            is_in_time = b"\n" in output or await self._process.communicate(
                request, deadline, until=lambda: b"\n" in output
            )
        except LimitExceededError as error:
            return {"status": "unknown", "message": str(error)}
        if not is_in_time:
            message = str(LimitExceededError.for_timeout(self._timeout_seconds))
            return {"status": "unknown", "message": message, "timed_out": True}
        line, newline, output[:] = output.partition(b"\n")
        if not newline:
            stderr_text = self._process.stderr.decode(errors="replace").strip()[:300]
            return {
                "status": "unknown",
                "message": f"Prolog stopped without a verdict. {stderr_text}".strip(),
            }
        try:
            text = line.decode(errors="replace")
            return dict(json.loads(text, parse_float=lambda number: serialize_float(float(number))))
        except ValueError, TypeError, RecursionError:
            return {"status": "error", "message": f"Prolog's answer cannot be read: {text[:200]}"}


def _build_rechecked_check(report: dict[str, Any]) -> CheckResult:
    if report["status"] == "sat":
        return CheckResult(passed=True, detail="With its values put in, the query holds in a fresh process.")
    if report["status"] == "unsat":
        return CheckResult(passed=False, detail="With its values put in, the query fails in a fresh process.")
    return CheckResult(passed=None, detail=f"The recheck did not finish. {report['message']}")


def _build_determined_check(report: dict[str, Any]) -> CheckResult:
    if report["status"] == "unique":
        return CheckResult(passed=True, detail="Backtracking gives no other values.")
    if report["status"] == "open":
        return CheckResult(
            passed=False, detail=f"The program allows other values for {', '.join(report['names'])}."
        )
    if report["status"] == "hidden":
        return CheckResult(
            passed=False,
            detail=f"A cut, ->, once or memberchk hides other values for {', '.join(report['names'])}. "
            "For the least or the greatest, use aggregate_all.",
        )
    if report["status"] == "positional":
        alternative = format_solutions([report["alternatives"]])[:200]
        return CheckResult(
            passed=False,
            detail=f"The program picks from a list by position. In another order it gives {alternative}. "
            "For the least or the greatest, use aggregate_all.",
        )
    cause = "Backtracking did not end in time." if report.get("timed_out") else report["message"]
    return CheckResult(passed=None, detail=f"Another answer was not ruled out. {cause}")


def _quote_text(text: str, quote: str = '"') -> str:
    """Return `text` as a quoted Prolog string or atom, escaping quotes and all but printable ASCII."""
    return quote + re.sub(r"""[^ -~]|["'\\]""", lambda match: f"\\x{ord(match[0]):x}\\", text) + quote


def _get_installation_directory(executable: Path) -> Path:
    """Return the prefix that contains SWI-Prolog's libraries.

    `executable` is PREFIX/bin/swipl, or PREFIX/lib/swipl/bin/ARCHITECTURE/swipl.
    """
    is_nested = executable.parent.parent.name == "bin" and len(executable.parents) > 4
    return executable.parents[3] if is_nested else executable.parent.parent
